"""Tool calls in adapted classes and subclasses, and live environments."""

import asyncio
import dataclasses
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scripted_replies import ACCOUNT_TOOLS, LIVE_CALLS, Account, LiveAccount, ReplyBackend, make_call_reply

from dial_nb.core.concurrency import gather_results
from dial_nb.core.errors import DialError
from dial_nb.envs import Environment, State, make
from dial_nb.envs.adapter import SimulatorAdapter
from dial_nb.envs.tools import ToolSchemas, format_tool_result
from dial_nb.rollout import OPTIMIZERS
from dial_nb.rollout.agent import Agent, TokenUsage
from dial_nb.rollout.episode import EpisodeRunner
from dial_nb.rollout.traces import restore_nodes


class AccountSubclass(Environment):
    tools, max_steps = ACCOUNT_TOOLS, 4

    def tasks(self):
        return ["3"]

    def start(self, task):
        return State(f"Add {task}", memory=0)

    def call_tool(self, name, arguments, state):
        balance = state.memory + arguments.get("amount", 0)
        return replace(state, observation={"balance": balance}, memory=balance)

    def advance(self, state, action):
        success = state.memory == int(state.task)
        return replace(state, observation="Done.", reward=float(success), done=True, success=success)


def make_agent(env, *replies):
    "Create an agent that gives `replies` in order, one per step."

    def get_reply(prompt, seed):
        return replies[sum(message.role == "assistant" for message in prompt.messages)]

    return Agent(make(env), ReplyBackend(get_reply))


async def run_episode(agent, task="3", probability=0.0, optimizer="vote"):
    async def decide_step(step):
        return probability

    return await EpisodeRunner(agent, OPTIMIZERS[optimizer]).run_episode(task, decide_step)


@pytest.mark.parametrize("env", [Account, AccountSubclass])
def test_parallel_calls_are_one_step_and_a_reply_without_a_call_is_the_answer(env):
    calls = make_call_reply(("add", {"amount": 1}), ("add", {"amount": 2}), ("get_balance", ""), text="Adding.")
    agent = make_agent(env, calls, "It is done.")
    record, turns = asyncio.run(run_episode(agent))
    assert record["success"] and record["steps"] == 2 and record["invalid_replies"] == 0
    task, reply, *results = agent.backend.prompts[-1].messages
    assert [tool["function"]["name"] for tool in json.loads(task.tools)] == ["add", "get_balance"]
    assert reply.content == "Adding." and [call.id for call in reply.tool_calls] == ["id0", "id1", "id2"]
    assert [(result.role, result.tool_call_id, json.loads(result.content)["balance"]) for result in results] == [
        ("tool", "id0", 1),
        ("tool", "id1", 3),
        ("tool", "id2", 3),
    ]
    assert [(row["extra_signals"]["tool"], row["signals"]["is_finish"]) for row in record["decisions"]] == [
        ("add", 0),
        ("(none)", 1),
    ]
    assert ["tool_results" in turn for turn in turns] == [False, True, False]


@pytest.mark.parametrize("env", [Account, AccountSubclass])
@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        ("subtract", {"amount": 1}, "no tool 'subtract'. The tools are: add, get_balance"),
        ("add", '{"amount": 1', "valid JSON object"),
        ("add", '{"amount": NaN}', "valid JSON object"),
        ("add", "[1]", "valid JSON object"),
        ("add", "[" * 10**5, "valid JSON object"),
        ("add", {}, "'amount' is a required property"),
        ("add", {"amount": "one"}, "$.amount: 'one' is not of type 'integer'"),
        ("get_balance", {"amount": 1}, "'amount' was unexpected"),
    ],
    ids=range(8),
)
def test_an_invalid_call_gets_an_error_result_and_the_others_run(env, name, arguments, error):
    agent = make_agent(env, make_call_reply((name, arguments), ("add", {"amount": 3})), "Done.")
    record, turns = asyncio.run(run_episode(agent))
    assert record["success"] and record["invalid_replies"] == 1 and error in turns[1]["tool_results"][0]
    _, reply, *_ = agent.backend.prompts[-1].messages
    assert all(isinstance(json.loads(call.arguments), dict) for call in reply.tool_calls)


def test_text_is_never_executed_as_a_call():
    agent = make_agent(Account, 'tool_calls: [["add", {"amount": 3}]]')
    record, _ = asyncio.run(run_episode(agent))
    assert record["steps"] == 1 and not record["success"]


