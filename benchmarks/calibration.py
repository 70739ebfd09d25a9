"""Measure false positives, coverage and power on simulated logs with known effects.

With no arguments this prints the tables of docs/statistics.md, in about five minutes on one core. Further cases,
such as clumped:30 or signed:100, and the studies `differences`, `mixture` and `categories`, are run by
naming them.
"""

import argparse
from functools import cache

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.stats import spearmanr

from dial_nb.inference.correlation import ALPHA, CorrelationEstimate, estimate_correlation
from dial_nb.inference.correlation_difference import build_correlation_sample, compare_correlations
from dial_nb.inference.multiple_testing import adjust_p_values
from dial_nb.stats.adjusted import estimate_partial_correlation
from dial_nb.stats.categories import analyze_categories
from dial_nb.stats.mixture import fit_mixture
from dial_nb.stats.simulate import simulate_log, simulate_trial

SCENARIOS = {
    "rare": {"rate": 0.05, "dependence": 0.5},
    "clumped": {"rate": 0.05, "dependence": 0.9},
    "common": {"rate": 0.3, "dependence": 0.5},
    "signed": {"rate": None, "dependence": 0.5},
}
DEFAULT = ["rare:30", "rare:100", "rare:500", "common:30", "power"]
REAL = ["entropy", "evidence", "is_finish"]
NOISE = [f"noise_{number}" for number in range(6)]
STRENGTH = 0.5


@cache
def compute_true_correlations(scenario: str, strength: float) -> list[float]:
    """Compute the real signals' correlations in a log so large that its error is about 0.002."""
    log = simulate_log(300_000, strength, seed=10**6, **SCENARIOS[scenario])
    return [spearmanr(log[name], log.utility).statistic for name in REAL]


def check_coverage(estimate: CorrelationEstimate, value: float) -> float:
    return np.nan if np.isnan(estimate.rho) else float(estimate.ci_low <= value <= estimate.ci_high)


def has_significant_test(p_values: list[float]) -> bool:
    return bool((adjust_p_values(p_values) < ALPHA).any())


def measure_intervals(case: str, runs: int) -> dict[str, object]:
    """Measure false positives and coverage, on six noise signals and three signals with a real effect."""
    scenario, episodes = case.split(":")
    rows = []
    for seed in range(runs):
        log = simulate_log(int(episodes), STRENGTH, noise=len(NOISE), seed=seed, **SCENARIOS[scenario])
        if log.utility.nunique() == 1:
            continue
        null = [estimate_correlation(log[name], log.utility, log.episode) for name in NOISE]
        real = [estimate_correlation(log[name], log.utility, log.episode) for name in REAL]
        adjusted = [estimate_partial_correlation(log[name], log.utility, log.episode, log.step) for name in NOISE]
        by_step = [spearmanr(log[name], log.utility).pvalue for name in NOISE if log[name].nunique() > 1]
        false_positives = [
            has_significant_test([estimate.p_value for estimate in family]) for family in (null, adjusted)
        ]
        coverage = [check_coverage(estimate, 0) for estimate in null + adjusted]
        rows.append(
            [
                *false_positives,
                has_significant_test(by_step),
                *coverage,
                *map(check_coverage, real, compute_true_correlations(scenario, STRENGTH), strict=True),
            ]
        )
    percentages = 100 * np.nanmean(np.array(rows, float), axis=0)
    return {
        "scenario": scenario,
        "episodes": episodes,
        "defined": len(rows),
        "false positive": percentages[0],
        "adjusted": percentages[1],
        "by step": percentages[2],
        "worst null coverage": percentages[3:9].min(),
        "adjusted coverage": percentages[9:15].min(),
        "worst real coverage": percentages[15:].min(),
    }


def measure_power(runs: int) -> list[dict[str, object]]:
    """Measure the power to detect a correlation of 0.4 with 60 episodes, alone and among ten signals."""
    rows = []
    for scenario, steps in (("common", 6), ("signed", 6), ("common", 1)):
        options = SCENARIOS[scenario] | {"mean_steps": steps}

        def compute_excess(strength: float, options: dict = options) -> float:
            log = simulate_log(50_000, strength, seed=10**6, **options)
            return spearmanr(log.entropy, log.utility).statistic - 0.4

        strength = brentq(compute_excess, 0.2, 0.9, xtol=1e-3)
        logs = (simulate_log(60, strength, seed=seed, **options) for seed in range(runs))
        estimates = [estimate_correlation(log.entropy, log.utility, log.episode) for log in logs]
        p_values = np.array([estimate.p_value if estimate.rho > 0 else 1 for estimate in estimates])
        # Holm's threshold is never below ALPHA / 10, so the second figure is a lower bound.
        powers = {"alone": 100 * np.mean(p_values < ALPHA), "among ten": 100 * np.mean(p_values < ALPHA / 10)}
        rows.append({"scenario": scenario, "steps per episode": steps} | powers)
    return rows


def measure_differences(runs: int) -> list[dict[str, object]]:
    """Measure tests of a difference where there is none: between two cells, and between early and late steps."""
    rows = []
    for scenario in ("rare", "common"):
        changes: dict[str, list[dict[str, float]]] = {"two cells": [], "early and late": []}
        for seed in range(runs):
            log, other = (simulate_log(30, STRENGTH, seed=2 * seed + side, **SCENARIOS[scenario]) for side in (0, 1))
            log, other = log.assign(group=log.episode), other.assign(group=other.episode + 30)
            early = log.step <= log.step.median()
            for name, parts in zip(changes, ((log, other), (log[early], log[~early])), strict=True):
                first, second = (build_correlation_sample(part.entropy, part.utility, part.group) for part in parts)
                changes[name].append(compare_correlations(first, second).to_columns())
        for name, differences in changes.items():
            table = pd.DataFrame(differences).dropna()
            false_positives, coverage = (table.p_value < ALPHA).mean(), (table.ci_low * table.ci_high <= 0).mean()
            rows.append(
                {
                    "scenario": scenario,
                    "between": name,
                    "false positive": 100 * false_positives,
                    "coverage": 100 * coverage,
                }
            )
    return rows


