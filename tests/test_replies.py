"""Free replies, the dialogue, reply signals and truncation."""

import asyncio
import json
import re
from dataclasses import replace

import pytest
from scripted_replies import ReplyBackend

from dial_nb.actions import Form, parse_action
from dial_nb.core.errors import DialError
from dial_nb.core.seeds import draw_uniform
from dial_nb.envs import make
from dial_nb.envs.corridor import Corridor
from dial_nb.llm.core import Reply
from dial_nb.rollout import OPTIMIZERS
from dial_nb.rollout.agent import Agent, TokenUsage
from dial_nb.rollout.episode import EpisodeRunner, observe_step
from dial_nb.rollout.optimizers import SearchConfig
from dial_nb.rollout.traces import restore_nodes
from dial_nb.rollout.truncation import TruncationRate


class Doubling:
    "One question per task, answered by a free reply."

    def reset(self, seed):
        self.answer = str(2 * seed)
        return f"Double {seed}"

    def step(self, reply):
        self.last_reply = reply
        return "Done.", float(self.extract_answer(reply) == self.answer), True

    def extract_answer(self, reply):
        return next(reversed(re.findall(r"\d+", reply)), None)


def read_number(prompt):
    return int(prompt.messages[-1].content.split()[-1])


def run_episode(agent, task, probability=0.0, optimizer="per_action"):
    async def decide_step(step):
        return probability

    runner = EpisodeRunner(agent, OPTIMIZERS[optimizer], SearchConfig(rollouts=3))
    return asyncio.run(runner.run_episode(task, decide_step))


def test_a_free_reply_reaches_the_environment_whole():
    text = "First line.\n\n" + "word " * 900 + "\nThe answer is 14"
    agent = Agent(env := make(Doubling), ReplyBackend(lambda prompt, seed: text, context=4096))
    record, turns = run_episode(agent, "7")
    assert env.user_object.last_reply == text and type(env.user_object.last_reply) is str
    assert record["success"] and record["truncated_replies"] == record["invalid_replies"] == 0
    assert [message.role for message in agent.backend.prompts[0].messages] == ["user"]  # No request for one action
    assert turns[0]["action"] == text and "reply" not in turns[0]
    assert agent.extract_answer(text) == "14" and agent.extract_answer("No idea.") is None


@pytest.mark.parametrize("context", [256, 1024, 4096, 100_000])
@pytest.mark.parametrize("question_length", [5, 600, 5000])
@pytest.mark.parametrize("thinking_tokens", [0, 100])
def test_a_free_reply_gets_the_context_that_the_prompt_leaves(context, question_length, thinking_tokens):
    agent = Agent(make(Doubling), ReplyBackend(None, context), thinking_tokens=thinking_tokens, effort="low")
    node = agent.start("1")
    node = node._replace(messages=(node.messages[0]._replace(content="word " * question_length),))
    prompt = asyncio.run(agent.build_prompt(node))
    available = context - thinking_tokens - asyncio.run(agent.backend.count_tokens(prompt.messages))
    assert min(2048, available - 64) <= prompt.max_tokens <= min(2048, available)
    assert prompt.max_tokens >= min(2048, (context - thinking_tokens - 64) // 4)
    assert (prompt.thinking_tokens, prompt.effort) == (thinking_tokens, "low")
    assert prompt.messages == node.messages or question_length > 0.7 * (context - thinking_tokens - 64)


def explain_move(prompt, seed):
    move = "left" if seed is None or draw_uniform(seed) < 0.3 else "right"
    return f"Thought {seed and seed % 1000}.\nAction: {move}"


@pytest.mark.parametrize("optimizer", ["per_action", "variants", "sequences", "racing", "vote"])
@pytest.mark.parametrize("probability", [0.0, 1.0])
def test_every_prompt_keeps_what_the_model_said(optimizer, probability):
    agent = Agent(Corridor(), ReplyBackend(explain_move))
    record, turns = run_episode(agent, "1", probability, optimizer)
    messages = [message for prompt in agent.backend.prompts for message in prompt.messages]
    assert all(message.content.startswith("Thought") for message in messages if message.role == "assistant")
    assert all(turn["reply"]["text"].endswith(turn["action"]) for turn in turns[:-1])
    assert any("base_reply" in turn for turn in turns) == bool(probability)

    prompted_dialogues = {prompt.messages for prompt in agent.backend.prompts}
    for decision in record["decisions"]:
        *_, node = asyncio.run(restore_nodes(agent, "1", json.loads(json.dumps(turns[: decision["step"] + 1]))))
        assert node.messages in prompted_dialogues


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("finish[a]\nsearch[b]", "finish[a]"),
        ("search[b] and then finish[a]", "search[b]"),
        ("finish[a]\nlook", "finish[a]"),
        ("jump\nlook\nfinish[a]", "look"),
        ("wait\nlook", "wait"),
        ("finish[search[b]", "finish[search[b]"),
    ],
)
def test_the_first_valid_action_of_a_reply_is_taken(reply, action):
    assert parse_action(reply, ["look", "wait"], [Form("search[", "]"), Form("finish[", "]")]) == action


