"""Property tests of the parsers on mutated input. `DIAL_FUZZ=500` runs more iterations."""

import io
import json
import math
import os
import pkgutil
import random
import textwrap
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import entropy

from dial_nb import DialError, chat_signals, read_log
from dial_nb.actions import Form, parse_action
from dial_nb.envs.apps.environment import extract_program
from dial_nb.envs.apps.judge import matches_officially, matches_strictly, parse_tolerance
from dial_nb.envs.apps.problems import parse_call_examples, parse_stdio_examples
from dial_nb.envs.commands import parse_command
from dial_nb.envs.datasets.records import read_records
from dial_nb.llm.openai.url import ServerUrl
from dial_nb.methods import METHODS, make_method
from dial_nb.methods.dial.feature_generation import extract_source
from dial_nb.stats.simulate import simulate_log, simulate_trial
from dial_nb.study.settings import read_settings

ITERATION_COUNT = int(os.environ.get("DIAL_FUZZ", "8"))
FRAGMENTS = [
    *"\"',;|\t\n\r\0 []{}():=@+-.%\\`0é²٣",
    *["nan", "inf", "1e999", "null", "true", "9" * 25, "9" * 5000, "\ufeff", "```"],
]


def mutate_text(text, count):
    "Yield `count` mutations of `text`, each with up to four substrings deleted, repeated or replaced."
    rng = random.Random(text)
    for _ in range(count):
        mutation = text
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(mutation) + 1)
            end = start + rng.choice([0, 0, 1, 1, 2, 5, 40, len(mutation)])
            mutation = mutation[:start] + rng.choice(["", mutation[start:end] * 2, *FRAGMENTS]) + mutation[end:]
        yield mutation


LOG, TRIAL = simulate_log(4, mean_steps=2).round(2), simulate_trial(6).round(2)
FILES = {
    "log.csv": LOG.to_csv(index=False),
    "semicolons.csv": "A title\n" + LOG.to_csv(index=False, sep=";", decimal=","),
    "log.jsonl": LOG.to_json(orient="records", lines=True),
    "split.json": LOG.to_json(orient="split"),
    "columns.json": LOG.to_json(),
    "nested.json": json.dumps({"steps": [{"episode": n, "utility": n % 2, "signals": {"a": n * n}} for n in range(4)]}),
    "trial.csv": TRIAL.to_csv(index=False),
}


def check_log_file(path):
    "Assert that `read_log` returns a valid log for `path`, or raises an error that names the file."
    try:
        log = read_log(path)
    except DialError as error:
        assert path.name in str(error)
        return
    signals = log.steps[log.signals]
    assert len(log.steps) and log.signals and not set(log.signals) & set(log.unused)
    assert (signals.dtypes == np.float64).all() and not np.isinf(signals).any(axis=None)
    assert (log.steps[["episode", "group"]] >= 0).all(axis=None)
    if log.is_trial:
        assert log.steps.probability.between(0, 1).all() and np.isfinite(log.steps.outcome).all()
    else:
        assert log.steps.utility.count() and log.steps.utility.dropna().isin([0, 1]).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_a_mutated_text_log_is_valid_or_rejected(name, tmp_path):
    for text in mutate_text(FILES[name], 2 * ITERATION_COUNT):
        (tmp_path / name).write_text(text)
        check_log_file(tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["parquet", "xlsx"])
