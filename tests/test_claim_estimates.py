"""Intervals for the paper's claims, and gains in recorded results, against simulations and direct computations."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

from dial_nb import DialError, make_report
from dial_nb.inference.partial_conjunction import estimate_conjunction
from dial_nb.paper.answers import classify_differences
from dial_nb.paper.claim_estimates import QUANTITIES, estimate_claims
from dial_nb.paper.claims import CLAIMS
from dial_nb.stats.task_gains import compute_task_gains, compute_vote_gains, correlate_task_gains, read_result_files


def simulate_parts(means, task_count, rng):
    "Return t intervals of `means`, which has a row per case and a column per part, from unit-variance samples."
    means = np.asarray(means, float)
    samples = means.reshape(-1, 1) + rng.normal(size=(means.size, task_count))
    low, high = stats.t.interval(0.95, task_count - 1, samples.mean(axis=1), stats.sem(samples, axis=1))
    columns = {"estimate": samples.mean(axis=1), "low": low, "high": high, "degrees_of_freedom": task_count - 1}
    return pd.DataFrame({"case": np.arange(means.size) // means.shape[1], "tasks": task_count} | columns)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "case_count"), [((8, 1), 1), ((4, 3), 4)])
def test_a_claim_at_its_threshold_is_rarely_decided(shape, case_count):
    rng = np.random.default_rng(0)
    results = [estimate_conjunction(simulate_parts(np.zeros(shape), 6, rng), case_count, 0, 0.1) for _ in range(150)]
    assert sum(result.verdict != "inconclusive" for result in results) <= stats.binom.ppf(0.99, 150, 0.025)


def test_verdict_depends_on_the_number_of_cases_in_which_every_part_holds():
    parts = simulate_parts([[2, 1], [3, 2], [2, -1]], 100, np.random.default_rng(0))
    results = [estimate_conjunction(parts, case_count, 0, 0.1) for case_count in (1, 2, 3)]
    assert [result.verdict for result in results] == ["supported", "supported", "contradicted"]
    assert [result.case for result in results] == [1, 0, 2]


@pytest.mark.parametrize("estimate", [0.2, -0.2])
def test_required_tasks_give_80_percent_power(estimate):
    half_width = stats.norm.ppf(0.975) / 40**0.5
    part = {"case": "a", "estimate": estimate, "low": estimate - half_width, "high": estimate + half_width}
    result = estimate_conjunction(pd.DataFrame([part | {"degrees_of_freedom": 39, "tasks": 40}]), 1, 0, 0.1)
    assert stats.norm.cdf(0.2 * result.required_tasks**0.5 - stats.norm.ppf(0.975)) == pytest.approx(0.8, abs=0.005)


@pytest.mark.slow
def test_a_claim_about_one_cell_has_that_cells_interval():
    report = make_report(Path(__file__).parents[1] / "data" / "demo")
    estimates, (expected,) = estimate_claims(report), report["table01"].data.itertuples()
    assert list(estimates.index) == [claim.name for claim in CLAIMS] and set(estimates.index) == set(QUANTITIES)
    for name in ("negative_entropy", "positive_entropy"):
        bounds = estimates.loc[name, ["estimate", "ci_low", "ci_high"]].tolist()
        assert bounds == pytest.approx([expected.spearman_rho, expected.spearman_rho_low, expected.spearman_rho_high])
    assert estimates.verdict["backbone_reversal"] == estimates.verdict["capacity"] == "untested"
    with pytest.raises(DialError, match="have no intervals"):
        estimate_claims(make_report(published=True))


def test_differences_are_classified_by_holms_correction_of_t_tests():
    parts = simulate_parts(np.linspace(-1.2, 1.2, 13)[:, None], 12, np.random.default_rng(0))
    table = parts.rename(columns={"low": "estimate_low", "high": "estimate_high"})
    statistics = parts.estimate / (parts.high - parts.estimate) * stats.t.ppf(0.975, 11)
    is_significant = multipletests(2 * stats.t.sf(statistics.abs(), 11), method="holm")[0]
    assert 0 < is_significant.sum() < ((parts.low > 0) | (parts.high < 0)).sum()
    assert classify_differences(table, "estimate").sign.tolist() == (np.sign(parts.estimate) * is_significant).tolist()


def simulate_samples(rng, task_count):
    "Return 12 samples of each of `task_count` equally hard tasks. A wrong reply is longer."
    table = pd.MultiIndex.from_product([range(task_count), range(12)], names=["task", "sample"]).to_frame(index=False)
    answers = pd.Series(rng.choice(["a", "b", "c"], len(table), p=[0.5, 0.3, 0.2]))
    columns = {
        "answer": answers,
        "score": 1.0 * (answers == "a"),
        "reply_length": rng.random(len(table)) + (answers != "a"),
    }
    return table.assign(dataset="set", level="model", model="model", prompt_length=np.nan, **columns)


def test_vote_gains_match_a_direct_count():
    results = simulate_samples(np.random.default_rng(0), 40).query("sample < 8")
    expected_gains = [
        (Counter(rows.answer).most_common(1)[0][0] == "a") - rows.score.mean() for _, rows in results.groupby("task")
    ]
    assert compute_vote_gains(results).tolist() == pytest.approx(expected_gains)


def test_signals_of_identical_tasks_do_not_correlate_with_the_gain():
    results = simulate_samples(np.random.default_rng(0), 1500)
    table = correlate_task_gains(compute_task_gains(results))
    assert set(table.signal) == {"reply_length", "disagreement"} and set(table.samples) == {"separate"}
    assert table.rho.abs().max() < 0.06
    shared = results.query("sample < 8")  # The same signal does correlate if its samples also vote
    assert stats.spearmanr(shared.query("sample == 0").reply_length, compute_vote_gains(shared)).pvalue < 0.001


def test_failed_calls_and_unrelated_files_are_not_read(tmp_path):
    pd.DataFrame({"task": [1]}).to_parquet(tmp_path / "other.parquet")
    with pytest.raises(DialError, match="has no Parquet file with dataset, task"):
        read_result_files(tmp_path)
    keys = {"dataset": "set", "task": [1, 2, 3], "level": "model@high", "sample": 0, "output_tokens": 5}
    pd.DataFrame(keys | {"score": [1, None, 0], "call_ok": [True, True, False]}).to_parquet(tmp_path / "a.parquet")
    assert read_result_files(tmp_path)[["dataset", "task", "model"]].to_numpy().tolist() == [["a/set", 1, "model"]]


def test_a_claim_is_attributed_to_the_case_whose_bound_decides_it():
    rows = [("noisy", 0.5, -0.1, 1.1), ("precise", 0.4, 0.3, 0.5)]
    parts = pd.DataFrame(rows, columns=["case", "estimate", "low", "high"]).assign(degrees_of_freedom=99, tasks=100)
    result = estimate_conjunction(parts, 1, threshold=0, min_effect=0.1)
    assert (result.verdict, result.case, result.bound_case) == ("supported", "noisy", "precise")
