"""Optimizers and scorers that need no oracle."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest
from test_engine import RandomRewardEnvironment, compute_logits

from dial_nb import DialError, plan_study, run_study
from dial_nb.envs.corridor import Corridor
from dial_nb.llm.scripted import ScriptedBackend
from dial_nb.rollout import OPTIMIZERS
from dial_nb.rollout.agent import Agent, TokenUsage
from dial_nb.rollout.optimizers import SearchConfig
from dial_nb.rollout.scorers import SCORERS


class InvertedRewardEnvironment(RandomRewardEnvironment):
    "The same environment, with the reward and success inverted."

    def advance(self, state, action):
        next_state = super().advance(state, action)
        return replace(next_state, reward=-next_state.reward, success=not next_state.success)


def run_optimizer(agent, task, optimizer, scorer="oracle", **search):
    node, usage = agent.start(task), TokenUsage()
    search = SearchConfig(scorer=SCORERS[scorer], **search)
    return asyncio.run(OPTIMIZERS[optimizer](agent, node, node.state.actions[0], search, usage)), usage


@pytest.mark.parametrize(
    "optimizer_and_scorer",
    [("vote",), ("escalate",), ("per_action", "judge"), ("racing", "judge"), ("variants", "public_tests")],
)
def test_the_result_is_independent_of_the_reward(optimizer_and_scorer):
    for task in RandomRewardEnvironment().tasks()[:10]:
        original, inverted = (
            Agent(environment_class(), ScriptedBackend(compute_logits), larger_backend=ScriptedBackend())
            for environment_class in (RandomRewardEnvironment, InvertedRewardEnvironment)
        )
        assert run_optimizer(original, task, *optimizer_and_scorer) == run_optimizer(
            inverted, task, *optimizer_and_scorer
        )


def test_a_vote_goes_to_the_most_common_action_and_ties_to_the_base():
    agent = Agent(RandomRewardEnvironment(), ScriptedBackend(compute_logits))
    for task in agent.env.tasks()[:30]:
        node, expected_usage = agent.start(task), TokenUsage()
        samples = asyncio.run(agent.sample(node, "ballots", 0.7, range(5), expected_usage))
        votes = Counter([node.state.actions[0], *(sample.action for sample in samples)])
        result, usage = run_optimizer(agent, task, "vote")
        assert (result.chosen.plan, usage) == ((max(votes, key=votes.get),), expected_usage)


def test_a_judge_is_followed_and_billed_at_the_larger_models_price():
    def compute_judge_logits(prompt):
        return [3, 0] if prompt.messages[-2].content == "right" else [0, 3]

    agent = Agent(Corridor(), ScriptedBackend(), larger_backend=ScriptedBackend(compute_judge_logits))
    results = [
        run_optimizer(replace(agent, larger_price=price), "3", "per_action", "judge", horizon=1) for price in (1, 2, 3)
    ]
    assert results[0][0].chosen == (("right",), pytest.approx(0.9526, abs=1e-4))
    tokens = [usage.tokens for _, usage in results]
    assert tokens[2] - tokens[1] == tokens[1] - tokens[0] > 0


@pytest.mark.slow
def test_a_study_weights_the_larger_models_tokens(tmp_path):
    settings = {"env": Corridor, "model": "uniform", "optimizer": "escalate", "larger_model": "uniform", "episodes": 4}
    settings |= {"token_price": 0.1, "larger_token_price": 0.7, "methods": "base_only,always_trigger"}
    results = run_study(tmp_path, quiet=True, **settings)
    billed = results.run.episodes.groupby("method").billed_tokens.sum()
    assert billed.always_trigger == 8 * billed.base_only and set(results.run.episodes.scorer) == {"none"}
    assert "(measured, escalate)" in repr(results) and plan_study(**settings).cells.billed_tokens.sum() > 0
    with pytest.raises(DialError, match="larger_token_price was"):
        run_study(tmp_path, quiet=True, **settings | {"larger_token_price": 1})


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "escalate"},
        {"optimizer": "escalate", "larger_model": "uniform"},
        {"larger_model": "uniform", "larger_token_price": 2},
        {"optimizer": "vote", "scorer": "judge"},
        {"scorer": "none"},
        {"scorer": "public_tests"},
        {"env": "two_source", "optimizer": "vote"},
    ],
)
def test_incompatible_settings_are_rejected_before_the_run(settings, tmp_path):
    with pytest.raises(
        DialError,
        match=r"(--|`)(optimizer|scorer|larger.model|token.price)|(optimizer|scorer|larger_model|token_price)=",
    ):
        run_study(tmp_path / "run", **{"env": Corridor, "model": "uniform"} | settings)
    assert not (tmp_path / "run").exists()