def test_a_truncated_call_is_not_executed():
    agent = make_agent(Account, make_call_reply(("add", {"amount": 3}))._replace(finish_reason="length"))
    record, _ = asyncio.run(run_episode(agent))
    assert record["truncated_replies"] == 1 and agent.env.user_object.balance == 0


def test_calls_after_the_end_of_the_episode_are_not_executed():
    class OneCall(Account):
        def call_tool(self, name, arguments):
            return super().call_tool(name, arguments)[0], 1, True

    agent = make_agent(OneCall, make_call_reply(("add", {"amount": 1}), ("add", {"amount": 2})))
    record, _ = asyncio.run(run_episode(agent))
    assert (record["reward"], record["success"], agent.env.user_object.balance) == (1, True, 1)


@pytest.mark.parametrize("result", [State("ok", reward=0.5), ("ok", 0.5, False)])
def test_a_subclass_without_the_state_parameter_keeps_its_memory_and_reward(result):
    class Stateless(AccountSubclass):
        def call_tool(self, name, arguments):
            return result

    agent = make_agent(Stateless)
    action = 'tool_calls: [["get_balance", {}]]'
    node = asyncio.run(agent.advance(agent.start("3"), action, action))
    assert (node.state.reward, node.state.memory, node.messages[-1].content) == (1.0, 0, "ok")


@dataclasses.dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (None, "null"),
        (np.float32(0.5), "0.5"),
        (b"caf\xc3\xa9", "café"),
        ({(1, 2): np.arange(2), "é": {"b", "a"}}, '{"(1, 2)": [0, 1], "é": ["a", "b"]}'),
        (pd.DataFrame({"x": [1, 2]}), '[{"x": 1}, {"x": 2}]'),
        ([Point(1)], '[{"x": 1}]'),
    ],
)
def test_a_result_that_is_not_text_is_sent_as_json(result, text):
    assert format_tool_result(result) == text


def test_equal_calls_share_their_votes():
    agent = make_agent(Account)
    spellings = [
        [("add", '{"amount": 3}'), ("get_balance", "{}")],
        [("add", '{ "amount":3.0 }'), ("get_balance", "")],
        [("get_balance", " {\n}"), ("add", '{"\\u0061mount": 3}')],
        [("add", '{"amount": 4}'), ("get_balance", "{}")],
    ]
    backend = ReplyBackend(lambda prompt, seed: make_call_reply(*spellings.pop()))
    samples = asyncio.run(replace(agent, backend=backend).sample(agent.start("3"), "test", 1, range(4), TokenUsage()))
    other_answer, *answers = (agent.extract_answer(sample.action) for sample in samples)
    assert len(set(answers)) == 1 and other_answer not in answers


def test_a_valid_call_wins_a_tied_vote_against_an_invalid_base_call():
    def write_call(prompt, seed):
        return make_call_reply(("add", {"amount": "three" if seed is None else seed % 1000}))

    _, turns = asyncio.run(run_episode(Agent(make(Account, max_steps=1), ReplyBackend(write_call)), probability=1.0))
    assert "three" in turns[0]["base_action"] and "balance" in turns[1]["observation"]


def test_listed_actions_apply_to_the_final_answer_and_do_not_rule_out_calls():
    env = type("Listed", (Account,), {"actions": ("done", "give up")})
    agent = make_agent(env, make_call_reply(("add", {"amount": 3})), "Perhaps.", "I added 3.\nDone.")
    record, turns = asyncio.run(run_episode(agent))
    assert record["success"] and record["invalid_replies"] == 1 and turns[2]["action"] == "done"
    assert all(prompt.is_free for prompt in agent.backend.prompts)
    question = asyncio.run(agent.advance(agent.start("3"), turns[0]["action"])).with_question("Sure?", ("yes", "no"))
    prompt = asyncio.run(agent.build_prompt(question))
    assert prompt.choices == ("yes", "no") and [message.role for message in prompt.messages[-2:]] == ["tool", "user"]


def test_a_schema_may_refer_to_its_own_definitions():
    parameters = {"properties": {"x": {"$ref": "#/$defs/count"}}, "$defs": {"count": {"type": "integer"}}}
    schemas = ToolSchemas([{"name": "move", "parameters": parameters}])
    assert schemas.find_call_error("move", {"x": 1}) is None and schemas.find_call_error("move", {"x": "1"})
    with pytest.raises(DialError, match="which it lacks"):
        ToolSchemas([{"name": "move", "parameters": parameters | {"$defs": {}}}]).find_call_error("move", {"x": 1})


