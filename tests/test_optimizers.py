"""Voting, reasoning, escalation and custom optimizers on free replies, and the defaults of a qa study."""

import asyncio
import itertools
import random
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fake_server import FakeServer
from scipy import stats

from dial_nb import DialError, plan_study, run_study
from dial_nb.envs import Environment, State, make
from dial_nb.envs.corridor import Corridor
from dial_nb.llm.core import Reply
from dial_nb.llm.scripted import ScriptedBackend
from dial_nb.rollout import make_optimizer
from dial_nb.rollout.agent import ActionSample, Agent, TokenUsage
from dial_nb.rollout.deployable import compute_majority_probability
from dial_nb.rollout.optimizers import SearchConfig
from dial_nb.study.jobs import get_scorer_name, make_runner
from dial_nb.study.requirements import check_optimizer
from dial_nb.study.settings import read_settings

BOINF_PATH = Path(__file__).parents[2] / "shared/data/recorded/boinf.parquet"


def write_questions(directory, count):
    "Write questions whose answer is their number. Those with an odd number are longer."
    questions = [f"Repeat {number}." + " Take care." * 10 * (number % 2) for number in range(count)]
    pd.DataFrame({"question": questions, "answer": range(count)}).to_csv(path := directory / "qa.csv", index=False)
    return path


class ReplayAgent:
    "An agent whose samples are `answers`, in order. None is a reply with no answer."

    def __init__(self, answers):
        self.answers = [answer or "" for answer in answers]

    def extract_answer(self, action):
        return action or None

    async def sample(self, node, purpose, temperature, draws, usage):
        usage.samples += len(draws)
        return [ActionSample(self.answers[index], True, None) for index in draws]


async def replay_vote(optimizer, answers):
    "Return the answer that `optimizer` selects from `answers`, of which the first is the base, and the number used."
    usage, optimize = TokenUsage(samples=1), make_optimizer(f"{optimizer}@{len(answers) - 1}").optimize
    result = await optimize(ReplayAgent(answers[1:]), None, answers[0] or "", SearchConfig(), usage)
    return result.chosen.plan[0], usage.samples


def test_the_stopping_probability_is_the_beta_distributions():
    for first, second in [*itertools.product(range(12), repeat=2), (520, 481)]:
        expected = stats.beta.sf(0.5, first + 1, second + 1)
        assert compute_majority_probability(first, second) == pytest.approx(expected, rel=1e-9)


def test_an_adaptive_vote_equals_sampling_one_at_a_time():
    generator, probabilities = random.Random(0), stats.beta.sf(0.5, *np.mgrid[1:22, 1:22])
    for _ in range(100):
        answers = generator.choices(["a", "b", "c", None], [generator.random() ** 3 for _ in range(4)], k=20)
        for count in range(1, len(answers) + 1):
            votes = Counter(filter(None, answers[:count]))
            if probabilities[tuple(sorted([*votes.values(), 0, 0], reverse=True)[:2])] >= 0.95:
                break
        assert asyncio.run(replay_vote("adaptive_vote", answers)) == (max(votes, key=votes.get, default=""), count)


@pytest.mark.slow
@pytest.mark.skipif(not BOINF_PATH.exists(), reason="needs the recorded answers")
def test_an_adaptive_vote_keeps_the_accuracy_of_64_real_samples():
    filters = [("dataset", "==", "math500"), ("level", "==", "gpt-oss-20b")]
    table = pd.read_parquet(BOINF_PATH, filters=filters).fillna({"answer": ""})
    generator, groups = random.Random(0), [rows for _, rows in table.groupby("task")]
    tasks = [(rows.gold.iloc[0], generator.sample(rows.answer.tolist(), 64)) for rows in groups * 4]

    async def measure_optimizer(optimizer):
        results = [(gold, *await replay_vote(optimizer, answers)) for gold, answers in tasks]
        return np.mean([(gold == answer, count) for gold, answer, count in results], axis=0)

    (accuracy, sample_count), (full_accuracy, _) = (
        asyncio.run(measure_optimizer(name)) for name in ("adaptive_vote", "vote")
    )
    assert (accuracy, full_accuracy) == pytest.approx((0.953, 0.953), abs=0.005)
    assert sample_count == pytest.approx(5.7, abs=0.3)


def run_triggered_episode(env, write_reply, optimizer, **agent_options):
    async def decide_step(step):
        return 1.0

    agent = Agent(env, ScriptedBackend(write_reply=write_reply), **agent_options)
    return asyncio.run(make_runner(agent, read_settings(env="fever"), optimizer).run_episode("8", decide_step))


