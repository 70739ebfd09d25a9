"""`racing` against the optimizers that it stops early, on scripted policies."""

import asyncio
from dataclasses import replace
from statistics import fmean

import pytest
from fake_server import draw_keyed_normal
from test_engine import OutOfOrderBackend, RandomRewardEnvironment, compute_logits

from dial_nb.core.concurrency import gather_results
from dial_nb.envs.core import State
from dial_nb.envs.corridor import Corridor
from dial_nb.llm.scripted import ScriptedBackend
from dial_nb.methods.core import RandomTrigger
from dial_nb.rollout import OPTIMIZERS
from dial_nb.rollout.agent import Agent, TokenUsage
from dial_nb.rollout.episode import EpisodeRunner
from dial_nb.rollout.optimizers import SearchConfig, optimize_per_action
from dial_nb.rollout.race import optimize_racing
from dial_nb.workbench import run_study

OPTIMIZER_NAMES = ["per_action", "variants", "sequences"]


class NoSuccessEnvironment(RandomRewardEnvironment):
    "An environment with noisy rewards and no success."

    def advance(self, state, action):
        return replace(super().advance(state, action), done=False, success=False)


class SparseRewardEnvironment(RandomRewardEnvironment):
    "An environment that rewards only success, which few histories reach."

    def advance(self, state, action):
        success = draw_keyed_normal(state.task, state.history, action, "won") > 1.5
        return State("Next.", state.actions, reward=float(success), done=success, success=success)


class RecordingBackend(ScriptedBackend):
    "A backend that records every requested draw and the token usage of its replies."

    def __init__(self, logit_function):
        super().__init__(logit_function)
        self.draws, self.usage = [], TokenUsage()

    async def sample(self, prompt, temperature, seeds):
        self.draws += [(prompt.messages, seed) for seed in seeds if temperature]
        self.usage.charge(replies := await super().sample(prompt, temperature, seeds))
        return replies

    async def rank_choices(self, prompt, count):
        return None


def make_agent(environment_class, optimizer="per_action", backend=ScriptedBackend):
    env = environment_class()
    env.optimizer = optimizer
    return Agent(env, backend(compute_logits))


def run_optimizer(optimizer, agent, task, search=SearchConfig()):  # noqa: B008
    async def optimize_first_step():
        node, usage = agent.start(task), TokenUsage()
        return await optimizer(agent, node, (await agent.propose_action(node, usage)).action, search, usage), usage

    return asyncio.run(optimize_first_step())


def run_episodes(agent, optimizer, trigger_probability=1, tasks=None):
    runner = EpisodeRunner(agent, OPTIMIZERS[optimizer])
    episodes = gather_results(
        runner.run_episode(task, RandomTrigger(trigger_probability).compute_trigger_probability)
        for task in tasks or agent.env.tasks()
    )
    return [episode.record for episode in asyncio.run(episodes)]


def compute_mean(records, key):
    return fmean(record[key] for record in records)


@pytest.mark.parametrize("optimizer_name", ["per_action", "sequences"])
@pytest.mark.slow
def test_sparse_rewards_keep_their_success_for_far_fewer_extra_tokens(optimizer_name):
    agent = make_agent(SparseRewardEnvironment, optimizer_name)
    base, paper, racing = (
        run_episodes(agent, optimizer_name, 0),
        run_episodes(agent, optimizer_name),
        run_episodes(agent, "racing"),
    )
    assert (
        compute_mean(racing, "success") >= compute_mean(paper, "success") - 0.02 > compute_mean(base, "success") + 0.1
    )
    extra_tokens = [
        compute_mean(records, "billed_tokens") - compute_mean(base, "billed_tokens") for records in (racing, paper)
    ]
    assert extra_tokens[0] < 0.6 * extra_tokens[1]


@pytest.mark.slow
def test_noisy_rewards_keep_most_of_their_gain_for_fewer_tokens():
    agent = make_agent(NoSuccessEnvironment)
    base, paper, racing = (
        run_episodes(agent, "per_action", 0),
        run_episodes(agent, "per_action"),
        run_episodes(agent, "racing"),
    )
    assert (
        compute_mean(racing, "reward") - compute_mean(base, "reward")
        > 0.9 * (compute_mean(paper, "reward") - compute_mean(base, "reward"))
        > 0
    )
    assert compute_mean(racing, "billed_tokens") < 0.8 * compute_mean(paper, "billed_tokens")


@pytest.mark.parametrize("optimizer_name", OPTIMIZER_NAMES)
@pytest.mark.parametrize("environment_class", [RandomRewardEnvironment, NoSuccessEnvironment, SparseRewardEnvironment])
def test_a_race_counts_every_call_and_uses_no_draw_twice(environment_class, optimizer_name):
    for task in environment_class().tasks()[:20]:
        agent = make_agent(environment_class, optimizer_name, RecordingBackend)
        _, usage = run_optimizer(optimize_racing, agent, task)
        assert usage == agent.backend.usage
        assert len(set(agent.backend.draws)) == len(agent.backend.draws)


