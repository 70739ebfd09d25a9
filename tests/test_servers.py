"""Studies that run through a proxy with the behaviors and faults of real servers."""

import json
import logging
import threading
import time
import traceback

import pandas as pd
import pytest
from conftest import execute_test_study
from fake_server import FakeServer
from openai import _base_client
from proxy import DROP, STALL, TRUNCATE, IntermittentFault, Proxy, make_error_response

from dial_nb import DialError, load_results, load_run, run_study
from dial_nb.cli.main import main
from dial_nb.envs.corridor import Corridor
from dial_nb.llm.openai import server as server_module
from dial_nb.study.settings import read_settings

pytestmark = pytest.mark.slow

SETTINGS = {
    "env": Corridor,
    "explore": 4,
    "episodes": 3,
    "max_steps": 3,
    "methods": "base_only,always_trigger,dial@no_llm",
}


def run_on_server(output_directory, url, **settings):
    return execute_test_study(output_directory, base_url=url, **SETTINGS | settings)


def select_outcomes(run):
    return run.steps[["method", "task", "step", "triggered", "utility", "gain", "margin"]]


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(_base_client, "INITIAL_RETRY_DELAY", 0.002)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    "The URL of a server and a reference run without faults, for each type of backend."
    with FakeServer() as chat, FakeServer("vllm") as vllm:
        urls = {"chat": chat.url, "vllm": vllm.url}
        yield {backend: (url, run_on_server(tmp_path_factory.mktemp(backend), url)) for backend, url in urls.items()}


CHAT_BEHAVIORS = ["ignores_n", "rejects_n", "caps_n", "ignores_constraint", "rejects_extensions", "reorders_choices"]


@pytest.mark.parametrize(
    ("backend", "behavior"),
    [
        *(("chat", behavior) for behavior in (*CHAT_BEHAVIORS, "unsorted_logprobs", "pads_logprobs")),
        ("vllm", "unsorted_logprobs"),
        ("vllm", "pads_logprobs"),
    ],
)
def test_server_behavior_does_not_change_results(backend, behavior, servers, tmp_path):
    url, expected = servers[backend]
    with Proxy(url, behavior) as proxy:
        run = run_on_server(tmp_path, proxy.url)
    pd.testing.assert_frame_equal(run.steps, expected.steps)
    assert run.episodes.invalid_replies.sum() == 0


@pytest.mark.parametrize("behavior", ["think_tags", "reasoning_field"])
def test_action_and_entropy_exclude_reasoning(behavior, servers, tmp_path):
    with FakeServer(behavior) as server:
        run, expected = run_on_server(tmp_path, server.url), servers["chat"][1]
    pd.testing.assert_frame_equal(select_outcomes(run), select_outcomes(expected))
    assert run.steps.token_entropy.tolist() == pytest.approx(expected.steps.token_entropy.tolist())


@pytest.mark.parametrize("backend", ["chat", "vllm"])
@pytest.mark.parametrize("behavior", ["null_logprobs", "rejects_logprobs"])
def test_without_logprobs_entropy_is_missing_and_dial_still_runs(backend, behavior, servers, tmp_path, capsys):
    with Proxy(servers[backend][0], behavior) as proxy:
        results = run_study(tmp_path / "a", base_url=proxy.url, **SETTINGS | {"methods": "base_only,dial"})
        with pytest.raises(DialError, match="Leave seag out"):
            run_on_server(tmp_path / "b", proxy.url, methods="seag")
    assert results.run.steps.token_entropy.isna().all() and len(results.table) == 2
    assert capsys.readouterr().err.count("no log-probabilities") == 1
    assert not (tmp_path / "b").exists()


def test_logprobs_lost_during_a_run_are_missing_and_counted(servers, tmp_path):
    with Proxy(servers["chat"][0]) as proxy:
        proxy.fault = lambda request_number, body: proxy.behaviors.add("null_logprobs") if request_number > 40 else None
        entropy = run_on_server(tmp_path, proxy.url, concurrency=1).steps.token_entropy
    assert entropy.min() > 0 and f"{entropy.isna().sum()} of {len(entropy)} steps have no" in repr(
        load_results(tmp_path)
    )


@pytest.mark.parametrize("behavior", ["no_usage", "zero_usage"])
def test_missing_usage_leaves_computed_tokens_unknown(behavior, servers, tmp_path):
    url, expected = servers["chat"]
    with Proxy(url, behavior) as proxy:
        run = run_on_server(tmp_path, proxy.url)
    pd.testing.assert_frame_equal(select_outcomes(run), select_outcomes(expected))
    assert run.computed_tokens is None and (run.episodes.billed_tokens > 0).all() and expected.computed_tokens > 0


