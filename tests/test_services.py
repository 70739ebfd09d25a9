"""Whole studies on mocks of hosted APIs and newer servers."""

import json

import fake_services as services
import pandas as pd
import pytest
from conftest import execute_test_study
from fake_server import FakeServer, draw_keyed_normal, is_probe
from fake_services import count_episode_tokens
from openai import _base_client
from scipy.special import softmax
from scipy.stats import entropy
from scripted_replies import Account

from dial_nb import DialError, load_results, run_study
from dial_nb.envs.corridor import Corridor
from dial_nb.llm.openai import server as server_module

pytestmark = pytest.mark.slow

SETTINGS = {"env": Corridor, "model": "fake", "methods": "base_only", "episodes": 2, "max_steps": 2}
VOTE = {"methods": "base_only,always_trigger", "optimizer": "vote@3"}


def run_on(server, output_directory, **settings):
    return execute_test_study(output_directory, **{"base_url": server.url} | SETTINGS | settings)


def compute_first_entropies(run):
    "Compute the fake model's entropy at the first step of each episode of `run`, independently of the backend."
    steps = run.steps.query("step == 0")
    system_message = {"role": "system", "content": Corridor.instructions}
    dialogues = [
        [system_message, {"role": "user", "content": f"Corridor {task}. You are at 0."}] for task in steps.task
    ]
    expected = [entropy(softmax([draw_keyed_normal(messages, rank) for rank in range(20)])) for messages in dialogues]
    return steps.token_entropy, pd.Series(expected, steps.index)


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(_base_client, "INITIAL_RETRY_DELAY", 0.002)


class Quiz:
    "One question with a free reply."

    tasks, max_steps = range(50), 1

    def reset(self, task):
        return f"Double {task}."

    def step(self, reply):
        return "Done.", float(reply == "First line.\nSecond line."), True


@pytest.mark.parametrize(
    ("service", "has_entropy"),
    [
        (services.OpenAi, True),
        (services.OpenAiReasoning, False),
        (services.OpenAiForbiddenLogprobs, False),
        (services.OpenAiOptionalReasoning, True),
        (services.Gemini, False),
        (services.Anthropic, False),
        (services.DeepSeek, True),
        (services.Sglang, True),
        (services.Ollama, True),
        (services.LlamaRouter, True),
        (services.SmallSeeds, True),
        (services.NoSingleTokens, True),
        (services.TypedContent, True),
        (services.ScaledLogprobs, True),
    ],
)
def test_a_study_finishes_with_valid_actions_and_the_defined_entropy(service, has_entropy, tmp_path):
    with service() as server:
        run = run_on(server, tmp_path, **VOTE)
    actual, expected = compute_first_entropies(run)
    assert len(run.episodes) == 4 and run.episodes.invalid_replies.sum() == 0
    assert actual.tolist() == pytest.approx(expected.tolist()) if has_entropy else actual.isna().all()


@pytest.mark.parametrize(
    ("service", "reasoning_count"),
    [(services.OpenAiReasoning, 900), (services.Gemini, 70), (services.DeepSeek, 40), (services.TypedContent, 3)],
)
def test_billed_tokens_are_the_servers_count_and_entropy_takes_no_request(service, reasoning_count, tmp_path):
    with service() as server:
        run = run_on(server, tmp_path)
    assert len(server.get_episode_requests()) == len(run.steps)
    assert run.episodes.billed_tokens.sum() == count_episode_tokens(server) == run.computed_tokens
    assert set(run.steps.reasoning_tokens) == {reasoning_count} and set(run.steps.reply_tokens) == {reasoning_count + 1}


