"""The TWExpress environment, on the Java simulator."""

import random

import pytest

from dial_nb.core.errors import DialError
from dial_nb.envs import make
from dial_nb.envs.twexpress import _parse_state

pytest.importorskip("textworld_express")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["coin", "twc", "cookingworld"])
def env(request):
    with make("twexpress", game=request.param, max_steps=100) as env:
        yield env


def get_gold_actions(env, task):
    "Request the simulator's solution to `task`. The environment never requests it."
    env._simulator.server.generateNewGameJSON(int(task), env.fold, True)
    return list(env._simulator.server.getGoldActionSequence())


def get_public_fields(state):
    return state.observation, state.actions, state.reward, state.done, state.success


def test_gold_actions_succeed(env):
    for task in env.tasks()[:5]:
        actions, state = get_gold_actions(env, task), env.reset(task)
        for action in actions:
            assert action in state.actions
            state = env.step(state, action)
        assert state.done and state.success and state.reward == pytest.approx(1)


def test_episode_without_progress_fails_at_the_step_limit(env):
    state = env.reset(env.tasks()[0])
    while not state.done:
        state = env.step(state, "look around" if len(state.history) % 2 else "sing")
    assert len(state.history) == env.max_steps and not state.success and state.reward == 0


def test_gold_path_does_not_change_agent_inputs(env):
    for task in env.tasks()[:5]:
        state_with_gold_path = _parse_state(env._simulator.server.generateNewGameJSON(int(task), env.fold, True))
        initial_state = env.reset(task)
        assert get_public_fields(initial_state) == get_public_fields(state_with_gold_path) and list(
            initial_state.actions
        ) == sorted(initial_state.actions)


def test_forked_states_match_sequential_execution(env):
    rng = random.Random(0)
    states = [env.reset(task) for task in env.tasks()[5:8]]
    for _ in range(60):
        parent = rng.choice([state for state in states if not state.done][-8:])
        states.append(env.step(parent, rng.choice(parent.actions)))
    assert max(len(state.history) for state in states) > 5
    for state in states:
        expected = env.restart(state.task)
        for action in state.history:
            expected = env.apply_action(action)
        assert get_public_fields(expected) == get_public_fields(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"game": "coins"}, "Did you mean 'coin'"),
        ({"fold": "val"}, "fold"),
        ({"params": "numLocations=99"}, "rejected"),
    ],
)
def test_invalid_option_is_named_in_the_error(options, message):
    with pytest.raises(DialError, match=message):
        make("twexpress", **options)