@pytest.mark.parametrize("backend", ["chat", "vllm"])
def test_rejected_top_logprobs_names_the_parameter(backend, servers, tmp_path):
    with Proxy(servers[backend][0], "caps_logprobs") as proxy:
        with pytest.raises(DialError, match="Lower `top_logprobs`"):
            run_on_server(tmp_path, proxy.url)
        assert "top 5 tokens" in run_on_server(tmp_path, proxy.url, top_logprobs=5).cells[0]["token_entropy"]


def test_silently_truncated_top_logprobs_names_the_parameter(servers, tmp_path, capsys):
    with Proxy(servers["chat"][0], "truncates_logprobs") as proxy:
        run_study(tmp_path, base_url=proxy.url, **SETTINGS)
    assert "top_logprobs=2" in capsys.readouterr().err


def test_unparsable_reply_counts_as_invalid(tmp_path):
    with FakeServer("invalid_replies") as server:
        episodes = run_on_server(tmp_path, server.url).episodes
    assert (episodes.invalid_replies == 3).all() and not episodes.success.any()


def test_history_is_truncated_to_fit_the_context(tmp_path):
    settings = {"methods": "base_only", "explore": 0, "max_steps": 30}
    with FakeServer("invalid_replies") as server:
        server.context = 200
        with pytest.raises(DialError, match="Lower `context`"):
            run_on_server(tmp_path / "rejected", server.url, **settings)
        assert (
            run_on_server(tmp_path / "trimmed", server.url, context=256, **settings).episodes.trimmed_prompts.min() > 0
        )


@pytest.mark.parametrize("backend", ["chat", "vllm"])
def test_intermittent_failures_do_not_change_results(backend, servers, tmp_path):
    url, expected = servers[backend]
    with Proxy(url) as proxy:
        proxy.fault = IntermittentFault()
        pd.testing.assert_frame_equal(run_on_server(tmp_path, proxy.url).steps, expected.steps)
    assert proxy.fault.failure_count > 8


def test_retry_after_is_honored_and_a_stall_times_out(servers, tmp_path):
    (url, expected), request_times = servers["chat"], {}

    def inject_fault(request_number, body):
        request_times[request_number] = time.monotonic()
        return {2: make_error_response("slow down", 429, **{"Retry-After": 1}), 30: STALL}.get(request_number)

    with Proxy(url) as proxy:
        proxy.fault = inject_fault
        pd.testing.assert_frame_equal(run_on_server(tmp_path, proxy.url, timeout=2).steps, expected.steps)
    assert request_times[3] - request_times[2] >= 0.9


def test_run_survives_a_server_restart(servers, tmp_path):
    (url, expected), proxies = servers["vllm"], []

    def restart_proxy():
        proxies[0].__exit__()
        time.sleep(0.1)
        proxies.append(Proxy(url, port=proxies[0].server_port))

    proxies.append(Proxy(url))
    proxies[0].fault = lambda request_number, body: (
        threading.Thread(target=restart_proxy).start() if request_number == 40 else None
    )
    run = run_on_server(tmp_path, proxies[0].url)
    with proxies[1]:
        pd.testing.assert_frame_equal(run.steps, expected.steps)


def make_chat_response(**choice):
    return 200, json.dumps({"model": "fake", "choices": [{"message": {"content": "left"}, **choice}]}).encode(), {}


NOT_JSON = "other than the API's JSON"
SHORT_SETTINGS = {"methods": "always_trigger", "explore": 0, "episodes": 2}


@pytest.fixture(scope="module")
def short_runs(servers, tmp_path_factory):
    "A reference run with `SHORT_SETTINGS`, for each type of backend."
    return {
        backend: run_on_server(tmp_path_factory.mktemp(backend), url, **SHORT_SETTINGS)
        for backend, (url, _) in servers.items()
    }


