"""Dataset records, files, the data cache and indexes."""

import json
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from benchmark_data import serve_directory, write_json, write_json_lines, write_parquet
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dial_nb.core import json_stream
from dial_nb.core.errors import DialError
from dial_nb.envs.datasets import files, indexes
from dial_nb.envs.datasets.cache import download_file, get_cache_entry
from dial_nb.envs.datasets.files import find_data_files, hash_files
from dial_nb.envs.datasets.records import read_json, read_records
from dial_nb.study.manifest import find_differences

RECORDS = [{"id": 1, "text": "café ], {"}, {"id": 2, "text": "line\u2028break"}]
VALUES = st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3), max_leaves=5)


def read_fields(path):
    return [record.fields for record in read_records(path)]


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=5), st.integers(1, 40), st.sampled_from([None, 2])
)
@pytest.mark.slow
def test_array_records_match_json_loads_for_any_chunk_length(tmp_path, monkeypatch, records, chunk_length, indent):
    monkeypatch.setattr(json_stream, "CHUNK_LENGTH", chunk_length)
    path = tmp_path / "array.json"
    path.write_text(json.dumps(records, indent=indent, ensure_ascii=False), encoding="utf-8")
    assert read_fields(path) == records


def test_every_file_format_gives_the_same_records(tmp_path):
    lines = write_json_lines(tmp_path / "lines.json", RECORDS)
    with zipfile.ZipFile(tmp_path / "pages.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(lines, "pages/1.jsonl")
        archive.writestr("__MACOSX/pages/._1.jsonl", b"\x00\x05\x16\xff")
    crlf_path = tmp_path / "windows.jsonl"
    crlf_path.write_text("\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS), "utf-8-sig")
    other_paths = [write_json(tmp_path / "array.json", RECORDS), write_parquet(tmp_path / "rows.parquet", RECORDS)]
    for path in (lines, tmp_path / "pages.zip", crlf_path, *other_paths):
        assert read_fields(path) == RECORDS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"a": 1}, {"a": ', "a.json, record 2 is not valid JSON"),
        ("a.json", b'[{"a": 1}, {"a": 2}', "a.json, record 2 is not valid JSON"),
        ("a.json", b'[{"a": 1} {"a": 2}]', "a.json, record 1 is not valid JSON"),
        ("a.json", b'[{"a": 1}][{"a": 2}]', "a.json, after record 1 is not valid JSON"),
        ("a.json", b'[{"a": 1}, 2]', "a.json, record 2 is not a JSON object"),
        ("a.jsonl", b'{"a": 1}\n\n{"a"\n', "a.jsonl, line 3 is not valid JSON"),
        ("a.jsonl", '{"a": 1}'.encode("utf-16"), "a.jsonl is not UTF-8"),
        ("a.json", b"[" * 100_000, "Cannot read .*a.json"),
        ("a.parquet", b"version https://git-lfs", "Cannot read .*a.parquet"),
        ("a.zip", b"<html>", "Cannot read .*a.zip"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_corrupt_file_error_names_the_file_and_location(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DialError, match=message):
        read_fields(tmp_path / name)


def test_corrupt_document_error_names_the_line(tmp_path):
    (tmp_path / "a.json").write_text('{\n"a": oops}')
    with pytest.raises(DialError, match=r"a\.json, line 2, column 6"):
        read_json(tmp_path / "a.json")


def test_find_data_files_returns_all_shards_of_the_first_matching_pattern(tmp_path):
    for name in ("train-1.json", "train-0.json", "._train-0.json", "other.json"):
        (tmp_path / name).touch()
    assert [path.name for path in find_data_files(tmp_path, ["dev*", "*train*", "*"], "x")] == [
        "train-0.json",
        "train-1.json",
    ]
    with pytest.raises(DialError, match=r"Cannot find the claims in .* Looked for dev\*"):
        find_data_files(tmp_path, ["dev*"], "the claims")
    with pytest.raises(DialError, match="absent does not exist"):
        find_data_files(tmp_path / "absent", ["*"], "the claims")


def test_missing_relative_path_is_reported_as_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DialError) as caught:
        find_data_files("absent", ["*"], "the claims")
    assert str(caught.value) == f"{tmp_path / 'absent'} does not exist. Set `data` to the claims."


def test_fingerprint_depends_on_contents_and_not_names(tmp_path):
    first, moved = write_json(tmp_path / "a.json", [1]), write_json(tmp_path / "b" / "c.json", [1])
    assert hash_files([first]) == hash_files([moved]) != hash_files([write_json(moved, [2])])


def test_cache_entry_is_atomic_and_created_once_by_parallel_calls(data_cache):
    def create_and_interrupt(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        get_cache_entry("entry", create_and_interrupt)
    assert not [path for path in data_cache.iterdir() if path.suffix != ".lock"]
    create_calls = []
    with ThreadPoolExecutor(4) as executor:
        paths = list(
            executor.map(
                lambda _: get_cache_entry("entry", lambda path: create_calls.append(path.write_text("all"))), range(4)
            )
        )
    assert len(create_calls) == 1 and {path.read_text() for path in paths} == {"all"}


def test_an_edit_between_sampled_blocks_changes_the_fingerprint_and_the_index(tmp_path, monkeypatch, data_cache):
    monkeypatch.setattr(files, "BLOCK_SIZE", 1)
    source, opened_indexes = tmp_path / "large.txt", []
    for timestamp, text in enumerate(["a" * 1000, "ab" + "a" * 998]):
        source.write_text(text)
        os.utime(source, (timestamp, timestamp))
        opened_indexes.append(indexes.Index("test", [source], lambda database, directory: [source.read_text()[:2]]))
        opened_indexes[-1].close()
    old, new = ({"data": index.fingerprint} for index in opened_indexes)
    assert find_differences(old, new)
    assert not find_differences({"data": old["data"].partition("+")[0]}, old)
    assert [index.notes for index in opened_indexes] == [["aa"], ["ab"]]
    (opened_indexes[1].directory / "index.sqlite").write_text("corrupt" * 100)
    with pytest.raises(DialError, match="Delete that directory"):
        indexes.Index("test", [source], lambda database, directory: [])


@pytest.mark.parametrize("prefix", ["", "/redirect"])
def test_a_file_is_downloaded_once(tmp_path, data_cache, prefix):
    write_json(tmp_path / "claims.json", RECORDS)
    with serve_directory(tmp_path) as (url, served_paths):
        paths = [download_file(f"{url}{prefix}/claims.json", "test") for _ in range(2)]
    assert read_fields(paths[1]) == RECORDS and served_paths == ["/claims.json"]
    assert paths[0] == data_cache / "test" / "claims.json"


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "404"), ("truncated.json", "IncompleteRead"), ("login.html", "web page")]
)
def test_failed_download_is_not_cached_and_the_error_names_the_cause(tmp_path, data_cache, name, cause):
    for file_name in ("truncated.json", "login.html"):
        write_json(tmp_path / file_name, RECORDS)
    with serve_directory(tmp_path) as (url, _), pytest.raises(DialError, match=f"{name} .*{cause}.*`data`"):
        download_file(f"{url}/{name}", "test")
    assert not (data_cache / "test" / name).exists()
