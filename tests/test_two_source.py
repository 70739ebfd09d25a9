"""The synthetic Two-Source environment, against its stated distributions."""

import numpy as np
import pytest
from scipy import stats

from dial_nb import run_study
from dial_nb.core.errors import DialError
from dial_nb.envs import make


def sample_first_steps(count=4_000, start=0, **options):
    "Return the entropy, the hint and the true gain at the first step of `count` tasks from index `start`."
    env = make("two_source", **options)
    states = map(env.reset, env.tasks()[start : start + count])
    rows = [
        (*state.signals.values(), env.step(state, "deliberate").reward - env.step(state, "act").reward)
        for state in states
    ]
    return np.array(rows).T


@pytest.mark.slow
def test_noiseless_gain_matches_the_formula():
    entropy, is_type_i, gain = sample_first_steps(alpha=0.2, beta=0.7, p_i=0.3, noise=0, hint_noise=0)
    assert set(is_type_i) == {0, 1} and is_type_i.mean() == pytest.approx(0.3, abs=0.025)
    assert gain == pytest.approx(np.where(is_type_i, -0.2, 0.7) * entropy)


@pytest.mark.slow
def test_default_parameters_give_the_stated_distributions():
    entropy, hint, gain = sample_first_steps()
    _, is_type_i, _ = sample_first_steps(hint_noise=0)
    gain_noise, hint_noise = gain - np.where(is_type_i, -0.3, 0.3) * entropy, hint - is_type_i
    assert stats.binomtest(int(is_type_i.sum()), len(is_type_i), 0.5).pvalue > 0.01
    for values, distribution in (
        (entropy, stats.uniform()),
        (gain_noise, stats.norm(0, 0.3)),
        (hint_noise, stats.norm(0, 0.5)),
    ):
        assert stats.kstest(values, distribution.cdf).pvalue > 0.01
    assert np.corrcoef([entropy, is_type_i, gain_noise, hint_noise]) == pytest.approx(np.eye(4), abs=0.05)


def test_drift_affects_only_later_evaluation_tasks():
    options = {"p_i": 0.0, "drift_at": 10, "drift_to": 1.0, "hint_noise": 0}
    exploration_tasks, evaluation_tasks = make("two_source", **options).split()
    assert sample_first_steps(20, **options)[1].tolist() == [0] * 10 + [1] * 10
    assert not sample_first_steps(20, int(exploration_tasks[0]), **options)[1].any() and set(
        exploration_tasks
    ).isdisjoint(evaluation_tasks)


def test_maximizing_gain_succeeds_more_often_than_minimizing_it():
    env, success_counts = make("two_source"), {max: 0, min: 0}
    for task in env.tasks()[:100]:
        for select_state in success_counts:
            state = env.reset(task)
            while not state.done:
                state = select_state(
                    (env.step(state, action) for action in state.actions), key=lambda successor: successor.reward
                )
            assert len(state.history) == 8 and state.success == (state.reward > 0)
            success_counts[select_state] += state.success
    assert success_counts[max] > 75 and success_counts[min] < 25


def test_true_gains_do_not_change_agent_inputs():
    default_env, changed_env = make("two_source"), make("two_source", alpha=5, beta=-2, noise=1)
    first, second = default_env.reset("3"), changed_env.reset("3")
    while not first.done:
        assert (first.observation, first.actions, first.signals) == (second.observation, second.actions, second.signals)
        first, second = default_env.step(first, "deliberate"), changed_env.step(second, "deliberate")
    assert first.reward != second.reward


@pytest.mark.parametrize(("p_i", "sign"), [(0.1, 1), (0.9, -1)])
@pytest.mark.slow
def test_study_without_a_model_recovers_the_direction_and_is_marked_synthetic(tmp_path, p_i, sign):
    results = run_study(tmp_path, env="two_source", methods="dial", explore=200, episodes=5, options={"p_i": p_i})
    [gate] = results.gates.values()
    assert np.sign(gate.terms["token_entropy"].weight) == sign
    assert results.run.episodes.synthetic.all() and "two_source (synthetic)" in repr(results)


@pytest.mark.parametrize("option", [{"p_i": "1.5"}, {"alpha": "nan"}, {"noise": "-0.1"}, {"hint_noise": "-1"}])
def test_invalid_option_is_rejected_with_its_name_and_value(option):
    [(name, value)] = option.items()
    with pytest.raises(DialError, match=f"two_source's option {name} .* got {name}={value}"):
        make("two_source", **option)
