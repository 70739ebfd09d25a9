"""Estimates from simulated randomised trials, compared with their true values."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest

from dial_nb import DialError, Gate, diagnose, fit_gate, watch
from dial_nb.cli.main import main
from dial_nb.gate.policies import compare_policies
from dial_nb.stats.labels import read_labelled_log
from dial_nb.stats.mixture import fit_mixture
from dial_nb.stats.simulate import simulate_log, simulate_trial

pytestmark = pytest.mark.slow

TRIAL = simulate_trial(600, steps=2)


def get_nonuniform_probability(entropy):
    return np.where(entropy > 0.5, 0.8, 0.25)


def is_close_to(estimate, true_value):
    "Return whether `estimate` is within about 3.5 standard errors of `true_value`."
    return abs(estimate["mean"] - true_value) <= 1.8 * (estimate["ci_high"] - estimate["mean"])


def test_estimates_are_accurate_with_nonuniform_probabilities_and_several_decisions():
    log = read_labelled_log(simulate_trial(20_000, steps=3, trigger_probability=get_nonuniform_probability))
    final_gains = log.steps.gain[log.steps.step == 2]
    assert abs(final_gains.mean() - 0.15) < 3.5 * final_gains.sem()
    estimates = compare_policies(log, 1.0 * (log.steps.entropy > 0.5))
    for name, survival_rate, step_cost in (("never", 0.7, 0), ("always", 0.85, 200), ("gate", 0.85, 125)):
        assert is_close_to(estimates[name]["outcome"], survival_rate**3)
        assert is_close_to(estimates[name]["cost"], step_cost * (1 + survival_rate + survival_rate**2))


def test_a_signal_of_difficulty_is_not_reported_as_predicting_gain():
    trial = simulate_trial(20_000, trigger_probability=lambda entropy: 0.15, slope=0)
    steps = read_labelled_log(trial).steps
    assert (
        abs(steps.entropy.corr(steps.gain, method="spearman")) > 0.04
    )  # Ranking the gains gives a spurious correlation
    assert set(diagnose(trial).table.direction) == {"unclear"}
    assert diagnose(simulate_trial(3_000)).table.direction.tolist() == ["positive", "unclear"]


def test_a_policy_that_few_episodes_followed_is_extrapolated_and_an_impossible_one_is_unknown():
    long_log = read_labelled_log(simulate_trial(300, steps=12, trigger_probability=lambda entropy: 0.1))
    estimates = compare_policies(long_log, pd.Series(0.1, long_log.steps.index))
    assert [name for name in estimates if "extrapolated" in estimates[name]["outcome"]] == ["always"]
    partial_log = read_labelled_log(
        simulate_trial(2_000, trigger_probability=lambda entropy: np.where(entropy < 0.1, 0, 0.5))
    )
    estimates = compare_policies(partial_log, 1.0 * (partial_log.steps.entropy > 0.5))
    assert not estimates["always"] and estimates["gate"] and "probability is 0 or 1" in repr(partial_log)


@pytest.mark.parametrize(
    ("modify_log", "cause"),
    [
        (lambda log: log.drop(columns="probability"), "no probability column"),
        (lambda log: log.assign(probability=np.nan), "needs a probability"),
        (lambda log: log.assign(probability=50), "needs a probability"),
        (lambda log: log.assign(probability=1.0 * log.triggered), "Every probability is 0 or 1"),
        (lambda log: log.assign(probability=log.probability.where(log.episode > 9, 0)), "contradicts `triggered`"),
        (lambda log: log.assign(probability=0.3), "the expected rate is"),
        (
            lambda log: log.assign(probability=np.where(log.noise > 0.5, 0.8, 0.2)),
            "the probabilities are miscalibrated",
        ),
        (lambda log: log.assign(triggered=log.entropy > log.entropy.median()), "triggers depend on entropy"),
        (lambda log: log.assign(triggered=log.noise.between(0.25, 0.75)), "triggers depend on noise"),
        (
            lambda log: log.assign(triggered=log.triggered.where(log.episode < 30, log.episode % 2 == 1)),
            "previous decision",
        ),
    ],
)
def test_a_non_randomized_log_is_rejected_with_advice(modify_log, cause):
    with pytest.raises(DialError, match=rf"{cause}.*Recorder"):
        fit_gate(modify_log(TRIAL))


def test_randomized_logs_are_accepted_at_any_size_and_rate(recwarn):
    for seed, (episodes, rate) in enumerate(itertools.product((1, 2, 6, 40, 300), (0.02, 0.5, 0.97))):
        trial = simulate_trial(episodes, steps=2, trigger_probability=lambda _, rate=rate: rate, seed=seed)
        assert "nan" not in f"{fit_gate(trial, budget=0.5)!r}{diagnose(trial)!r}"
    assert not recwarn


def test_an_outcome_may_be_on_any_line_and_pending_episodes_are_counted():
    final_outcomes = TRIAL.outcome.where(TRIAL.episode != TRIAL.episode.shift(-1))
    assert read_labelled_log(TRIAL.assign(outcome=final_outcomes)).steps.equals(read_labelled_log(TRIAL).steps)
    log = read_labelled_log(TRIAL.assign(outcome=final_outcomes.where(TRIAL.episode < 593)))
    assert log.steps.episode.nunique() == 593 and "Left out 7 episodes without an outcome." in log.notes
    is_timed_out = TRIAL.groupby("episode").triggered.transform("all")
    assert "biases" in repr(read_labelled_log(TRIAL.assign(outcome=TRIAL.outcome.mask(is_timed_out))))
    with pytest.raises(DialError, match="several outcomes"):
        read_labelled_log(TRIAL.assign(outcome=TRIAL.step))


def test_analyses_that_need_measured_labels_reject_a_trial():
    for analysis in (lambda log: fit_mixture(log, "entropy"), lambda log: fit_gate(log, threshold=0.5)):
        with pytest.raises(DialError, match="trial"):
            analysis(TRIAL)


@pytest.fixture(scope="module")
def gate():
    return fit_gate(simulate_trial(4_000), budget=0.5)


def find_changes(gate, log):
    return {name for name, finding in watch(gate, log).findings.items() if finding.changed}


def test_watch_reports_no_drift_on_traffic_that_follows_the_gate(gate):
    def get_deployed_probability(entropy):
        return 0.05 + 0.9 * np.vectorize(
            lambda value: gate.compute_trigger_probability({"entropy": value, "noise": None})
        )(entropy)

    assert not any(
        find_changes(gate, simulate_trial(2_000, trigger_probability=get_deployed_probability, seed=seed))
        for seed in range(1, 4)
    )


def test_watch_reports_each_kind_of_drift(gate):
    new_trial = simulate_trial(4_000, seed=1)
    assert "signals" in find_changes(gate, new_trial.assign(entropy=new_trial.entropy + 0.2))
    assert find_changes(gate, simulate_trial(4_000, slope=-0.3, seed=1)) == {"direction", "benefit", "challenger"}
    assert "benefit" in find_changes(gate, simulate_trial(4_000, slope=0.1, seed=1))
    assert find_changes(fit_gate(simulate_trial(1_000, slope=-0.1), price=0.001), new_trial) <= {"challenger"}
    assert find_changes(fit_gate(simulate_trial(1_000, slope=-0.1)), new_trial) >= {"challenger"}


def test_watch_accepts_dials_gate_and_a_log_of_utilities():
    gate = fit_gate(simulate_log(150, 0.5))
    assert find_changes(gate, simulate_log(150, 0.5, seed=1)) == set()
    assert find_changes(gate, simulate_log(150, -0.5, seed=1)) == {"direction"}
    assert find_changes(gate, simulate_log(150, 0.5, rate=0.05, seed=1)) == {"benefit"}


def test_the_fit_and_watch_commands_accept_a_trial(tmp_path, capsys):
    log, path = str(tmp_path / "log.csv"), str(tmp_path / "gate.json")
    simulate_trial(2_000).rename(columns={"outcome": "solved"}).to_csv(log, sep=";", decimal=",")
    assert main(["fit", log, "--out", path]) == 2 and "--column outcome=NAME" in capsys.readouterr().err
    assert main(["fit", log, "--column=outcome=solved", "--budget=0.5", "--out", path]) == 0
    assert repr(Gate.load(path)) in capsys.readouterr().out
    assert list(Gate.load(path).about["policies"]) == ["never", "always", "random", "gate"]
    assert main(["watch", path, log, "--column=outcome=solved", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["refit"] is False


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize("scale", [1e200, 1e308])
def test_a_signals_scale_does_not_change_the_gains(scale):
    gains = read_labelled_log(TRIAL.assign(entropy=TRIAL.entropy * scale)).steps.gain
    assert gains.to_numpy() == pytest.approx(read_labelled_log(TRIAL).steps.gain.to_numpy())


@pytest.mark.parametrize("name", ["outcome", "cost"])
def test_a_huge_measure_is_scaled_or_rejected(name):
    result = "gain" if name == "outcome" else "cost"
    scaled = read_labelled_log(TRIAL.assign(**{name: TRIAL[name] * 2.0**664})).steps[result]
    assert (scaled / 2.0**664).equals(read_labelled_log(TRIAL).steps[result])
    with pytest.raises(DialError, match=f"Rescale {name}"):
        read_labelled_log(TRIAL.assign(**{name: TRIAL[name] * 1e303}))