@pytest.mark.parametrize(
    ("backend", "fault", "message"),
    [
        ("chat", make_error_response("engine died", 500), "500: engine died"),
        ("chat", make_error_response("upstream died", 200), "failed: .*upstream died"),
        ("chat", make_error_response("tomorrow", 429, **{"Retry-After": 86400}), "429: tomorrow"),
        ("chat", make_error_response("wrong key", 401), "OPENAI_API_KEY"),
        ("chat", (200, b"<html>Sign in</html>", {"Content-Type": "text/html"}), NOT_JSON),
        ("chat", (200, b'{"choices": [{"mess', {}), NOT_JSON),
        ("chat", (200, b"", {}), NOT_JSON),
        ("chat", (200, b'{"model": "fake", "choices": []}', {}), NOT_JSON),
        ("chat", make_chat_response(finish_reason="abort"), "abort"),
        ("chat", make_chat_response(logprobs={"content": [{"token": "left", "logprob": float("nan")}]}), "is nan"),
        ("chat", TRUNCATE, "response was truncated"),
        ("chat", DROP, "cannot be reached"),
        ("chat", STALL, "raise `timeout`"),
        ("chat", "other_name", "now answers with 'other'"),
        ("vllm", "other_name", "now answers with 'other'"),
        ("vllm", "other_weights", "now serves 'other', not 'fake'"),
        ("vllm", "null_logprobs", "omitted log-probabilities"),
        ("vllm", (200, b"<html>Sign in</html>", {"Content-Type": "text/html"}), NOT_JSON),
    ],
)
def test_persistent_fault_stops_a_run_that_can_resume(
    backend, fault, message, servers, short_runs, tmp_path, monkeypatch
):
    monkeypatch.setattr(server_module, "MAX_RETRIES", 1)
    monkeypatch.setattr(server_module, "WEIGHTS_CHECK_SECONDS", 0 if fault == "other_weights" else 2)
    url, expected = servers[backend][0], short_runs[backend]

    def fail_after_first_episode(request_number, body):
        if not any(tmp_path.glob("cells/*/*/episodes.jsonl")):
            return None
        return proxy.behaviors.add(fault) if isinstance(fault, str) and "_" in fault else fault

    with Proxy(url) as proxy:
        proxy.fault = fail_after_first_episode
        with pytest.raises(DialError, match=message):
            run_on_server(tmp_path, proxy.url, concurrency=1, timeout=1 if fault == STALL else 60, **SHORT_SETTINGS)
    assert 0 < len(load_run(tmp_path).episodes) < len(expected.episodes)
    pd.testing.assert_frame_equal(run_on_server(tmp_path, url, **SHORT_SETTINGS).steps, expected.steps)


def test_a_run_does_not_resume_on_other_weights(servers, tmp_path):
    url = servers["vllm"][0]
    run_on_server(tmp_path, url, episodes=1)
    with Proxy(url, "other_weights") as proxy:
        with pytest.raises(DialError, match="weights was fake, now other"):
            run_on_server(tmp_path, proxy.url)
        with pytest.raises(DialError, match="different weights"):
            run_on_server(tmp_path, [url, proxy.url])


def test_no_key_reaches_a_file_a_log_or_an_error(servers, tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", "secret-one")
    caplog.set_level(logging.DEBUG)
    with Proxy(servers["chat"][0]) as proxy:
        url = proxy.url.replace("//", "//ada:secret-two@") + "?key=secret-three"
        run_on_server(tmp_path, url)
        proxy.fault = lambda request_number, body: (400, b'"Bad: secret-one secret-two secret-three"', {})
        with pytest.raises(DialError, match="Bad") as failure:
            run_on_server(tmp_path, url)
    assert main(["run", "--env", "two_source", "--base_url", url]) == 2
    monkeypatch.setenv("OPENAI_API_KEY", "secret\none")
    assert main(["run", "--env", "dial_nb.envs.corridor:Corridor", "--base-url", url, "--out", str(tmp_path)]) == 2
    outputs = [
        *traceback.format_exception(failure.value),
        *capsys.readouterr(),
        repr(read_settings(base_url=url, **SETTINGS)),
    ]
    assert "HTTP Request" in caplog.text and "secret" not in caplog.text + "".join(outputs)
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_model_that_is_not_served_is_rejected(servers, tmp_path):
    with pytest.raises(DialError, match="serves fake"):
        run_on_server(tmp_path, servers["chat"][0], model="other")


def test_vllm_uses_token_routes_if_it_has_them(tmp_path):
    with FakeServer("vllm") as new, FakeServer("vllm", "no_token_routes") as old:
        assert run_on_server(tmp_path / "new", new.url).cells[0]["backend"]["backend"] == "vllm"
        assert run_on_server(tmp_path / "old", old.url).cells[0]["backend"]["backend"] == "chat"
    requests = [json.dumps(body) for body in new.get_episode_requests() if "max_tokens" in body]
    assert len(requests) == len(set(requests)) > 0


def test_corrupt_top_logprobs_are_requested_again(servers, tmp_path):
    with FakeServer("vllm", "corrupts_top_logprobs") as server:
        server.delay = 0.02
        run = run_on_server(tmp_path, server.url)
    assert server.corrupted_count > 0
    pd.testing.assert_frame_equal(run.steps, servers["vllm"][1].steps)


def test_llama_cpp_gets_a_grammar(tmp_path):
    with FakeServer("llamacpp") as server:
        run_on_server(tmp_path, server.url)
    assert {body["grammar"] for body in server.get_episode_requests() if "seed" in body} == {
        'root ::= "left" | "right"'
    }


def test_an_episode_stays_on_one_replica(servers, tmp_path):
    with FakeServer() as first, FakeServer() as second:
        pd.testing.assert_frame_equal(run_on_server(tmp_path, [first.url, second.url]).steps, servers["chat"][1].steps)
    tasks = [{body["messages"][1]["content"] for body in server.get_episode_requests()} for server in (first, second)]
    assert all(tasks) and not tasks[0] & tasks[1]