@pytest.mark.parametrize("behavior", ["think_tags", "closing_tag", "reasoning_field"])
def test_a_free_reply_is_complete_and_excludes_the_reasoning(behavior, tmp_path):
    reply = {"reasoning": "one two " * 300, "content": "First line.\nSecond line."}
    with FakeServer(behavior, write_reply=lambda body, index: reply) as server:
        run = run_on(server, tmp_path, env=Quiz, max_reply_tokens=20)
    assert run.episodes.success.all() and len(server.get_episode_requests()) == 2
    assert run.episodes.billed_tokens.sum() == count_episode_tokens(server)
    assert (run.steps.reply_tokens - run.steps.reasoning_tokens).tolist() == [4, 4]
    assert set(run.steps.min_logprob) == {-0.5} and run.steps.token_entropy.min() > 2


def test_reasoning_without_its_closing_tag_is_not_an_action(tmp_path):
    reply = {"reasoning": "left\n" * 3_000, "content": "right"}
    with FakeServer("closing_tag", write_reply=lambda body, index: reply) as server:
        run = run_on(server, tmp_path, episodes=1, max_steps=1)
    assert run.episodes[["truncated_replies", "invalid_replies"]].to_numpy().tolist() == [[1, 0]]
    assert run.steps.token_entropy.isna().all() and run.traces.action[0] != "left"


def test_reasoning_past_the_limit_is_a_billed_truncated_reply(tmp_path):
    class EndlessReasoning(services.OpenAiReasoning):
        def count_reasoning_tokens(self, body):
            return super().count_reasoning_tokens(body) if is_probe(body) else 10**6

    with EndlessReasoning() as server:
        run = run_on(server, tmp_path, episodes=1, max_steps=1)
    assert run.episodes.truncated_replies.tolist() == [1] and run.episodes.billed_tokens.min() > 16_384
    summary = repr(load_results(tmp_path))
    assert "truncated at their token limit" in summary and "max_reply_tokens" not in summary

    with EndlessReasoning() as server, pytest.raises(DialError, match="one of the listed actions"):
        run_on(server, tmp_path / "stopped", episodes=8, max_steps=1)


def test_a_higher_limit_repeats_only_the_truncated_replies(tmp_path):
    settings = {"env": Quiz, "cache": tmp_path / "cache", "episodes": 3}
    lengths = iter([5, 50, 5, 50])
    with FakeServer(write_reply=lambda body, index: "word " * next(lengths)) as server:
        first = run_on(server, tmp_path / "first", max_reply_tokens=20, **settings)
        second = run_on(server, tmp_path / "second", max_reply_tokens=60, **settings)
    assert (sorted(first.steps.reply_tokens), first.episodes.truncated_replies.sum()) == ([5, 5, 20], 1)
    assert sorted(second.steps.reply_tokens) == [5, 5, 50] and len(server.get_episode_requests()) == 4


class AdaptiveReasoning(services.OpenAiReasoning):
    "It does not reason on a lone greeting, whatever the effort."

    def read_request(self, body):
        request = super().read_request(body | {"max_completion_tokens": 10**6} if self.skips_reasoning(body) else body)
        request |= {name: body[name] for name in ("max_completion_tokens",) if name in body}
        return request | {"reasoning_count": 0} if self.skips_reasoning(body) else request

    def skips_reasoning(self, body):
        return is_probe(body) and len(body["messages"]) == 1


def test_reasoning_is_turned_off_on_a_model_that_skips_it_in_the_probe(tmp_path):
    with AdaptiveReasoning() as server:
        server.reasoning_counts = services.OpenAiOptionalReasoning.reasoning_counts
        run = run_on(server, tmp_path)
    assert set(run.steps.reasoning_tokens) == {0} and run.steps.token_entropy.notna().all()


def test_a_probe_that_reaches_its_limit_is_not_a_rejected_parameter(tmp_path):
    with AdaptiveReasoning(write_reply=write_parallel_calls) as server:
        server.reasoning_counts = (("medium", 9_000),)
        run = run_on(server, tmp_path, env=Account)
    dialect = json.loads((tmp_path / "dialects.json").read_text())["dialects"]["backbone"]["fake"][""]
    assert run.episodes.success.all() and dialect["accepts_system_role"] and dialect["accepts_empty_message"]