def test_a_mutated_binary_log_is_valid_or_rejected(suffix, tmp_path):
    (LOG.to_parquet if suffix == "parquet" else LOG.to_excel)(buffer := io.BytesIO(), index=False)
    rng, path = random.Random(0), tmp_path / f"log.{suffix}"
    for _ in range(2 * ITERATION_COUNT):
        data = bytearray(buffer.getvalue())
        data[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(data[: rng.choice([None, None, rng.randrange(len(data))])])
        check_log_file(path)


@pytest.mark.slow
def test_a_mutated_cell_is_reported_or_changes_no_other_cell(tmp_path):
    expected = pd.DataFrame({"episode": range(8), "entropy": np.arange(8) / 4, "utility": [0.0, 1.0] * 4})
    path, table = tmp_path / "log.csv", expected.astype(str)
    for cell in mutate_text("0.75", 4 * ITERATION_COUNT):
        table.loc[3, "entropy"] = cell
        table.to_csv(path, index=False)
        try:
            steps = read_log(path).steps
        except DialError as error:
            assert "In row 5, 'entropy'" in str(error)
        else:
            pd.testing.assert_frame_equal(steps[list(expected)].drop(3), expected.drop(3))


def test_mutated_records_match_json_loads_or_are_rejected(tmp_path):
    path = tmp_path / "data.json"
    for text in mutate_text(json.dumps([{"id": n, "text": "a, b]"} for n in range(3)]), 30 * ITERATION_COUNT):
        path.write_text(text)
        try:
            records = [record.fields for record in read_records(path)]
        except DialError as error:
            assert "data.json" in str(error)
        else:
            body = text.removeprefix("\ufeff").strip()
            assert records == (json.loads(body) if body.startswith("[") else [json.loads(body)] if body else [])


def test_a_mutated_reply_gives_an_allowed_action_or_none():
    choices, form = ("look around", "take coin"), Form("finish[", "]")
    replies = mutate_text("Action: **Take coin**.\nOr finish[Paris]", 50 * ITERATION_COUNT)
    actions = {parse_action(reply, choices, [form]) for reply in replies}
    assert {None, "take coin"} < actions
    assert all(parse_command(action)[0] == "finish" for action in actions - {None, *choices})


def check_stdio_examples(question):
    "Each example is an input followed by an output, both copied from `question`."
    examples = parse_stdio_examples(question)
    for stdin, stdout in examples:
        assert stdin.endswith("\n") and stdout in question[question.index(stdin[:-1]) + len(stdin) - 1 :]
    return examples


def check_call_examples(question):
    "Each example has an argument list and is unchanged by a JSON round trip, as the sandbox requires."
    examples = parse_call_examples(question)
    assert len(examples) <= question.count("Output:")
    for arguments, expected in examples:
        assert isinstance(arguments, list) and json.loads(json.dumps([arguments, expected])) == [arguments, expected]
    return examples


def check_tolerance(question):
    "A tolerance is a power of ten that is at most 1, and does not depend on the preceding paragraphs."
    tolerance = parse_tolerance(question)
    assert tolerance is None or tolerance in {10.0**-exponent for exponent in range(400)}
    assert tolerance == parse_tolerance("Add two numbers.\n\n" + question)
    return tolerance


def check_program(action):
    "The program consists of lines of `action`, and is all of it if there is no code fence."
    program = extract_program(action)
    assert all(line in action for line in program.splitlines())
    assert "```" in action or program == textwrap.dedent(action).strip()
    return program


def check_feature_source(reply):
    "The source consists of lines of `reply`, without a code fence."
    source = extract_source(reply)
    assert "```" not in source and all(line in reply for line in source.splitlines())
    return source


def check_judges(output):
    "Both judges are reflexive. The strict one is symmetric, and accepts only equivalent tokens."
    assert matches_strictly(output, output) and matches_officially(output, output)
    is_match = matches_strictly(output, OUTPUT, 1e-6)
    assert is_match == matches_strictly(OUTPUT, output, 1e-6)
    if is_match:
        *numbers, word = output.split()
        assert list(map(float, numbers)) == pytest.approx([1.5, 2], rel=2e-6) and word == "YES"
    return is_match or matches_officially(output, OUTPUT)


def check_method(name):
    "The method has the class that `name` selects, and no negative or NaN parameter."
    method = make_method(name)
    assert type(method) is pkgutil.resolve_name(METHODS[name.partition("@")[0]])
    assert all(value >= 0 for value in vars(method).values() if isinstance(value, int | float))
    return method


def check_server_url(text):
    "The displayed origin has the host of `text`, and no credentials, path or query."
    origin = urlsplit(ServerUrl(text).origin)
    assert origin.scheme in ("http", "https") and origin.hostname == urlsplit(text.strip()).hostname
    assert not (origin.username or origin.password or origin.path or origin.query)
    return origin


def check_token_entropy(logprobs_json):
    "The entropy is SciPy's, or None."
    try:
        logprobs = json.loads(logprobs_json)
    except ValueError:
        return None
    logprobs = logprobs if isinstance(logprobs, list) else [logprobs]
    content = [{"top_logprobs": [{"logprob": logprob} for logprob in logprobs]}]
    response = {"choices": [{"message": {"content": "a"}, "logprobs": {"content": content}}]}
    if (actual := chat_signals(response)["token_entropy"]) is not None:
        logits = [-math.inf if logprob is None else float(logprob) for logprob in logprobs]
        assert actual == pytest.approx(entropy(softmax(logits)))
    return actual


def check_settings(text):
    "Each setting has a valid type and range."
    Path("settings.ini").write_text(text)
    settings = read_settings("custom")
    max_steps = settings.get_environment_options("fever").get("max_steps", 1)
    assert isinstance(max_steps, int) and max_steps >= 1
    assert settings.env and settings.seeds and all(isinstance(seed, int) for seed in settings.seeds)
    assert settings.price is None or 0 <= settings.price < math.inf
    return settings


QUESTION = "Error at most 10^{-6}.\n-----Examples-----\nInput\n5 3\n\nOutput\n2\n\n"
QUESTION += "f([1, 2], 'a') => 3\nInput: n = 1\nOutput: 2"
REPLY = "Here:\n```python\ndef features(text):\n    return {'a': len(text)}\n```\nDone."
OUTPUT = "1.5 2\nYES"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check_property", "text"),
    [
        (check_stdio_examples, QUESTION),
        (check_call_examples, QUESTION),
        (check_tolerance, QUESTION),
        (check_program, REPLY),
        (check_feature_source, REPLY),
        (check_judges, OUTPUT),
        (check_method, "dial@floor0.1+h5+window60"),
        (check_method, "value_gate@3e-5+no_refit"),
        (check_method, "s1_budget@20000"),
        (check_method, "random@0.25"),
        (check_server_url, "http://ada:key@localhost:8000/v1?a=b"),
        (check_token_entropy, "[-1, -2.5, -0.25]"),
        (check_settings, "[custom]\nenv = fever, apps\nseeds = 0, 1\nprice = 1e-5\nfever.max_steps = 4\n"),
    ],
    ids=lambda value: getattr(value, "__name__", None) or value[:10],
)
def test_a_parser_keeps_its_property_or_raises_a_one_line_error(check_property, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert check_property(text)
    accepted_count = 0
    for mutation in set(mutate_text(text, 40 * ITERATION_COUNT)) - {text}:
        try:
            accepted_count += bool(check_property(mutation))
        except DialError as error:
            assert "\n" not in str(error), mutation
    assert accepted_count, "No mutation was accepted, so the property was not tested."
