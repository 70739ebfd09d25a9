"""`Recorder` and `chat_signals`."""

import json
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from openai.types.chat import ChatCompletion
from scipy.stats import entropy

from dial_nb import DialError, Gate, Recorder, chat_signals, read_log
from dial_nb.runtime.gate import Term
from dial_nb.stats.simulate import simulate_trial

WRITER_SCRIPT = """
import os, threading
from dial_nb import Recorder, chat_signals
recorder = Recorder("log.jsonl")
def write_episodes(name):
    for number in range(50):
        episode = f"{os.getpid()} {name} {number}" + "." * 9000
        if recorder.decide(episode, {"entropy": number}):
            recorder.cost(episode, number)
        recorder.outcome(episode, number % 2)
os.fork() and os.fork()
for name in "abcd":
    threading.Thread(target=write_episodes, args=[name]).start()
"""


def record_episodes(path, episodes=30, **options):
    recorder = Recorder(path, seed=0, **options)
    for episode in range(episodes):
        for step in range(2):
            if recorder.decide(episode, {"entropy": (7 * episode + step) % 10, "missing": np.nan}, task=episode // 2):
                recorder.cost(episode, 3)
                recorder.cost(episode, np.int64(step))
        recorder.outcome(episode, np.bool_(episode % 3))
    return recorder


@pytest.mark.slow
def test_threads_and_processes_share_a_log_with_only_the_standard_library(tmp_path):
    environment = {"PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run(
        [sys.executable, "-S", "-c", WRITER_SCRIPT], cwd=tmp_path, env=environment, check=True, capture_output=True
    )
    steps = read_log(tmp_path / "log.jsonl").steps
    assert len(steps) == steps.episode.nunique() == 600 and (steps.outcome == steps.entropy % 2).all()
    assert (steps.cost == steps.entropy)[steps.triggered == 1].all()
    assert len(set(map(tuple, steps.sort_values("episode").triggered.to_numpy().reshape(3, -1)))) == 3


def test_costs_and_outcomes_are_joined_to_their_decisions(tmp_path):
    recorder = record_episodes(tmp_path / "log.jsonl")
    recorder.outcome(0, 0.5)  # A correction
    recorder.outcome("an episode without a decision", 1)
    recorder.decide(uuid.uuid4(), {"entropy": 1}, task="pending")
    log = read_log(recorder.path)
    steps = log.steps.assign(step=log.steps.index % 2).query("triggered == 1")
    assert log.signals == ["entropy"] and len(log.steps) == 60 and log.steps.group.nunique() == 15
    assert log.steps.outcome[::2].tolist()[:4] == [0.5, 1, 1, 0] and (steps.cost == 3 + steps.step).all()
    assert "Left out 1 episode without an outcome." in log.notes


def test_two_episodes_with_one_name_are_not_merged(tmp_path):
    recorder = record_episodes(tmp_path / "log.jsonl")
    recorder.decide(0, {"entropy": 1}, task=0)
    recorder.outcome(0, True)
    with pytest.raises(DialError, match="repeated episode ids"):
        read_log(recorder.path)


@pytest.mark.slow
def test_a_crash_loses_only_its_line(tmp_path):
    content = record_episodes(tmp_path / "log.jsonl", episodes=2).path.read_bytes()
    line = content.splitlines()[0]
    for length in range(1, len(line), 6):
        (path := tmp_path / f"{length}.jsonl").write_bytes(content + line[:length])
        assert "Left out 1 unfinished line." in read_log(path).notes
        recorder = Recorder(path)
        recorder.decide("next", {"entropy": 0}, task="next")
        recorder.outcome("next", 1)
        assert len(read_log(path).steps) == 5


def test_a_gate_is_followed_and_still_explored(tmp_path):
    Gate({"entropy": Term(1, mean=4.5)}, 0).save(tmp_path / "gate.json")
    steps = read_log(record_episodes(tmp_path / "log.jsonl", 1_000, gate=tmp_path / "gate.json").path).steps
    by_entropy = steps.groupby(steps.entropy > 4.5)
    assert by_entropy.probability.mean().tolist() == pytest.approx([0.05, 0.95])
    assert by_entropy.triggered.mean().tolist() == pytest.approx([0.05, 0.95], abs=0.025)


def test_a_recorded_log_reads_as_the_same_table(tmp_path):
    trial = simulate_trial(100, steps=2).drop(columns="step")
    lines = []
    for row in trial.to_dict("records"):
        result_lines = [{"episode": row["episode"], name: row.pop(name)} for name in ("cost", "outcome")]
        lines += [row, *result_lines[not row["triggered"] :]]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert read_log(tmp_path / "log.jsonl").steps.equals(read_log(trial).steps)


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda recorder: recorder.decide(1, {"entropy": ["high"]}),
        lambda recorder: recorder.decide(1, {"Outcome": 1}),
        lambda recorder: recorder.decide(None, {}),
        lambda recorder: recorder.cost(1, -1),
        lambda recorder: recorder.outcome(1, None),
        lambda recorder: recorder.outcome(1, float("nan")),
        lambda recorder: Recorder(recorder.path, rate=1),
        lambda recorder: Recorder(recorder.path, explore=0),
        lambda recorder: Recorder(recorder.path.with_suffix(".csv")),
        lambda recorder: chat_signals(iter([])),
    ],
)
def test_an_invalid_call_raises_dial_error_and_writes_nothing(invalid_call, tmp_path):
    with pytest.raises(DialError):
        invalid_call(Recorder(tmp_path / "log.jsonl"))
    assert not list(tmp_path.iterdir())


