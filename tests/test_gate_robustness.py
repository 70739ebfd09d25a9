"""Gates on logs with outliers, harm, categories and missing signals, and unusual values given to `decide`."""

import json
import math
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score

from dial_nb import DialError, Gate, fit_gate, load_run, watch
from dial_nb.cli.main import main
from dial_nb.gate.checks import check_gate
from dial_nb.gate.encoding import fit_transform, transform_values
from dial_nb.gate.fit import fit_utility_gate
from dial_nb.gate.policies import compare_policies
from dial_nb.gate.predictions import compute_trigger_probabilities
from dial_nb.gate.value_fit import fit_value_gate
from dial_nb.runtime.gate import NetworkGate, Term, ValueGate
from dial_nb.runtime.metadata import format_policy_table
from dial_nb.stats.labels import read_labelled_log
from dial_nb.stats.simulate import simulate_trial

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::RuntimeWarning")]
GOALS = [{}, {"budget": 0.3}]  # DIAL's gate and the value gate


def make_log(seed=0, row_count=800):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    utility = 1.0 * (rng.logistic(size=row_count) < 2 * x)
    return pd.DataFrame({"episode": np.arange(row_count) // 4, "x": x, "utility": utility})


def replace_values(column, value, fraction):
    return column.mask(np.arange(len(column)) % round(1 / fraction) == 1, value)


DISTORTIONS = {
    "one sentinel": lambda x: x.mask(x.index == 1, -9999),
    "5% sentinels": lambda x: replace_values(x, -9999, 0.05),
    "largest floats": lambda x: x.mask(x.index == 1, 1.7e308).mask(x.index == 9, -1.7e308),
    "log-normal": lambda x: np.exp(3 * x),
    "Pareto": lambda x: 1 / (1 - x.rank() / (len(x) + 1)) ** 1.5,
    "1e200": lambda x: x * 1e200,
    "1e-200": lambda x: x * 1e-200,
}


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("distortion", DISTORTIONS)
def test_distorted_signal_gives_the_decisions_of_the_clean_one(distortion, goal):
    clean = make_log()
    log = clean.assign(x=DISTORTIONS[distortion](clean.x))
    gate = fit_gate(log, **goal)
    assert (
        compute_trigger_probabilities(gate, log) == compute_trigger_probabilities(fit_gate(clean, **goal), clean)
    ).mean() > 0.9
    assert not watch(gate, log).refit
    if not goal:
        assert gate.about["held_out_auc"] == pytest.approx(roc_auc_score(log.utility, log.x.rank()), abs=0.02)
        check = check_gate(gate, log, resamples=10)
        assert check.stability.positive[0] == 1 and check.area["ci_low"] > 0


@pytest.mark.parametrize("distortion", ["one sentinel", "5% sentinels", "log-normal", "1e200"])
def test_trial_with_distorted_signal_beats_random(distortion):
    trial = simulate_trial(3_000)
    gate = fit_gate(trial.assign(entropy=DISTORTIONS[distortion](4 * trial.entropy)), budget=0.5)
    assert "entropy" in gate.transforms and gate.about["policies"]["gate"]["lead"]["ci_low"] > 0


def test_well_behaved_signals_are_not_transformed(tmp_path):
    log, rng = make_log(), np.random.default_rng(1)
    log = log.assign(skewed=rng.exponential(size=800), flag=1.0 * (log.x > 2.3), calls=rng.poisson(0.3, 800) * 1.0)
    signals = log.drop(columns=["episode", "utility"])
    assert all(fit_transform(column.to_numpy()) is None for _, column in signals.items())
    groups = read_labelled_log(log).steps.group
    assert fit_gate(log).terms == fit_utility_gate(signals, log.utility, groups).terms
    assert fit_gate(log, budget=0.3).terms == fit_value_gate(signals, log.utility, 1, groups, budget=0.3).terms
    for goal in GOALS:
        fit_gate(log, **goal).save(tmp_path / "gate.json")
        content = json.loads((tmp_path / "gate.json").read_text())
        assert content["version"] == 1 and not {"transforms", "categories"} & content.keys()
        assert ("products" in content) == bool(goal)


def test_rank_transform_matches_scipy():
    values = np.exp(3 * make_log().x.to_numpy())
    assert transform_values(fit_transform(values), values) == pytest.approx(rankdata(values) / 800, abs=0.035)


@pytest.mark.parametrize(("column", "value"), [("gain", -9999), ("gain", 1e200), ("cost", 1e9)])
def test_sentinel_in_gain_or_cost_counts_as_missing(column, value):
    log = make_log().assign(gain=lambda log: log.utility - 0.4 + log.x / 10, cost=100.0).drop(columns="utility")
    gate, expected = (fit_gate(log.assign(**{column: log[column].mask(log.index == 1, v)})) for v in (value, np.nan))
    assert gate.terms and gate.terms == expected.terms and gate.price == expected.price
    assert f"{column} is {value:g} in 1 step" in repr(gate)


def test_sentinel_in_a_trials_outcome_counts_as_missing():
    trial = simulate_trial(2_000).astype({"outcome": float})
    gate, expected = (fit_gate(trial.assign(outcome=trial.outcome.mask(trial.index == 1, v))) for v in (-9999, np.nan))
    assert gate.terms and gate.terms == expected.terms


def test_rare_large_losses_count_and_overflowing_gains_are_rejected():
    log = make_log().drop(columns="utility")
    log["gain"] = replace_values(pd.Series(np.random.default_rng(1).normal(0.2, 0.1, 800)), -40, 0.02)
    assert compute_trigger_probabilities(fit_gate(log), log) @ log.gain >= 0
    with pytest.raises(DialError, match="gain must be at most"):
        fit_gate(log.assign(gain=log.gain * 1e200))


def make_harm_log(offset):
    log = make_log()
    gain = 0.2 * log.x.clip(-1.5, 1.5) - offset + np.random.default_rng(1).normal(0, 0.2, len(log))
    return log.assign(gain=gain)


@pytest.mark.parametrize("offset", [0.2, 0.25, 0.6])
def test_default_gate_does_not_lose(offset):
    log = make_harm_log(offset)
    gate = fit_gate(log)
    total_gain = compute_trigger_probabilities(gate, log) @ log.gain
    assert compute_trigger_probabilities(fit_gate(log, label="utility"), log) @ log.gain < 0 <= total_gain
    assert (total_gain > 0) == (offset < 0.3) and gate.about["held_out_auc"] > 0.8
    assert ("beats random" in repr(check_gate(gate, log, resamples=2))) == (offset < 0.3)


def test_default_gate_is_unchanged_where_it_gains():
    log = make_harm_log(-0.1)
    assert fit_gate(log) == fit_gate(log, label="utility")


def test_default_gate_follows_gain_where_utility_opposes_it():
    log = make_log().assign(gain=lambda log: np.random.default_rng(1).normal(-log.x - 0.1))
    gate = fit_gate(log)
    assert gate.decide({"x": -2}) and not gate.decide({"x": 2}) and gate.about["held_out_auc"] > 0.8


def test_default_constant_gate_does_not_lose():
    log = make_log().assign(utility=1.0, gain=np.random.default_rng(1).normal(-1, 0.3, 800))
    assert not fit_gate(log).decide({"x": 0})


@pytest.mark.parametrize("options", [["--label=utility"], ["--threshold=0.5"], ["--label=utility", "--budget=0.3"]])
def test_losing_gate_prints_its_loss_and_no_gain_over_random(options, tmp_path, capsys):
    make_harm_log(0.6).to_csv(tmp_path / "log.csv", index=False)
    assert main(["fit", str(tmp_path / "log.csv"), *options, f"--out={tmp_path / 'gate.json'}"]) == 0
    output = capsys.readouterr().out
    assert "worse than never triggering" in output and "random" not in output and "Qini" not in output


def test_losing_gate_on_a_trial_prints_no_gain_over_random():
    log = read_labelled_log(simulate_trial(3_000, slope=-0.4))
    text = "\n".join(format_policy_table(compare_policies(log, 1.0 * log.steps.entropy.between(0.3, 0.7))))
    assert "below that of never triggering" in text and "minus random" not in text


def make_category_log(seed=0, slopes=(("a", 2), ("b", -2))):
    log, rng = make_log(seed, 1_200), np.random.default_rng(seed + 100)
    log["model"] = rng.choice(list(dict(slopes)), len(log))
    return log.assign(utility=1.0 * (rng.logistic(size=len(log)) < log.model.map(dict(slopes)) * log.x))


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("slopes", [{"a": 2, "b": -2}, {"a": 2, "b": -2, "c": 2, "d": -2, "e": 2}])
def test_category_reverses_a_signal(slopes, goal, tmp_path):
    log = make_category_log(slopes=slopes)
    gate = fit_gate(log, signals=["x", "model"], **goal)
    for level, slope in slopes.items():
        assert gate.decide({"x": slope, "model": level}) and not gate.decide({"x": -slope, "model": level})
        assert f"x where model={level}" in repr(gate) and f"x where model={level}" in gate._repr_html_()
    compute_score = gate.predict if goal else gate.compute_score
    assert len({compute_score({"x": 1, "model": value}) for value in ("unknown", None, math.nan, pd.NA, 3, [])}) == 1
    with pytest.raises(DialError, match="needs a category for 'model'"):
        gate.decide({"x": 1})
    gate.save(tmp_path / "gate.json")
    assert Gate.load(tmp_path / "gate.json") == gate
    assert json.loads((tmp_path / "gate.json").read_text())["version"] == 2
    assert not fit_gate(log, **goal).categories


def test_gate_with_products_is_calibrated_and_checked():
    log = make_category_log(slopes={"a": 2, "b": -2, "c": 0}).assign(x=lambda log: replace_values(log.x, np.nan, 0.1))
    gate = fit_gate(log, signals=["x", "model"])
    probabilities = [gate.predict_utility(row) for row in log.to_dict("records")]
    assert np.mean(probabilities) == pytest.approx(log.utility.mean(), abs=1e-4)  # True of any free intercept
    assert "x × model=a keeps its sign in 100%" in repr(check_gate(gate, log, resamples=5))


@pytest.mark.parametrize("goal", GOALS)
def test_category_can_be_the_only_signal(goal):
    log = make_log().assign(tool=lambda log: np.where(log.x > 0.7, "search", "edit"))
    gate = fit_gate(log, signals=["tool"], **goal)
    assert gate.decide({"tool": "search"}) and gate.compute_trigger_probability({"tool": "edit"}) < 0.5
    assert not watch(gate, log, signals=["tool"]).refit


def test_version_2_gate_needs_only_the_standard_library(tmp_path, pytestconfig):
    log = make_category_log().assign(x=lambda log: np.exp(3 * log.x))
    fit_gate(log, signals=["x", "model"]).save(tmp_path / "gate.json")
    code = "from dial_nb import Gate; print([Gate.load('gate.json').decide(dict(x=1e6, model=m)) for m in 'ab'])"
    environment = {"PYTHONPATH": str(pytestconfig.rootpath)}
    assert (
        subprocess.check_output([sys.executable, "-S", "-c", code], cwd=tmp_path, env=environment) == b"[True, False]\n"
    )


@pytest.mark.parametrize("goal", GOALS)
def test_watch_detects_a_missing_signal(goal):
    gate, log = fit_gate(make_log(), **goal), make_log(1).assign(other=make_log(2).x)
    for signal in (
        replace_values(log.x, np.nan, 0.25),
        log.x.where(log.index < 80),
        log.x.where(log.index < 1),
        np.nan,
    ):
        finding = watch(gate, log.assign(x=signal)).findings["signals"]
        assert finding.changed and "missing" in finding.sentence
    assert watch(gate, log.drop(columns="x")).refit and not watch(gate, log).refit


@pytest.mark.parametrize("decimal", [".", ","])
@pytest.mark.parametrize("text", ["timeout", "error 504", "?"])
def test_watch_counts_text_in_a_numeric_signal_as_missing(text, decimal):
    gate, log = fit_gate(make_log()), make_log(1)
    report = watch(gate, log.assign(x=replace_values(log.x.astype(str).str.replace(".", decimal), text, 0.25)))
    expected = watch(gate, log.assign(x=replace_values(log.x, np.nan, 0.25)))
    assert report.refit and report.findings == expected.findings and "x is missing in 25%" in repr(report)


@pytest.mark.parametrize("goal", GOALS)
def test_watch_detects_a_loss_that_utility_does_not_show(goal):
    gate, log = fit_gate(make_log(), **goal), make_log(1)
    assert not watch(gate, log.assign(gain=np.where(log.utility, 0.5, -0.1))).refit
    log["gain"] = np.where(log.utility, 0.1, -2.0)
    expected_gain = np.mean([gate.decide({"x": x}) for x in log.x] * log.gain)
    finding = watch(gate, log).findings["benefit"]
    assert finding.changed and f"worse than never triggering: {expected_gain:.3g}" in finding.sentence


def test_watch_accepts_a_signal_that_was_as_often_missing():
    old, new = (make_log(seed).assign(x=lambda log: replace_values(log.x, np.nan, 0.5)) for seed in (0, 1))
    for gate in (fit_gate(old), fit_gate(old, budget=0.3), fit_utility_gate(old[["x"]], old.utility, old.episode)):
        assert not watch(gate, new).findings["signals"].changed
        assert "against 50%" in watch(gate, new.assign(x=new.x.where(new.index < 200))).findings["signals"].sentence


@pytest.mark.parametrize("goal", GOALS)
def test_watch_compares_the_levels_of_a_category(goal):
    gate, log = fit_gate(make_category_log(), signals=["x", "model"], **goal), make_category_log(1)
    assert not watch(gate, log).refit
    assert "unknown level" in watch(gate, log.replace({"model": {"b": "c"}})).findings["signals"].sentence
    assert "model=a was" in watch(gate, log.assign(model="a")).findings["signals"].sentence


def test_outlier_does_not_hide_a_shift_from_watch():
    gate, log = fit_gate(make_log()), make_log(1)
    for shift in (0, 1):
        assert watch(gate, log.assign(x=(log.x + shift).mask(log.index == 1, 1e200))).refit == bool(shift)


@pytest.mark.parametrize("steps", [1, 3])
def test_random_policy_costs_what_the_gate_costs(steps):
    log = read_labelled_log(simulate_trial(3_000, steps=steps))
    for probabilities in (0.0, 1.0, 1.0 * (log.steps.entropy > 0.5)):
        policies = compare_policies(log, pd.Series(probabilities, log.steps.index))
        assert policies["random"]["cost"]["mean"] == pytest.approx(policies["gate"]["cost"]["mean"], rel=2e-3)


TERMS = {"a": Term(4.0), "b": Term(-2.0)}
GATES = [
    Gate(TERMS, 0.1),
    NetworkGate(TERMS, 0.1, units=((0.0, 4.0, -2.0), (0.0, -4.0, 2.0)), outputs=(0.0, 1.0, -1.0)),
    ValueGate(TERMS, 0.1),
]


@pytest.mark.parametrize("gate", GATES, ids=lambda gate: gate.kind)
def test_decide_accepts_missing_infinite_and_huge_values(gate):
    for missing in (None, math.nan, pd.NA, np.float32("nan"), Decimal("nan")):
        assert gate.decide({"a": missing, "b": 0}) is True and gate.decide({"a": missing, "b": 1}) is False
    for huge in (math.inf, 1.7e308, 10**400, np.float64(1.7e308), np.float32(3e38), Decimal("1e500")):
        assert gate.decide({"a": huge, "b": 1}) is True and gate.decide({"a": 1, "b": huge}) is False
        assert gate.decide({"a": huge, "b": -huge}) is True and gate.decide({"a": huge, "b": huge}) is True
    assert gate.decide({"a": 1e200, "b": 1e300}) is False
    for invalid in ("1.5", [1.0], np.ones(2), 1j):
        with pytest.raises(DialError, match="needs a number for 'a'"):
            gate.decide({"a": invalid, "b": 0})


def test_watch_advises_no_refit_of_a_value_gate_on_its_own_run(pytestconfig, capsys):
    run_directory = pytestconfig.rootpath / "data" / "study" / "twexpress-135m"
    (gate_path,) = run_directory.glob("cells/*/seed-0/gates/value_gate.json")
    assert not watch(gate_path, run_directory).refit
    assert main(["watch", str(gate_path), str(run_directory)]) == 0
    assert capsys.readouterr().out.startswith("Keep the gate")


def test_watch_command_reads_a_category_and_a_signal_that_is_not_a_default(tmp_path, capsys):
    log = make_category_log().rename(columns={"x": "prev_reward"}).assign(other=make_log(2, 1_200).x)
    log.to_csv(tmp_path / "log.csv", index=False)
    fit_gate(log, signals=["prev_reward", "model"]).save(tmp_path / "gate.json")
    assert main(["watch", str(tmp_path / "gate.json"), str(tmp_path / "log.csv")]) == 0
    assert capsys.readouterr().out.startswith("Keep the gate")


@pytest.mark.parametrize(
    ("directory", "methods"),
    [
        ("data/study/twexpress-135m", ["cats", "catts", "dial@pool", "dial@probe"]),  # Stored at triggered steps
        ("tests/stored/format-1/twexpress_run", ["cats", "catts"]),  # Stored at no explored step
    ],
)
def test_watch_does_not_report_signals_that_only_the_gate_of_a_run_computes(directory, methods):
    run = load_run(Path(__file__).parents[1] / directory)
    for path in run.preparations.set_index("method").gate[methods]:
        assert not watch(path, run).refit


@pytest.mark.parametrize("is_trial", [False, True])
def test_watch_says_refit_when_the_only_signal_is_empty(is_trial):
    rng, row_count = np.random.default_rng(0), 200
    triggered, outcome = rng.integers(2, size=(2, row_count))
    labels = {"triggered": triggered, "probability": 0.5, "outcome": outcome, "cost": 3 * triggered}
    steps = pd.DataFrame(
        {"episode": range(row_count), "entropy": np.nan} | (labels if is_trial else {"utility": outcome})
    )
    report = watch(Gate({"entropy": Term(1.0)}, 0.0), steps)
    assert report.refit and "entropy is no longer recorded" in repr(report)