def test_reply_signals_cover_the_whole_reply_and_are_missing_without_logprobs():
    def get_step_signals(reply):
        agent = Agent(make(Doubling), ReplyBackend(lambda prompt, seed: reply))
        return asyncio.run(observe_step(agent, agent.start("1"), TokenUsage())).extra_signals

    reply = Reply("It is 2", 0, 903, [-0.5, -2.0, -0.5], reasoning="Hmm.", reasoning_tokens=900)
    expected = {"reply_tokens": 903, "reasoning_tokens": 900, "mean_logprob": -1.0, "min_logprob": -2.0}
    assert get_step_signals(reply).items() >= expected.items() and "tool" not in get_step_signals(reply)
    assert (
        get_step_signals(reply._replace(logprobs=None)).items() >= {"mean_logprob": None, "min_logprob": None}.items()
    )


def test_a_truncated_reply_is_counted_and_does_not_reach_the_environment():
    backend = ReplyBackend(lambda prompt, seed: "Is it 14 or is it something else")
    agent = Agent(env := make(Doubling), backend, max_reply_tokens=3)
    record, turns = run_episode(agent, "7", probability=1.0, optimizer="vote")
    assert env.user_object.last_reply == "" and not record["success"]
    assert record["truncated_replies"] == record["billed_samples"] > 1
    assert turns[0]["reply"] == {"text": "Is it 14", "finish_reason": "length"}


def test_the_stop_names_the_limit_that_truncated_the_replies():
    def run_until_stopped(agent):
        with pytest.raises(DialError, match="6 of 6 base replies were truncated") as error:
            for task in range(20):
                run_episode(agent, str(task))
        return str(error.value)

    def write_long_reply(prompt, seed):
        return "word " * 500

    agent = Agent(make(Doubling), ReplyBackend(write_long_reply), max_reply_tokens=100)
    assert "`max_reply_tokens` from 100, and" in run_until_stopped(agent)
    assert "and `context`" in run_until_stopped(Agent(agent.env, ReplyBackend(write_long_reply, context=256)))


def test_truncated_optimizer_replies_stop_the_run_although_base_replies_are_complete():
    backend = ReplyBackend(lambda prompt, seed: "word " * 500 if prompt.effort else "2")
    agent = Agent(make(Doubling), backend, max_reply_tokens=100)
    with pytest.raises(DialError, match="6 of 6 optimizer replies"):
        for task in map(str, range(20)):
            for policy in (agent, agent, replace(agent, effort="high")):
                asyncio.run(policy.propose_action(agent.start(task), TokenUsage()))


@pytest.mark.parametrize(("rate", "minimum", "maximum"), [(0.1, 0, 0), (0.25, 0, 0.02), (0.7, 0.99, 1)])
def test_only_a_high_truncation_rate_stops_a_run(rate, minimum, maximum):
    def is_stopped(run):
        monitor = TruncationRate()
        for task in range(60):
            monitor.add_replies(str(task), 8 * (draw_uniform(run, task) < rate), 8)
            if monitor.is_majority:
                return True
        return False

    assert minimum <= sum(map(is_stopped, range(100))) / 100 <= maximum