@pytest.mark.parametrize("optimizer_name", OPTIMIZER_NAMES)
def test_the_base_action_wins_ties(optimizer_name):
    async def score_constant(agent, node, usage):
        return 0.5

    agent = make_agent(RandomRewardEnvironment, optimizer_name)
    for task in agent.env.tasks()[:20]:
        result, _ = run_optimizer(optimize_racing, agent, task, SearchConfig(scorer=score_constant))
        assert result.chosen.plan == (asyncio.run(agent.propose_action(agent.start(task), TokenUsage())).action,)
        assert not result.utility


@pytest.mark.parametrize("optimizer_name", ["per_action", "variants"])
def test_a_low_entropy_policy_samples_every_action(optimizer_name):
    agent = replace(
        make_agent(NoSuccessEnvironment, optimizer_name),
        backend=RecordingBackend(lambda prompt: [-50 * ord(choice[0]) for choice in prompt.choices]),
    )
    for task in agent.env.tasks()[:10]:
        result, _ = run_optimizer(optimize_racing, agent, task, SearchConfig(horizon=1))
        assert {candidate.plan[0] for candidate in result.candidates} == set(agent.start(task).state.actions)


def test_a_horizon_of_one_matches_the_papers_optimizer():
    agent, search = make_agent(NoSuccessEnvironment), SearchConfig(horizon=1)
    for task in agent.env.tasks()[:30]:
        (racing, racing_usage), (paper, paper_usage) = (
            run_optimizer(optimizer, agent, task, search) for optimizer in (optimize_racing, optimize_per_action)
        )
        assert (racing.chosen.plan, racing.margin, racing_usage) == (
            paper.chosen.plan,
            pytest.approx(paper.margin),
            paper_usage,
        )


def test_a_base_policy_that_is_about_to_succeed_uses_no_extra_tokens():
    agent = Agent(Corridor(), ScriptedBackend(lambda prompt: [0, 1]))
    base, racing = (
        run_episodes(agent, "racing", trigger_probability, ["1", "2", "3"]) for trigger_probability in (0, 1)
    )
    assert [record["billed_tokens"] for record in racing] == [record["billed_tokens"] for record in base]
    assert [(step["utility"], step["gain"]) for record in racing for step in record["decisions"]] == [(0, 0)] * 3


def test_a_non_oracle_scorer_does_not_stop_at_success():
    async def score_negated_reward(agent, node, usage):
        return -node.state.reward

    agent = Agent(Corridor(), ScriptedBackend(lambda prompt: [float(choice == "right") for choice in prompt.choices]))
    assert run_optimizer(optimize_racing, agent, "1", SearchConfig(horizon=2, scorer=score_negated_reward))[
        0
    ].chosen.plan == ("left",)


@pytest.mark.parametrize("optimizer_name", OPTIMIZER_NAMES)
def test_gains_add_up_to_the_improvement_over_the_base_policy(optimizer_name):
    agent = make_agent(RandomRewardEnvironment, optimizer_name)
    for base, racing in zip(run_episodes(agent, "racing", 0), run_episodes(agent, "racing", 0.5), strict=True):
        gains = sum(step.get("gain", 0) for step in racing["decisions"])
        assert gains == pytest.approx(racing["reward"] - base["reward"])


@pytest.mark.parametrize("optimizer_name", OPTIMIZER_NAMES)
def test_order_and_concurrency_do_not_matter(optimizer_name):
    tasks = RandomRewardEnvironment().tasks()[:20]
    expected = [
        run_episodes(make_agent(RandomRewardEnvironment, optimizer_name), "racing", tasks=[task])[0] for task in tasks
    ]
    assert (
        run_episodes(
            make_agent(RandomRewardEnvironment, optimizer_name, OutOfOrderBackend), "racing", tasks=tasks[::-1]
        )
        == expected[::-1]
    )


@pytest.mark.slow
def test_a_study_races_every_method_and_keeps_a_method_specific_horizon(tmp_path):
    envs, methods = ["dial_nb.envs.corridor:Corridor", "two_source"], ["always_trigger", "dial", "dial@h1"]
    settings = {"model": "uniform", "optimizer": "racing", "explore": 6, "episodes": 3}
    episodes = run_study(tmp_path, env=envs, methods=methods, quiet=True, **settings).run.episodes
    optimizers = episodes[episodes.phase == "evaluate"].groupby(["synthetic", "method"]).optimizer.first()
    assert optimizers.tolist() == ["racing", "racing", "racing@h1", "racing", "racing", "racing"]