def test_unexpected_reasoning_does_not_count_against_the_reply_limit(tmp_path):
    reply = {"reasoning": "hmm " * 16, "content": "First line.\nSecond line."}
    with FakeServer(write_reply=lambda body, index: reply) as server:
        run = run_on(server, tmp_path, env=Quiz, max_reply_tokens=20)
    assert run.episodes.success.all() and run.episodes.truncated_replies.sum() == 0


def test_a_filtered_prompt_is_an_invalid_reply(tmp_path):
    class ContentFilter(services.OpenAi):
        def build_response(self, path, body):
            if path.endswith("/completions") and not is_probe(body) and int(body["messages"][-1]["content"][7:-1]) % 2:
                return 400, b'{"error": {"code": "content_filter", "message": "The response was filtered."}}', {}
            return super().build_response(path, body)

    with ContentFilter(write_reply=lambda body, index: "First line.\nSecond line.") as server:
        episodes = run_on(server, tmp_path, env=Quiz, episodes=6, **VOTE).episodes
    is_filtered = episodes.task.astype(int) % 2 == 1
    assert 0 < is_filtered.sum() < 12 and episodes.success.eq(~is_filtered).all()
    assert episodes.invalid_replies.eq(is_filtered).all()


def write_parallel_calls(body, index):
    if body["messages"][-1]["role"] == "tool":
        return "Finished."
    amount = int(body["messages"][-1]["content"].split()[-1])
    return {"tool_calls": [("add", {"amount": amount - 1}), ("add", {"amount": 1})]}


@pytest.mark.parametrize("service", [services.NoToolLogprobs, services.Gemini, services.Anthropic, services.DeepSeek])
def test_parallel_tool_calls_go_to_the_environment_and_back(service, tmp_path):
    with service(write_reply=write_parallel_calls) as server:
        run = run_on(server, tmp_path, env=Account)
    requests = server.get_episode_requests()
    assert run.episodes.success.all() and len(requests) == 4 and all(body["tools"] for body in requests)
    *_, assistant, first_result, second_result = requests[-1]["messages"]
    ids = [call["id"] for call in assistant["tool_calls"]]
    assert ids == [first_result["tool_call_id"], second_result["tool_call_id"]] and len(set(ids) - {""}) == 2
    if service is services.NoToolLogprobs:
        assert run.steps.token_entropy.isna().tolist() == (run.steps.step == 0).tolist()


def test_the_entropy_request_for_a_tool_call_generates_one_token(tmp_path):
    class NoLogprobsAtTheLimit(services.ScaledLogprobs):
        def edit_response(self, body, response):
            super().edit_response(body, response)
            for choice in response["choices"]:
                choice["logprobs"] = choice["message"]["content"] and choice["logprobs"]

    with NoLogprobsAtTheLimit(write_reply=write_parallel_calls) as server:
        run = run_on(server, tmp_path, env=Account, episodes=1)
    assert [body["max_tokens"] for body in server.get_episode_requests() if "top_logprobs" in body] == [1, 1]
    assert run.steps.token_entropy.isna().tolist() == [True, False]


def test_effort_is_sent_in_its_own_dialect(tmp_path):
    with services.OpenAiOptionalReasoning() as server:
        run = run_on(server, tmp_path, methods="always_trigger", optimizer="effort@high", measure_gain="none")
    efforts = {(body["reasoning_effort"], "temperature" in body) for body in server.get_episode_requests()}
    assert efforts == {("none", True), ("high", False)}
    assert run.steps.cost.between(6_000, 6_200).all() and run.steps.token_entropy.notna().all()