def test_an_adapted_class_with_tools_can_be_forked():
    agent = make_agent(Account)
    add = 'tool_calls: [["add", {"amount": %d}]]'
    node = asyncio.run(agent.advance(agent.start("3"), add % 1))
    states = [asyncio.run(agent.advance(node, add % amount, "Done.")).state for amount in (5, 2, 7)]
    assert [state.success for state in states] == [False, True, False]


@pytest.mark.parametrize("context", range(110, 260, 25))
def test_trimming_keeps_the_tools_and_each_call_with_its_results(context):
    def write_calls(prompt, seed):
        return make_call_reply(*[("add", {"amount": 1})] * (1 + len(agent.backend.prompts) % 3), text="word " * 5)

    agent = Agent(make(Account, max_steps=20), ReplyBackend(write_calls, context))
    record, _ = asyncio.run(run_episode(agent))
    assert record["trimmed_prompts"]
    for task, *messages in (prompt.messages for prompt in agent.backend.prompts):
        assert task.tools and task.content == "Add 3"
        replies = [message for message in messages if message.role == "assistant"]
        expected_ids = [call_id for reply in replies for call_id in ("", *(call.id for call in reply.tool_calls))]
        assert [message.tool_call_id for message in messages] == expected_ids


@pytest.mark.parametrize(
    ("members", "error"),
    [
        ({"tools": ["add"]}, "function schema with a name"),
        ({"tools": ACCOUNT_TOOLS * 2}, "unique"),
        ({"tools": [{"name": "add", "parameters": {"type": "dict"}}]}, "not a JSON Schema"),
        ({"call_tool": None}, "Give it the method call_tool"),
    ],
)
@pytest.mark.parametrize("env", [Account, AccountSubclass])
def test_invalid_tools_are_refused_when_the_environment_is_made(env, members, error):
    with pytest.raises(DialError, match=error):
        make(type("Invalid", (env,), members))


def test_tools_may_name_something_else_without_call_tool():
    env = make(type("Workshop", (Account,), {"tools": ["hammer", "saw"], "call_tool": None}))
    assert not Agent(env, None).start("3").messages[0].tools


def add_the_target(prompt, seed):
    target = int(prompt.messages[0].content.split()[-1])
    step_count = sum(message.role == "assistant" for message in prompt.messages)
    return make_call_reply(("add", {"amount": [target - 1, 1][step_count]})) if step_count < 2 else "Done."


def test_each_live_episode_has_its_own_instance_and_calls_each_tool_once():
    LIVE_CALLS.clear()
    agent, tasks = Agent(make(LiveAccount), ReplyBackend(add_the_target)), ["5", "6", "5", "7"]
    agent.env.instance_pool.create_instance = lambda: SimulatorAdapter(LiveAccount())
    assert not LIVE_CALLS
    for repeat_count in (1, 2):
        episodes = asyncio.run(gather_results(run_episode(agent, task, 1.0) for task in tasks))
        assert all(record["success"] for record, _ in episodes) and len(LIVE_CALLS) == 8 * repeat_count
    record, turns = json.loads(json.dumps(episodes[0]))
    assert not any(decision.keys() & {"gain", "utility"} for decision in record["decisions"])
    *_, node = asyncio.run(restore_nodes(agent, "5", turns[:3]))
    assert asyncio.run(agent.build_prompt(node)) in agent.backend.prompts and len(LIVE_CALLS) == 16


def test_a_live_environment_refuses_a_fork_before_any_call():
    LIVE_CALLS.clear()
    agent = Agent(make(LiveAccount), ReplyBackend(add_the_target))
    with pytest.raises(DialError, match="deterministic = False"):
        asyncio.run(run_episode(agent, probability=1.0, optimizer="per_action"))
    assert not LIVE_CALLS
    state, action = agent.env.reset("3"), 'tool_calls: [["get_balance", {}]]'
    agent.env.step(state, action)
    with pytest.raises(DialError, match="only its latest state"):
        agent.env.step(state, action)
    assert len(LIVE_CALLS) == 1


def test_live_episodes_refuse_to_share_one_object():
    account = LiveAccount()
    agent = Agent(make(lambda: account), ReplyBackend(add_the_target))
    with pytest.raises(DialError, match="one instance for each concurrent episode"):
        asyncio.run(gather_results(run_episode(agent, task) for task in "56"))
