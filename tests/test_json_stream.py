"""The streaming JSON parser, against `json.loads`."""

import io
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dial_nb.core import json_stream
from dial_nb.core.json_stream import JsonStreamError, parse_json_values

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3), max_leaves=5
)


def parse_in_chunks(text, chunk_length, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "CHUNK_LENGTH", chunk_length)
        return [value for _, value in parse_json_values(io.StringIO(text), **options)]


@pytest.mark.slow
@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(VALUES, max_size=5), st.integers(1, 40), st.sampled_from([None, 2]), st.booleans())
def test_values_round_trip_for_any_chunk_length(values, chunk_length, indent, strict):
    array = json.dumps(values, indent=indent, ensure_ascii=not strict)
    assert parse_in_chunks(array, chunk_length, strict=strict) == values
    lines = "\n".join(json.dumps(value, indent=indent) for value in [{}, *values])
    assert parse_in_chunks(lines, chunk_length, strict=strict) == [{}, *values]


@pytest.mark.parametrize("chunk_length", [1, 7, 1000])
def test_a_deleted_character_gives_the_result_or_error_position_of_json_loads(chunk_length):
    document = '[{"a": [1.5e-3, null],\n  "b": "c\\n"}, 120,\n {"d": -Infinity}]'
    for index in range(1, len(document)):
        text = document[:index] + document[index + 1 :]
        try:
            expected = json.loads(text)
        except json.JSONDecodeError as expected_error:
            with pytest.raises(JsonStreamError) as caught:
                parse_in_chunks(text, chunk_length)
            assert (caught.value.lineno, caught.value.colno) == (expected_error.lineno, expected_error.colno)
        else:
            assert parse_in_chunks(text, chunk_length) == expected


def test_nan_and_large_integers_are_preserved():
    [(_, nan), (_, integer)] = parse_json_values(f"[NaN, {10**30}]")
    assert math.isnan(nan) and integer == 10**30


@pytest.mark.parametrize("text", ["[1, 2,]", "[1\n2]", "1,\n2,\n"])
def test_missing_and_extra_commas_need_strict_false(text):
    assert parse_in_chunks(text, 1, strict=False) == [1, 2]
    with pytest.raises(JsonStreamError):
        parse_in_chunks(text, 1)


@pytest.mark.parametrize("text", ['{"a": oops}\n' + "{}\n" * 1000, '[{"a": oops}' + ", {}" * 1000 + "]"], ids=range(2))
def test_an_error_does_not_load_the_rest_of_the_stream(text, monkeypatch):
    monkeypatch.setattr(json_stream, "CHUNK_LENGTH", 8)
    monkeypatch.setattr(json_stream, "MAX_ELEMENT_LENGTH", 32)
    stream = io.StringIO(text)
    with pytest.raises(JsonStreamError):
        list(parse_json_values(stream))
    assert stream.tell() < 100