def test_signals_come_from_the_answers_first_token():
    logprobs = np.log(np.random.default_rng(0).dirichlet(np.ones(25))).tolist()
    top = [{"token": "x", "logprob": logprob} for logprob in logprobs]
    tokens = [{"token": text, "logprob": -1, "top_logprobs": top[:2]} for text in ("<think>", "</think>", "Yes", ".")]
    tokens[2]["top_logprobs"] = top
    message = {"role": "assistant", "content": "<think></think>Yes."}
    choice = {"index": 0, "finish_reason": "stop", "message": message, "logprobs": {"content": tokens}}
    response = ChatCompletion(id="", object="chat.completion", created=0, model="", choices=[choice])
    signals = chat_signals(response, step_count=3)
    assert signals["token_entropy"] == pytest.approx(entropy(np.exp(sorted(logprobs)[5:])))
    assert (signals["step_count"], signals["is_finish"]) == (3, 1)
    tool_call_signals = chat_signals(
        {"choices": [{"message": {"content": None, "tool_calls": [{}]}, "logprobs": None}]}
    )
    assert (tool_call_signals["token_entropy"], tool_call_signals["is_finish"]) == (None, 0)


@pytest.mark.parametrize("value", [None, np.nan, pd.NA, pd.NaT, np.datetime64("NaT", "s"), np.ma.masked])
def test_every_kind_of_missing_value_is_recorded_as_null(value, tmp_path):
    recorder = Recorder(tmp_path / "log.jsonl", Gate({"entropy": Term(1)}, 0))
    recorder.decide("a", {"entropy": value}, task=value)
    line = json.loads(recorder.path.read_text())
    assert line["entropy"] is None and "task" not in line
    with pytest.raises(DialError, match="An outcome must be"):
        recorder.outcome("a", value)


def test_a_recorded_signal_is_read_whatever_its_name(tmp_path):
    names = ["step", "step_index", "seed", "phase", "optimizer", "env", "prev_reward", "time", "changed", "index"]
    recorder, rng = Recorder(tmp_path / "log.jsonl", seed=0), np.random.default_rng(0)
    rows = rng.integers(0, 5, (120, len(names)))
    for index, row in enumerate(rows):
        signals = dict(zip(names, row, strict=True)) | {"group": 1, "version": ["4.1", "5"][index % 2]}
        recorder.decide(index // 2, signals, task="shared" if index < 4 else None)
        recorder.outcome(index // 2, index // 2 % 2)
    log = read_log(recorder.path)
    assert log.signals == names and (log.steps[names].to_numpy() == rows).all()
    assert (log.steps.episode.nunique(), log.steps.group.nunique()) == (60, 59)
    assert log.categories == ["version"] and log.steps.version.tolist() == ["4.1", "5"] * 60
    assert "The recorded signal group has the name of a role" in repr(log)


def test_an_outcome_may_be_corrected_after_a_cost(tmp_path):
    recorder = record_episodes(tmp_path / "log.jsonl")
    recorder.cost(0, 1)
    recorder.outcome(0, 0.5)
    assert read_log(recorder.path).steps.outcome[0] == 0.5


def test_workers_that_count_episodes_from_zero_are_rejected(tmp_path):
    recorder, rng = Recorder(tmp_path / "log.jsonl", seed=0), np.random.default_rng(0)
    for episode in range(40):
        for _ in range(3):
            recorder.decide(episode, {"entropy": rng.random()})
        for _ in range(3):
            recorder.outcome(episode, rng.random())
    with pytest.raises(DialError, match="repeated episode ids: 40 ids with several outcomes, such as '0', '1', '2'"):
        read_log(recorder.path)


def test_another_kind_of_jsonl_file_is_not_appended_to(tmp_path):
    path = tmp_path / "questions.jsonl"
    path.write_text('{"question": "2 + 2?"}\n')
    with pytest.raises(DialError, match="not a Recorder log"):
        Recorder(path)
    assert path.read_text() == '{"question": "2 + 2?"}\n'