@pytest.mark.parametrize(
    ("behavior", "field"), [("vllm", "thinking_token_budget"), ("llamacpp", "thinking_budget_tokens")]
)
def test_thinking_budget_is_sent_without_a_constraint(behavior, field, tmp_path):
    with FakeServer(behavior) as server:
        run = run_on(server, tmp_path, api="chat", methods="always_trigger", optimizer="think@30")
    requests = [body for body in server.get_episode_requests() if body["chat_template_kwargs"]["enable_thinking"]]
    assert {body[field] for body in requests} == {30} and len(requests) == len(run.steps)
    assert not any({"grammar", "structured_outputs"} & set(body) for body in requests)


class NoThinkingMode(services.LlamaRouter):
    def read_request(self, body):
        return services.omit_fields(body, "thinking_budget_tokens")


class NoEffort(services.Sglang):
    "A hybrid model that thinks by default, and ignores the effort."

    def read_request(self, body):
        services.reject_if(body.get("reasoning_effort") == "invalid", "Input should be 'low', 'medium' or 'high'")
        return body | {"reasoning_effort": "none" if "chat_template_kwargs" in body else "medium"}


class NoTools(services.Service):
    def read_request(self, body):
        services.reject_if("tools" in body, "Start the server with --enable-auto-tool-choice")
        return body


