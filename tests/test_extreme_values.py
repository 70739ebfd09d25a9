"""Statistics of very large values, very small values and outliers."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dial_nb import diagnose
from dial_nb.inference.bootstrap import bootstrap_correlation
from dial_nb.inference.intervals import compute_ratio_interval
from dial_nb.stats.correlations import correlations
from dial_nb.stats.mixture import fit_mixture
from dial_nb.stats.predictions import reversal_damage
from dial_nb.stats.qini import qini_area
from dial_nb.stats.robustness import transformed
from dial_nb.stats.simulate import simulate_log, simulate_trial
from dial_nb.stats.two_source import simpson

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FACTORS = [1e200, 1e-200]
ESTIMATES = ["rho", "ci_low", "ci_high"]
LOG = simulate_log(60, 0.6, rate=None).rename(columns={"utility": "gain"}).drop(columns="is_finish")
LOG["model"] = np.where(LOG.episode % 2, "a", "b")
TRIAL = simulate_trial(1500, steps=2).assign(model=lambda steps: np.where(steps.episode % 2, "a", "b"))


def assert_same_estimates(actual, expected, tolerance=1e-6):
    actual, expected = (table.filter(regex="|".join(ESTIMATES)).to_numpy(float) for table in (actual, expected))
    assert expected.size and actual == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("factor", FACTORS)
@pytest.mark.parametrize(("steps", "column"), [(LOG, "entropy"), (LOG, "gain"), (TRIAL, "entropy"), (TRIAL, "outcome")])
@pytest.mark.slow
def test_a_diagnosis_does_not_depend_on_the_scale(steps, column, factor):
    expected, actual = diagnose(steps), diagnose(steps.assign(**{column: steps[column] * factor}))
    tolerance = 0.02 if column == "outcome" else 1e-6  # The outcome model has single-precision gradients
    assert_same_estimates(actual.table, expected.table, tolerance)
    assert_same_estimates(actual.categories.signals, expected.categories.signals, tolerance)
    assert_same_estimates(actual.categories.values, expected.categories.values, tolerance)
    mean_gain = actual.log.steps.gain.mean()
    assert mean_gain / (1 if column == "entropy" else factor) == pytest.approx(
        expected.log.steps.gain.mean(), abs=tolerance
    )
    assert f"{mean_gain:+.3g}" in repr(actual) and actual.to_json()


@pytest.mark.parametrize("outlier", [-9999, -1e200])
@pytest.mark.parametrize(("steps", "column"), [(LOG, "entropy"), (LOG, "gain"), (TRIAL, "entropy"), (TRIAL, "outcome")])
@pytest.mark.slow
def test_one_outlier_leaves_the_directions(steps, column, outlier):
    is_outlier = steps.episode == 3 if column == "outcome" else steps.index == 5
    expected, actual = (
        diagnose(steps),
        diagnose(steps.assign(**{column: steps[column].mask(is_outlier, outlier)})),
    )
    assert actual.table.direction[0] == expected.table.direction[0] == "positive"
    assert actual.table.rho.to_numpy() == pytest.approx(expected.table.rho.to_numpy(), abs=0.02)
    assert actual.log.steps.gain.mean() == pytest.approx(expected.log.steps.gain.mean(), abs=0.02)


@pytest.mark.parametrize("factor", [*FACTORS, 1e307])
def test_the_interval_of_a_mean_matches_scipy(factor):
    values = pd.Series(np.random.default_rng(0).normal(1, 1, 50))
    interval = compute_ratio_interval(values * factor, values.index.to_series())
    expected = [values.mean(), *stats.ttest_1samp(values, 0).confidence_interval()]
    assert [value / factor for value in interval] == pytest.approx(expected)


@pytest.mark.parametrize("factor", FACTORS)
@pytest.mark.slow
def test_pearson_correlations_do_not_depend_on_the_scale(factor):
    scaled = LOG.assign(entropy=LOG.entropy * factor, gain=LOG.gain * factor)
    assert_same_estimates(*(correlations(steps, methods=["pearson"]) for steps in (scaled, LOG)))
    columns = ([steps[name].to_numpy() for name in ("entropy", "gain", "episode")] for steps in (scaled, LOG))
    actual, expected = (bootstrap_correlation(*arrays, "pearson", resamples=20) for arrays in columns)
    assert actual == pytest.approx(expected)
    actual, expected = (transformed(steps, "entropy") for steps in (scaled, LOG))
    assert actual.rho.to_numpy() == pytest.approx(expected.rho.to_numpy(), abs=0.01)


@pytest.mark.parametrize("factor", FACTORS)
def test_slopes_and_areas_scale_with_the_gain(factor):
    actual, expected = (qini_area(LOG.entropy, gain, LOG.episode) for gain in (LOG.gain * factor, LOG.gain))
    assert actual["ci_low"] / factor == pytest.approx(expected["ci_low"])
    actual = simpson(LOG.entropy * factor, LOG.gain * factor, LOG.model)
    pd.testing.assert_frame_equal(actual, simpson(LOG.entropy, LOG.gain, LOG.model))
    changes = np.array([-30.0, -25, -8, -2])
    actual, expected = (reversal_damage([0.6, 0.5, 0.3, 0.1], values) for values in (changes * factor, changes))
    assert (actual.ci_low / factor).tolist() == pytest.approx(expected.ci_low.tolist())


@pytest.mark.parametrize("factor", FACTORS)
@pytest.mark.slow
def test_the_mixture_does_not_depend_on_the_scale(factor):
    rng = np.random.default_rng(0)
    entropy = rng.random(300)
    gain = rng.choice([-1, 1], 300) * entropy + rng.normal(0, 0.2, 300)
    actual, expected = (
        fit_mixture(
            pd.DataFrame({"episode": range(300), "entropy": entropy * scale, "gain": gain * scale}),
            "entropy",
            resamples=9,
        )
        for scale in (factor, 1)
    )
    assert actual.identified[0] and actual.noise[0] / factor == pytest.approx(expected.noise[0], rel=1e-3)
    assert (actual.alpha[0], actual.p_i[0]) == pytest.approx((expected.alpha[0], expected.p_i[0]), rel=1e-3)
