"""Whole studies with free replies and tools, against a mock server."""

import json
from collections import Counter

import pytest
from conftest import execute_test_study
from fake_server import FakeServer
from scripted_replies import LIVE_CALLS, Account, LiveAccount
from test_replies import Doubling

from dial_nb import DialError, diagnose, fit_gate, load_results, load_run, read_log
from dial_nb.core.seeds import draw_uniform

pytestmark = pytest.mark.slow
REPLY_SIGNALS = {"reply_tokens", "mean_logprob", "min_logprob"}


def write_doubling(body, index):
    "Answer after 5 words, or after 50 on one task in five. Greedy replies are wrong if they are long."
    number = int(body["messages"][-1]["content"].split()[-1])
    is_long = number % 5 == 0
    return "word " * (50 if is_long else 5) + f"\nSo {2 * number + (is_long and not body.get('temperature'))}"


def run_doubling(directory, server, **settings):
    defaults = {"optimizer": "vote@2", "methods": "always_trigger,dial@no_llm,value_gate", "explore": 12, "episodes": 8}
    return execute_test_study(directory, env=Doubling, base_url=server.url, **defaults | settings)


def test_raising_the_reply_limit_repeats_only_truncated_replies_and_equals_a_new_run(tmp_path):
    with FakeServer(write_reply=write_doubling) as server:
        first_run = run_doubling(tmp_path / "raised", server, max_reply_tokens=20)
        truncated = first_run.episodes[first_run.episodes.truncated_replies > 0]
        assert 0 < len(truncated) == (first_run.episodes.task.astype(int) % 5 == 0).sum()
        summary = repr(load_results(tmp_path / "raised"))
        assert f"in {len(truncated)} episodes, were truncated" in summary and "Raise `max_reply_tokens`" in summary
        server.requests.clear()
        raised_run = run_doubling(tmp_path / "raised", server, max_reply_tokens=100)
        questions = {body["messages"][-1]["content"] for body in server.get_episode_requests()}
        assert questions == {f"Double {task}" for task in truncated.task}
        new_run = run_doubling(tmp_path / "new", server, max_reply_tokens=100)
        with pytest.raises(DialError, match="max_reply_tokens was 100, now 20"):
            run_doubling(tmp_path / "raised", server, max_reply_tokens=20)
    for table in ("episodes", "steps", "traces"):
        assert getattr(raised_run, table).equals(getattr(new_run, table))


def test_a_run_with_mostly_truncated_replies_stops_early_and_resumes_with_a_larger_limit(tmp_path):
    settings = {"methods": "base_only", "explore": 0, "episodes": 40, "concurrency": 2}
    with FakeServer(write_reply=write_doubling) as server:
        with pytest.raises(DialError, match="Raise `max_reply_tokens` from 3"):
            run_doubling(tmp_path, server, max_reply_tokens=3, **settings)
        assert len(load_run(tmp_path).episodes) < 8
        episodes = run_doubling(tmp_path, server, max_reply_tokens=100, **settings).episodes
    assert len(episodes) == 40 and not episodes.truncated_replies.any()
    assert episodes.success.equals(episodes.task.astype(int) % 5 != 0)


def test_reply_signals_are_diagnosed_and_read_by_the_value_gate_but_by_no_other_unless_named(tmp_path):
    with FakeServer(write_reply=write_doubling) as server:
        run = run_doubling(tmp_path, server, methods="dial@no_llm,value_gate", explore=80, episodes=10, price=1e-3)
    assert set(run.signals) - set(run.features) >= REPLY_SIGNALS
    assert diagnose(run).table.set_index("signal").direction["reply_tokens"] == "positive"
    gates = {key[-1]: gate for key, gate in load_results(tmp_path).gates.items()}
    assert not REPLY_SIGNALS & {*gates["dial@no_llm"].about["candidates"], *read_log(run).signals}
    assert not REPLY_SIGNALS & set(fit_gate(run).terms)
    assert fit_gate(run, signals=["reply_tokens"]).terms["reply_tokens"].weight > 0
    assert run.episodes.query("method == 'value_gate'").success.all()


def write_account_reply(body, index):
    "Add the target, then answer. The greedy amount is wrong on most tasks, and sampled ones never are."
    messages = body["messages"]
    target = int(messages[0]["content"].split()[-1])
    if messages[-1]["role"] == "tool":
        return "Done."
    is_wrong = not body.get("temperature") and draw_uniform(target) < 0.8
    return {"tool_calls": [("add", json.dumps({"amount": target + is_wrong}, indent=index))]}


def run_account(directory, env, **settings):
    with FakeServer(write_reply=write_account_reply) as server:
        defaults = {"optimizer": "vote@2", "explore": 4, "episodes": 4}
        try:
            return execute_test_study(directory, env=env, base_url=server.url, **defaults | settings)
        except DialError:
            assert not server.get_episode_requests()
            raise


def test_gains_are_measured_and_diagnosed_by_tool_in_a_deterministic_environment(tmp_path):
    run = run_account(tmp_path, Account, methods="value_gate", explore=20, price=1e-3)
    gains = run.steps.query("phase == 'explore'").groupby("tool").gain.mean()
    assert gains["add"] > 0.5 and gains["(none)"] == 0
    assert "tool" in diagnose(run).log.categories and run.episodes.query("phase == 'evaluate'").success.all()


def test_a_live_run_calls_each_tool_once_and_is_analysed_as_a_trial(tmp_path):
    LIVE_CALLS.clear()
    run = run_account(tmp_path, LiveAccount, methods="always_trigger,dial,value_gate", explore=100)
    assert Counter(str(target) for target, _, _ in LIVE_CALLS) == Counter(run.episodes.task)
    assert run.steps[["utility", "gain"]].isna().all().all() and run.episodes.query("phase == 'evaluate'").success.all()

    log = diagnose(run).log
    assert log.is_trial and log.steps.groupby("tool").gain.mean().to_dict() == pytest.approx(
        {"add": 0.8, "(none)": 0}, abs=0.2
    )
    gate = fit_gate(run, signals=["tool"], budget=0.5)
    assert gate.decide({"tool": "add"}) and not gate.decide({"tool": "(none)"})
    assert all("randomised trial" in " ".join(gate.notes) for gate in load_results(tmp_path).gates.values())


@pytest.mark.parametrize(
    "settings", [{"optimizer": "per_action"}, {"optimizer": "racing"}, {"methods": "cats"}, {"explore_rate": 1}]
)
def test_what_needs_a_fork_is_refused_before_any_request(tmp_path, settings):
    LIVE_CALLS.clear()
    with pytest.raises(DialError, match="deterministic"):
        run_account(tmp_path, LiveAccount, **settings)
    assert not LIVE_CALLS