@pytest.mark.parametrize("optimizer", ["vote", "vote@4", "adaptive_vote@9", "think@50", "effort@high", "escalate"])
@pytest.mark.parametrize(("base", "other", "gain"), [(6, 7, 1), (7, 6, -1), (5, 6, 0), (7, 7, 0)])
def test_utility_at_a_free_reply_is_whether_the_gain_is_positive(tmp_path, optimizer, base, other, gain):
    def write_reply(prompt, seed):
        return f"It is {base}." if seed is None else f"Attempt {seed}. Answer: {other}.0"

    larger_backend = ScriptedBackend(write_reply=lambda prompt, seed: f"Surely {other}")
    env = make("qa", data=write_questions(tmp_path, 9))
    record, _ = run_triggered_episode(env, write_reply, optimizer, larger_backend=larger_backend)
    (decision,) = record["decisions"]
    assert (decision["gain"], decision["utility"], record["success"]) == (gain, gain > 0, other == 7)


@pytest.mark.parametrize("optimizer", ["vote@4", "adaptive_vote@9", "think@50"])
def test_truncated_samples_leave_the_base_reply(tmp_path, optimizer):
    def write_reply(prompt, seed):
        return "7" if seed is None else Reply("First, 3", 10, 3, finish_reason="length")

    record, _ = run_triggered_episode(make("qa", data=write_questions(tmp_path, 9)), write_reply, optimizer)
    assert record["success"] and record["truncated_replies"] == record["billed_samples"] - 1 > 0


def write_chat_reply(body, index):
    "Short questions are always right. Long ones are right with reasoning, and in 70% of the samples without it."
    number = int(re.search(r"Repeat (\d+)", body["messages"][-1]["content"])[1])
    if body.get("reasoning_effort") == "high" or body.get("thinking_budget_tokens"):
        return {"reasoning": "Let me check. " * 10, "content": f"Answer: {number}"}
    draw = random.Random(body.get("seed", 0) + index).random() if body["temperature"] else 1
    answer = number if number % 2 == 0 or draw < 0.7 else round(1000 * draw)
    return f"{'I will take care. ' * (number % 2)}My estimate is {draw}.\nAnswer: {answer}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "methods", "behaviors"),
    [(None, None, []), ("effort@high", "dial@no_llm", []), ("think@100", "dial@no_llm", ["llamacpp"])],
)
def test_one_command_on_a_small_file_learns_where_the_optimizer_helps(tmp_path, optimizer, methods, behaviors):
    settings = {"env": "qa", "data": write_questions(tmp_path, 75), "optimizer": optimizer, "methods": methods}
    settings["features"] = methods and "dial_nb.features.text:compute_text_features"
    with FakeServer(*behaviors, write_reply=write_chat_reply) as server:
        results = run_study(tmp_path / "run", base_url=server.url, api="chat", quiet=True, **settings)
    episodes = results.run.episodes
    assert episodes.groupby("phase").task.nunique().to_dict() == {"evaluate": 50, "explore": 25}
    assert set(episodes.scorer) == {"none"} and len(episodes) == plan_study(**settings).cells.episodes.sum()
    gated = episodes[episodes.method == (methods or "value_gate")]
    is_long = gated.task.astype(int) % 2 == 0
    assert gated.triggers[~is_long].sum() == 0 and gated.success[is_long].mean() > 0.8


@pytest.mark.parametrize(
    ("count", "settings", "expected"),
    [
        (1000, {}, (100, 200)),
        (10, {}, (3, 7)),
        (10, {"episodes": 8}, (2, 8)),
        (10, {"explore": 5}, (5, 5)),
        (10, {"methods": "base_only"}, (None, 7)),
        (10, {"methods": "base_only", "explore": 0}, (0, 10)),
    ],
)
def test_the_size_of_a_qa_study_follows_its_file(tmp_path, count, settings, expected):
    settings = read_settings(env="qa", data=write_questions(tmp_path, count), **settings)
    assert (settings.explore, settings.episodes) == expected


def test_a_dry_run_counts_samples_replies_and_thinking(tmp_path):
    def estimate_cost(optimizer):
        settings = {"data": write_questions(tmp_path, 9), "methods": "always_trigger", "episodes": 1}
        return plan_study(env="qa", optimizer=optimizer, **settings).cells.iloc[0]

    vote, think, longer_think = map(estimate_cost, ["vote@8", "think@100", "think@1100"])
    assert (vote.calls, think.calls) == (9, 2) and 4 < estimate_cost("adaptive_vote@40").calls < 41
    assert 9 * 200 < vote.computed_tokens < vote.billed_tokens < 9 * 300
    assert longer_think.billed_tokens - think.billed_tokens == 1000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "vote@0"}, "vote takes an integer from 1 to 1000"),
        ({"optimizer": "think"}, "as in think@2000"),
        ({"optimizer": "effort"}, "as in effort@high"),
        ({"optimizer": "escalate@2"}, "Did you mean 'escalate'"),
        ({"optimizer": "vote@8,think"}, "as in think@2000"),
        ({"optimizer": "think@9", "scorer": "judge"}, "think@9 takes no scorer"),
        ({"optimizer": "collections:Counter"}, "must be a class with a method optimize"),
    ],
)
def test_an_invalid_optimizer_is_rejected(settings, message):
    with pytest.raises(DialError, match=message):
        read_settings(env="fever", **settings)


