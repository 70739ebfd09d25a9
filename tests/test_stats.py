"""The statistics, against SciPy, statsmodels and simulations with known effects."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

from dial_nb import DialError, fit_gate, read_log
from dial_nb.cli.main import main
from dial_nb.gate.checks import check_gate
from dial_nb.inference import correlation
from dial_nb.inference.bootstrap import bootstrap_correlation, draw_task_weights
from dial_nb.inference.correlation import estimate_correlation
from dial_nb.inference.folds import assign_group_folds
from dial_nb.inference.intervals import compute_ratio_interval
from dial_nb.inference.multiple_testing import adjust_p_values
from dial_nb.stats.adjusted import estimate_partial_correlation, step_adjusted
from dial_nb.stats.correlations import correlations
from dial_nb.stats.labels import read_labelled_log
from dial_nb.stats.mixture import fit_mixture
from dial_nb.stats.predictions import consistency, information_shift, reversal_damage, signal_alignment, temporal_shift
from dial_nb.stats.qini import qini_area, qini_curve
from dial_nb.stats.reversal import reversals
from dial_nb.stats.robustness import quantile_normalised, stratified, transformed
from dial_nb.stats.simulate import simulate_cells, simulate_log, simulate_trial
from dial_nb.stats.two_source import crossing_point, marginal_slope, simpson

SCIPY_CORRELATIONS = {"spearman": stats.spearmanr, "pearson": stats.pearsonr}
SIGNALS = ["entropy", "evidence", "is_finish"]


def test_every_estimate_of_the_table_equals_scipys():
    log = simulate_log(40, 0.5, rate=None).rename(columns={"utility": "gain"})
    log = log.assign(utility=1.0 * (log.gain > 0), entropy=log.entropy.mask(log.index % 7 == 0))
    table = correlations(log, labels=["utility", "gain"], methods=list(SCIPY_CORRELATIONS))
    assert len(table) == 12
    for row in table.itertuples():
        complete = log.dropna(subset=row.signal)
        assert row.rho == pytest.approx(
            SCIPY_CORRELATIONS[row.method](complete[row.signal], complete[row.label]).statistic, abs=1e-12
        )
        assert row.rows == len(complete) and row.ci_low < row.rho < row.ci_high


@pytest.mark.parametrize("method", SCIPY_CORRELATIONS)
@pytest.mark.parametrize("signal", SIGNALS)
def test_a_weighted_resample_equals_one_built_from_rows(method, signal):
    log = simulate_log(25, 0.5, rate=None, seed=1)
    first, second, tasks = (log[name].to_numpy() for name in (signal, "utility", "episode"))
    repeats = draw_task_weights(25, 20, np.random.default_rng(0))[tasks].astype(int).T
    expected = [SCIPY_CORRELATIONS[method](first.repeat(counts), second.repeat(counts)).statistic for counts in repeats]
    assert bootstrap_correlation(first, second, tasks, method, resamples=20) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("method", SCIPY_CORRELATIONS)
def test_the_step_unit_is_the_textbook_test(method):
    log = simulate_log(40, 0.3)
    estimate = estimate_correlation(log.entropy, log.utility, log.episode, method, unit="step")
    assert estimate.p_value == pytest.approx(SCIPY_CORRELATIONS[method](log.entropy, log.utility).pvalue)


@pytest.mark.parametrize("signal", SIGNALS)
def test_the_large_sample_limit_agrees_with_the_bootstrap(signal, monkeypatch):
    log = simulate_log(250, 0.6)
    resampled = estimate_correlation(log[signal], log.utility, log.episode)
    monkeypatch.setattr(correlation, "MAX_BOOTSTRAP_ROWS", 0)
    assert estimate_correlation(log[signal], log.utility, log.episode).standard_error == pytest.approx(
        resampled.standard_error, rel=0.07
    )


def test_the_adjusted_effect_equals_a_regression_with_dummies():
    log = simulate_log(300, 0.5).query("step < 6")
    ranks, dummies = log[["entropy", "utility"]].rank(), pd.get_dummies(log.step, dtype=float)
    x, y = (sm.OLS(ranks[name], dummies).fit().resid for name in ranks)
    full = sm.OLS(ranks.utility, dummies.assign(entropy=ranks.entropy))
    fit, scale = full.fit(cov_type="cluster", cov_kwds={"groups": log.episode}), x.std() / y.std()
    estimate = estimate_partial_correlation(log.entropy, log.utility, log.episode, log.step)
    assert estimate.rho == pytest.approx(fit.params["entropy"] * scale)
    assert (estimate.ci_high - estimate.ci_low) / 2 >= 1.95 * fit.bse["entropy"] * scale


def test_a_signal_that_the_step_determines_has_no_adjusted_effect():
    log = simulate_log(40, 0.5)
    assert step_adjusted(log.assign(square=log.step**2), "square").direction.tolist() == ["undefined"]
    with pytest.raises(DialError, match="needs the step index"):
        step_adjusted(log.drop(columns="step"))


def test_holm_matches_its_definition_and_skips_nan():
    p_values = np.sort(np.random.default_rng(0).beta(0.3, 2, 15).round(2))
    expected = np.maximum.accumulate(p_values * np.arange(15, 0, -1)).clip(max=1)
    assert adjust_p_values([np.nan, *p_values[::-1]]) == pytest.approx([np.nan, *expected[::-1]], nan_ok=True)
    assert np.isnan(adjust_p_values([np.nan])).all() and adjust_p_values([]).size == 0


def test_folds_keep_groups_together_and_stratify_a_rare_label():
    groups = np.arange(200) // 4
    labels = groups % 10 == 0
    for folds in (assign_group_folds(groups), assign_group_folds(groups, labels=labels)):
        assert (pd.Series(folds).groupby(groups).nunique() == 1).all() and np.bincount(folds).tolist() == [40] * 5
    assert np.bincount(assign_group_folds(groups, labels=labels)[labels]).tolist() == [4] * 5


@pytest.mark.parametrize("confidence", [0.9, 0.95])
def test_the_ratio_interval_matches_a_clustered_regression(confidence):
    log = simulate_log(40, 0.5)
    model = sm.WLS(log.utility / log.entropy, np.ones(len(log)), weights=log.entropy)
    fit = model.fit(cov_type="cluster", cov_kwds={"groups": log.episode}, use_t=True)
    interval = compute_ratio_interval(log.utility, log.episode, denominators=log.entropy, confidence=confidence)
    assert list(interval) == pytest.approx([fit.params.iloc[0], *fit.conf_int(1 - confidence).iloc[0]])


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_the_ratio_interval_drops_missing_rows_and_needs_two_groups():
    assert compute_ratio_interval([1, np.nan, 3, 8], list("abcd")) == compute_ratio_interval([1, 3, 8], list("acd"))
    assert list(compute_ratio_interval([1, 3], list("aa"))) == pytest.approx([2, np.nan, np.nan], nan_ok=True)
    assert np.isnan(compute_ratio_interval([np.nan], ["a"])).all()


def test_a_trial_is_labelled_once_and_not_by_the_reader():
    log = read_log(simulate_trial(200))
    labelled = read_labelled_log(log)
    assert "gain" not in log.steps and labelled.steps.gain.notna().all()
    assert read_labelled_log(log) is labelled and read_labelled_log(labelled) is labelled


def test_sentinels_are_masked_and_reported_per_cell():
    steps = pd.concat([simulate_log(30, rate=None).assign(environment=name) for name in "ab"], ignore_index=True)
    steps["gain"] = steps.pop("utility").mask(steps.index == 3, -9999)
    log, note = read_log(steps), "gain is -9999 in 1 step, which counts as missing."
    assert log.steps.index[log.steps.gain.isna()].tolist() == [3] and note in log.notes
    assert [log.describe_sentinels(cell) for cell, _ in log.iterate_cells()] == [[note], []]


@pytest.mark.slow
@pytest.mark.parametrize("analyze", [quantile_normalised, transformed, stratified])
def test_robustness_checks_match_a_signal_name_in_any_case(analyze):
    log = simulate_log(20, 0.5)
    pd.testing.assert_frame_equal(analyze(log, "Entropy"), analyze(log, "entropy"))


@pytest.mark.slow
def test_dependent_steps_inflate_only_the_unclustered_false_positive_rate():
    logs = [simulate_log(30, dependence=0.9, seed=seed) for seed in range(150)]
    clustered = [estimate_correlation(log.entropy, log.utility, log.episode).p_value < 0.05 for log in logs]
    unclustered = [stats.spearmanr(log.entropy, log.utility).pvalue < 0.05 for log in logs]
    assert np.mean(clustered) <= 0.06 < 0.25 < np.mean(unclustered)


def test_repeating_tasks_under_other_seeds_is_not_three_times_the_evidence():
    log = simulate_log(30, 0.3).eval("task = episode")
    once, thrice = correlations(log), correlations(pd.concat(log.assign(seed=seed) for seed in range(3)))
    assert (thrice.episodes == 90).all() and (thrice.tasks == 30).all()
    # Counted as independent, the copies would shrink each interval to 0.58 of its width.
    assert ((thrice.ci_high - thrice.ci_low) > 0.85 * (once.ci_high - once.ci_low)).all()


def test_the_order_of_rows_changes_nothing():
    log = simulate_log(30, 0.4)
    pd.testing.assert_frame_equal(correlations(log), correlations(log.sample(frac=1, random_state=0)))


def test_constant_is_undefined_and_a_small_sample_is_unclear():
    table = correlations(simulate_log(4, 0.9, mean_steps=30).assign(flat=0.1), ["entropy", "flat"])
    assert table.direction.tolist() == ["unclear", "undefined"]
    assert table.more_episodes[0] > 0 and np.isnan(table.ci_low[0]) and np.isnan(table.rho[1])


@pytest.mark.slow
def test_more_episodes_usually_gives_a_significant_direction():
    tables = pd.concat(correlations(simulate_log(25, 0.3, seed=seed), "entropy") for seed in range(20))
    episode_count = 25 + int(tables.more_episodes.median())
    directions = [
        correlations(simulate_log(episode_count, 0.3, seed=seed), "entropy").direction[0] for seed in range(20, 30)
    ]
    assert episode_count < 400 and directions.count("positive") >= 7


def test_reversal_needs_two_significant_signs_and_one_changed_factor():
    log = simulate_cells({"code": 0.6, "puzzle": 0.0, "search": -0.6}).assign(backbone="small")
    log = pd.concat([log, simulate_log(80, -0.6, seed=9).assign(environment="code", backbone="large")])
    table = reversals(log, "entropy").set_index(["across", "environment_a", "environment_b"]).verdict
    assert len(table) == 4
    assert table["backbone", "code", "code"] == table["environment", "code", "search"] == "reversed"
    assert table["environment", "code", "puzzle"] == "different"


def test_normalisations_pool_as_the_paper_says():
    log = pd.concat(
        simulate_cells({"code": 0.5, "search": -0.5}, 20).assign(
            backbone=name, entropy=lambda t, k=scale: k * t.entropy
        )
        for name, scale in (("small", 1), ("large", 5))
    ).reset_index(drop=True)
    table = quantile_normalised(log, "entropy").query("environment == 'code' and backbone == 'large'")
    is_in_cell = (log.environment == "code") & (log.backbone == "large")
    assert np.ptp(table.query("method == 'spearman'").rho) < 1e-12
    for scheme, pool in {"S1": is_in_cell, "S2": log.backbone == "large", "S3": log.environment == "code"}.items():
        expected = stats.pearsonr(
            stats.rankdata(log.entropy[pool])[is_in_cell[pool]], log.utility[is_in_cell]
        ).statistic
        assert table.set_index(["method", "scheme"]).rho["pearson", scheme] == pytest.approx(expected)


@pytest.mark.slow
def test_transforms_and_strata():
    log = simulate_log(50, 0.5)
    table = transformed(log, "entropy").set_index(["method", "transform"])
    assert table.rho["pearson", "sqrt"] == pytest.approx(stats.pearsonr(log.entropy**0.5, log.utility).statistic)
    assert set(table[~table.same_sign].index.get_level_values("transform")) == {"label_negated"}
    for by, values in {"step": log.step, "length": log.groupby("episode").step.transform("size")}.items():
        strata = stratified(log, "entropy", by)
        assert strata.rows.sum() == len(log)
        for row in strata.itertuples():
            stratum = log[values.between(row.low, row.high)]
            assert row.rho == pytest.approx(stats.spearmanr(stratum.entropy, stratum.utility).statistic)


def test_eq_2_crosses_zero_and_simpsons_parts_add_up():
    assert marginal_slope(0.2, 0.7, crossing_point(0.2, 0.7)) == pytest.approx(0)
    assert np.isnan(crossing_point(-0.2, 0.7))
    log = simulate_log(50, 0.5, rate=None)
    parts = simpson(log.entropy, log.utility, log.evidence)
    assert parts.within.sum() + parts.between.sum() == pytest.approx(stats.linregress(log.entropy, log.utility).slope)


@pytest.mark.parametrize(("strength", "verdict"), [(0.6, "supports"), (-0.6, "contradicts")])
@pytest.mark.slow
def test_predictions_are_supported_or_contradicted(strength, verdict):
    high, low = simulate_log(80, strength, seed=1), simulate_log(80, -strength, seed=2)
    over_time = pd.concat([high[high.step <= 3], low[low.step > 3]])
    assert temporal_shift(over_time, "entropy").verdict.tolist() == [verdict]
    variants = pd.concat([low.assign(environment="poor"), high.assign(environment="rich")])
    assert information_shift(variants, "entropy", "poor", "rich").verdict.tolist() == [verdict]
    assert signal_alignment(low.rename(columns={"evidence": "evidence_count"}), "entropy").verdict.tolist() == [verdict]
    family = simulate_cells({"hotpotqa": 0.6, "fever": strength, "webshop": 0.6})
    assert consistency(family, "entropy").verdict.tolist() == [verdict]


def test_reversal_damage_is_a_least_squares_line():
    strength, change = np.array([0.6, -0.5, 0.3, 0.02]), np.array([-35.0, -31, -9, -3])
    line, fit = stats.linregress(abs(strength), change), reversal_damage(strength, change).iloc[1]
    assert [fit.c, fit.intercept, fit.p_value] == pytest.approx([-line.slope, line.intercept, line.pvalue])


def test_the_qini_curve_sums_the_benefit_above_each_threshold():
    log = simulate_log(40, 0.5, rate=None)
    curve = qini_curve(log.evidence, log.utility)
    thresholds = sorted(log.evidence.unique(), reverse=True)
    assert curve.gate[1:].tolist() == pytest.approx(
        [log.utility[log.evidence >= threshold].sum() / len(log) for threshold in thresholds]
    )
    area = qini_area(log.evidence, log.utility, log.episode)["area"]
    assert area == pytest.approx(np.trapezoid(curve.gate - curve.random, curve.share))


@pytest.mark.slow
def test_gate_checks_separate_a_real_signal_from_noise():
    real, empty = simulate_log(60, 0.6, noise=1), simulate_log(60, 0.0, noise=9)
    check = check_gate(fit_gate(real), real, resamples=30)
    positive_fractions = check.stability.set_index("signal").positive
    assert positive_fractions["evidence"] > 0.9 > positive_fractions["noise_0"] and check.area["ci_low"] > 0
    assert not check_gate(fit_gate(empty), empty, resamples=5).area["ci_low"] > 0


@pytest.mark.slow
def test_the_mixture_recovers_two_source_from_its_exploration(tmp_path):
    parameters = {"alpha": 0.5, "beta": 0.8, "p_i": 0.35, "noise": 0.3}
    options = [f"--option={name}={value}" for name, value in parameters.items()]
    run = ["run", "--env=two_source", "--explore=200", "--episodes=2", "--methods=dial", "--seeds=0", "--quiet"]
    assert main([*run, *options, f"--out={tmp_path}"]) == 0
    for proxy in (None, "type_hint"):
        fit = fit_mixture(tmp_path, "token_entropy", proxy, resamples=60).iloc[0]
        assert fit.identified and fit.lead_over_single_low > 0
        for name, value in parameters.items():
            assert fit[name] == pytest.approx(value, abs=0.1) and fit[f"{name}_low"] < fit[name] < fit[f"{name}_high"]


@pytest.mark.slow
def test_the_mixture_reports_why_it_is_not_identified():
    rng = np.random.default_rng(0)
    entropy, noise, is_type_i = rng.uniform(size=2400), rng.normal(0, 0.3, 2400), rng.random(2400) < 0.5
    gains = {
        "no better than one": 0.4 * entropy + noise,
        "noise grows": 3 * entropy * noise,
        "opposite signs": np.where(is_type_i, 0.3, 2) * entropy + noise,
        "gains are equal": np.where(is_type_i, 0, noise),
    }
    log = pd.DataFrame({"episode": np.arange(2400) // 8, "entropy": entropy})
    for reason, gain in gains.items():
        fit = fit_mixture(log.assign(gain=gain), "entropy", resamples=20).iloc[0]
        assert not fit.identified and reason in fit.reason
    assert "Fewer than 20" in fit_mixture(log.assign(gain=noise).head(80), "entropy").reason[0]
    with pytest.raises(DialError, match="needs a signed gain"):
        fit_mixture(log.assign(utility=is_type_i), "entropy")