def measure_mixture(runs: int) -> list[dict[str, object]]:
    """Fit the Two-Source model with two_source's defaults and 200 episodes of eight steps, and a single slope."""
    rows = []
    for name, p_i, proxy in (("mixture", 0.5, None), ("mixture", 0.5, "hint"), ("one slope", 0.0, None)):
        fits = []
        for seed in range(runs // 20):
            rng = np.random.default_rng(seed)
            entropy, is_type_i = rng.uniform(size=1600), rng.random(1600) < p_i
            gain = np.where(is_type_i, -0.3, 0.3) * entropy + rng.normal(0, 0.3, 1600)
            hint = is_type_i + rng.normal(0, 0.5, 1600)
            log = pd.DataFrame({"episode": np.arange(1600) // 8, "entropy": entropy, "hint": hint, "gain": gain})
            fits.append(fit_mixture(log, "entropy", proxy, resamples=99))
        table = pd.concat(fits)
        row = {"truth": name, "proxy": bool(proxy), "runs": len(table), "identified": 100 * table.identified.mean()}
        for parameter, value in {"alpha": 0.3, "beta": 0.3, "p_i": p_i}.items() if p_i else ():
            is_covered = (table[f"{parameter}_low"] <= value) & (value <= table[f"{parameter}_high"])
            row |= {parameter: f"{table[parameter].median():.3f}", f"{parameter} coverage": 100 * is_covered.mean()}
        rows.append(row)
    return rows


def add_null_categories(steps: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Give `steps` four categories that are independent of every other column."""
    rng, episodes = np.random.default_rng([seed, 1]), steps.episode.to_numpy()
    names, task_count = np.array([f"value_{index}" for index in range(20)]), episodes.max() + 1
    return steps.assign(
        per_task=rng.choice(names[:2], task_count)[episodes],
        per_step=rng.choice(names[:3], len(steps)),
        many_per_task=rng.choice(names, task_count)[episodes],
        skewed=pd.Series(names[rng.zipf(1.5, len(steps)) % len(names)]).mask(rng.random(len(steps)) < 0.2),
    )


def measure_category_errors(scenario: str, episode_count: int, run_count: int) -> dict[str, object]:
    """Measure false positives on null categories. No signal has an effect, so any direction in a value is false."""
    verdicts = []
    for seed in range(run_count):
        if scenario == "trial":
            steps = simulate_trial(episode_count, steps=3, slope=0, seed=seed)
        else:
            step_count = 1 if scenario == "single step" else 6
            options = SCENARIOS.get(scenario, {"rate": 0.5})
            steps = simulate_log(episode_count, seed=seed, mean_steps=step_count, **options)
        analysis = analyze_categories(add_null_categories(steps, seed))
        verdicts.append(
            {
                "false predictor": analysis.summary.predicts_label.any(),
                "false direction": (analysis.signals.p_adjusted < ALPHA).any(),
                "false reversal": analysis.summary.reversed_signals.astype(bool).any(),
            }
        )
    return {"scenario": scenario, "episodes": episode_count} | (100 * pd.DataFrame(verdicts).mean()).to_dict()


def measure_reversal_power(episode_count: int, run_count: int) -> dict[str, object]:
    """Measure the power to detect entropy's reversal between two models, with two signals and four null categories."""
    detections = []
    for seed in range(run_count):
        first, second = (
            simulate_log(episode_count // 2, strength, seed=2 * seed + index)
            for index, strength in enumerate((STRENGTH, -STRENGTH))
        )
        steps = pd.concat([first.assign(model="a"), second.assign(model="b", episode=second.episode + episode_count)])
        summary = analyze_categories(add_null_categories(steps.reset_index(drop=True), seed)).summary
        detections.append("entropy" in summary.set_index("category").reversed_signals["model"])
    return {"scenario": "reversal", "episodes": episode_count, "power": 100 * np.mean(detections)}


def measure_categories(runs: int) -> list[dict[str, object]]:
    """Measure the false positives and power of `analyze_categories`, on `runs // 10` logs per row."""
    cases = [("rare", 100), ("common", 40), ("common", 400), ("signed", 100), ("single step", 300), ("trial", 400)]
    rows = [measure_category_errors(scenario, episode_count, runs // 10) for scenario, episode_count in cases]
    return rows + [measure_reversal_power(episode_count, runs // 10) for episode_count in (120, 240)]


def main() -> None:
    studies = {
        "power": measure_power,
        "differences": measure_differences,
        "mixture": measure_mixture,
        "categories": measure_categories,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=DEFAULT, help=f"SCENARIO:EPISODES, {', '.join(studies)}")
    parser.add_argument("--runs", type=int, default=2000)
    args = parser.parse_args()
    tables = [[measure_intervals(part, args.runs) for part in args.parts if part not in studies]]
    tables += [studies[part](args.runs) for part in args.parts if part in studies]
    for rows in filter(None, tables):
        print(pd.DataFrame(rows).to_string(index=False, float_format="{:.1f}%".format, na_rep=""), end="\n\n")


if __name__ == "__main__":
    main()