def test_the_default_context_fits_the_reply_and_its_thinking_budget():
    settings = [{}, {"optimizer": "think@8000", "max_reply_tokens": 3048}, {"optimizer": "think@8000", "context": 9000}]
    assert [read_settings(env="fever", **values).context for values in settings] == [4096, 13_096, 9000]


class LiveCorridor(Corridor):
    deterministic = False


@pytest.mark.parametrize(
    ("env", "optimizer", "message"),
    [
        (LiveCorridor(), None, "is not deterministic"),
        (LiveCorridor(), "racing", "is not deterministic"),
        (make("two_source"), "adaptive_vote@8", "has no model"),
        (Corridor(), "think@100", "think"),
        (Corridor(), "effort@high", "effort"),
    ],
)
def test_an_unmet_requirement_is_rejected(env, optimizer, message):
    backend = ScriptedBackend()
    backend.capabilities = frozenset()
    with pytest.raises(DialError, match=message):
        asyncio.run(check_optimizer(read_settings(env="fever", optimizer=optimizer), "corridor", env, backend))


def test_the_scorer_is_named_only_where_it_is_used():
    names = [get_scorer_name(read_settings(env="qa,fever"), name) for name in ("vote@8", "per_action@h5")]
    assert names == ["none", "oracle"]


class Constant:
    def __init__(self, text):
        self.text = text

    def optimize(self, trigger):
        if self.text == "score":
            return trigger.score(trigger.node)
        if self.text == "raise":
            raise ZeroDivisionError
        return None if self.text == "none" else self.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("up", "'up', which is not a valid action"),
        ("none", "returned None"),
        ("raise", "Constant.optimize raised ZeroDivisionError"),
        ("score", "must set needs_scorer"),
    ],
)
def test_the_result_of_a_custom_optimizer_is_checked(text, message):
    agent, optimizer = Agent(Corridor(), ScriptedBackend()), make_optimizer(f"test_optimizers:Constant@{text}")
    with pytest.raises(DialError, match=message):
        asyncio.run(optimizer(agent, agent.start("2"), "left", SearchConfig(), TokenUsage()))


USER_MODULE = """
class Resample:
    async def optimize(self, trigger):
        samples = await trigger.agent.sample(trigger.node, "resample", 0.7, range(2), trigger.bill)
        return samples[0]

def grade(reply, answer):
    return reply.endswith(" " + answer)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new", "role"), [("[0]", "[1]", "optimizer"), ('" "', '": "', "grader")])
def test_an_edited_optimizer_or_grader_does_not_resume(tmp_path, monkeypatch, old, new, role):
    def run_module(source, episodes):
        module = type(sys)("my_qa_code")
        module.__file__ = str(tmp_path / "my_qa_code.py")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(compile(source, module.__file__, "exec"), vars(module))
        settings = {"optimizer": module.Resample, "options": {"grader": module.grade}, "episodes": episodes}
        data = write_questions(tmp_path, 9)
        return run_study(tmp_path / "run", env="qa", data=data, methods="always_trigger", base_url=url, **settings)

    with FakeServer("llamacpp", write_reply=write_chat_reply) as server:
        url = server.url
        run_module(USER_MODULE, 2)
        assert run_module(USER_MODULE, 3).run.episodes.billed_samples.tolist() == [3, 3, 3]
        with pytest.raises(DialError, match=f"The {role} my_qa_code:.* has changed"):
            run_module(USER_MODULE.replace(old, new), 4)


class LongWalk(Environment):
    max_steps, optimizer = 14, "sequences"

    def tasks(self):
        return ["walk"]

    def start(self, task):
        return State("Walk.", ("left", "right"))

    def advance(self, state, action):
        is_last = len(state.history) == self.max_steps - 1
        return State("Walk.", state.actions, reward=float(is_last and "right" in state.history))


def test_the_paper_profile_simulates_whole_sequences_and_fixes_the_threshold():
    def find_plan_length(settings):
        runner = make_runner(Agent(LongWalk(), ScriptedBackend(lambda prompt: [0.1, 0])), settings, "sequences")
        optimize = runner.optimizers["sequences"]
        search = optimize(runner.agent, runner.agent.start("walk"), "left", runner.search, TokenUsage())
        return max(len(candidate.plan) for candidate in asyncio.run(search).candidates)

    profiles = list(map(read_settings, ["paper", "cpu", "demo"]))
    assert [(find_plan_length(settings), settings.threshold) for settings in profiles] == [(14, 0.5), *[(10, "cv")] * 2]