@pytest.mark.parametrize(
    ("service", "settings", "message"),
    [
        (services.OpenAi, {"optimizer": "effort@high"}, "Unsupported parameter: 'reasoning_effort'"),
        (services.OpenAiReasoning, {"optimizer": "effort@minimal"}, "Unsupported value: 'reasoning_effort'"),
        (services.Anthropic, {"optimizer": "effort@high"}, "ignores reasoning_effort"),
        (services.OpenAiReasoning, {"optimizer": "think@100"}, "only vLLM and llama.cpp"),
        (NoEffort, {"optimizer": "effort@high"}, "ignores reasoning_effort"),
        (NoThinkingMode, {"optimizer": "think@100"}, "no thinking mode"),
        (NoTools, {"env": Account}, "cannot call tools.*enable-auto-tool-choice"),
        (services.ScaledLogprobs, {"methods": "seag"}, "Leave seag out"),
        (services.Gemini, {"model": "typo"}, "404: The model typo does not exist. It serves models/fake"),
        (services.Anthropic, {"model": None}, "set `model`"),
        (services.LlamaRouter, {"model": "typo"}, "serves fake, other"),
    ],
)
def test_an_unsupported_study_is_refused_before_any_episode(service, settings, message, tmp_path):
    with service() as server, pytest.raises(DialError, match=message):
        run_on(server, tmp_path / "run", **{"methods": "always_trigger"} | settings)
    assert server.get_episode_requests() == [] and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("path", "model"),
    [("/openai/deployments/fake/chat/completions?api-version=2024-10-21", None), ("/openai/v1/", "fake")],
)
def test_azure_urls_and_key_header(path, model, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", services.Azure.api_key)
    with services.Azure() as server:
        run = run_on(server, tmp_path, base_url=server.url.removesuffix("/v1") + path, model=model)
    assert run.cells[0]["backbone"] == "fake" and run.episodes.invalid_replies.sum() == 0


def test_a_changing_provider_gives_the_defined_entropy_or_none_and_resumes(tmp_path):
    with services.OpenRouter() as server:
        run_on(server, tmp_path, episodes=1)
        server.requests.clear()
        run = run_on(server, tmp_path, episodes=16, max_steps=2, concurrency=1)
    actual, expected = compute_first_entropies(run)
    assert 0 < actual.isna().sum() < 16 and actual.dropna().tolist() == pytest.approx(expected[actual.notna()].tolist())
    assert len({json.dumps(body) for body in server.requests if is_probe(body)}) == 1


def test_a_corrupt_dialect_file_is_named(tmp_path):
    with FakeServer() as server:
        run_on(server, tmp_path, episodes=0)
        path = tmp_path / "dialects.json"
        path.write_text(path.read_text().replace('"seed_bits": 52', '"seed_bits": 7'))
        with pytest.raises(DialError, match=r"dialects\.json is corrupt"):
            run_on(server, tmp_path)


@pytest.mark.parametrize("rate", [0.4, 1])
def test_removed_alternatives_on_a_shared_vllm_are_never_zero_entropy(rate, tmp_path):
    with services.SharedVllm(rate) as server:
        actual, expected = compute_first_entropies(run_on(server, tmp_path, api="chat", episodes=4, concurrency=1))
    assert actual.isna().all() if rate == 1 else actual.tolist() == pytest.approx(expected.tolist())


def test_logprobs_after_temperature_give_no_confidence(tmp_path):
    with services.ScaledLogprobs() as server:
        run = run_on(server, tmp_path, base_temperature=0.7)
    actual, expected = compute_first_entropies(run)
    assert run.steps.confidence.isna().all() and actual.tolist() == pytest.approx(expected.tolist())


def test_sglang_gets_its_own_constraint_and_top_k(tmp_path):
    with services.Sglang() as server:
        run_on(server, tmp_path)
    requests = [body for body in server.get_episode_requests() if "seed" in body]
    assert {(body["regex"], body["top_k"]) for body in requests} == {("left|right", -1)}


def test_instructions_move_to_the_user_message_without_a_system_role(tmp_path):
    with services.NoSystemRole() as server:
        run_on(server, tmp_path)
    prefix = f"{Corridor.instructions}\n\nCorridor"
    assert all(body["messages"][0]["content"].startswith(prefix) for body in server.get_episode_requests())


def test_an_empty_reply_does_not_stop_the_episode(tmp_path):
    with services.Anthropic(write_reply=lambda body, index: "" if len(body["messages"]) == 2 else "right") as server:
        run = run_on(server, tmp_path)
    assert run.episodes.invalid_replies.tolist() == [1, 1] and run.episodes.steps.tolist() == [2, 2]


class Library:
    "An environment whose observations have 300 words each."

    actions, tasks, max_steps = ("left", "right"), range(50), 4

    def reset(self, task):
        return f"Shelf {task}. " + "a book " * 150

    def step(self, action):
        return "a book " * 150, 0, False


def test_ollamas_context_is_measured_and_the_history_is_trimmed(tmp_path):
    with services.Ollama() as server:
        server.window = 700
        run = run_on(server, tmp_path, env=Library, max_steps=4)
    assert run.cells[0]["context"] == 700 and server.dropped_count == 0 and run.episodes.trimmed_prompts.min() > 0
    assert set(run.steps.reasoning_tokens) == {0}


def test_silent_truncation_by_an_unknown_server_stops_the_run(tmp_path):
    with services.Ollama() as server:
        server.window, server.model_infos = 200, [{"id": "fake"}]
        with pytest.raises(DialError, match=r"truncated a prompt of 315 words to 210 tokens.*context=210"):
            run_on(server, tmp_path, env=Library)


def test_a_router_that_unloads_its_model_keeps_its_identity(tmp_path, monkeypatch):
    monkeypatch.setattr(server_module, "WEIGHTS_CHECK_SECONDS", 0)
    with services.LlamaRouter() as server:
        run_on(server, tmp_path, episodes=1)
        server.is_loaded = False
        run = run_on(server, tmp_path, episodes=4)
    assert run.cells[0]["backend"]["weights"] == "10 parameters in 20 bytes" and len(run.episodes) == 4


def test_a_reasoning_model_gives_results_and_says_what_it_cannot_do(tmp_path, capsys):
    settings = SETTINGS | {"methods": "base_only,dial@no_llm", "optimizer": "effort@high", "explore": 3}
    with services.OpenAiReasoning() as server:
        results = run_study(tmp_path, base_url=server.url, **settings)
    messages = capsys.readouterr().err
    assert len(results.table) == 2 and messages.count("temperature 1") == messages.count("no log-probabilities") == 1
