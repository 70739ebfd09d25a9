"""Coverage of the comparisons' 95% intervals on simulated cells, and their speed at the paper's scale."""

import time
from types import SimpleNamespace

import numpy as np
import pandas as pd

from dial_nb.stats.costs import compute_payback, compute_trigger_rates
from dial_nb.stats.differences import compare_methods, compute_pareto_frontier
from dial_nb.stats.random_baseline import compare_with_random
from dial_nb.stats.summary import summarize_run

# Each method's trigger rate, and the rate at which random triggering has the same success.
METHODS = {"base_only": (0, 0), "random": (0.5, 0.5), "always_trigger": (1, 1), "dial": (0.3, 0.6)}
BASE_SUCCESS, STEPS, TRIGGER_COST = 0.3, 8, 9


def simulate_run(cells, tasks, seeds, headroom, methods=METHODS, seed=0):
    "Simulate a run in which always triggering adds `headroom` to the success rate. Seeds are 80% correlated."
    rng = np.random.default_rng(seed)
    shape, names = (cells, tasks, seeds, len(methods)), list(methods)
    rates, effective_rates = np.array(list(methods.values())).T
    difficulty, required_rate = rng.uniform(size=(2, cells, tasks, 1, 1))
    repeat_draw, new_difficulty = rng.uniform(size=(2, cells, tasks, seeds, 1))
    difficulty = np.where(repeat_draw < 0.8, difficulty, new_difficulty)
    is_rescued = (difficulty < BASE_SUCCESS + headroom) & (required_rate < effective_rates)
    success = (difficulty < BASE_SUCCESS) | is_rescued
    success = np.where(rng.uniform(size=shape) < headroom / 2, rng.uniform(size=shape) < 0.5, success)
    triggers = rng.binomial(STEPS, np.broadcast_to(rates, shape))
    tokens = rng.lognormal(5, 0.5, (cells, tasks, 1, 1)) * (STEPS + TRIGGER_COST * triggers)
    cell, task, repeat, method = (indices.ravel() for indices in np.indices(shape))
    episodes = pd.DataFrame({"environment": cell.astype(str), "seed": repeat, "task": task.astype(str)}).assign(
        **{"backbone": "simulated", "phase": "evaluate", "optimizer": "given", "scorer": "oracle", "synthetic": True},
        **{"method": np.array(names)[method], "group": task.astype(str), "episode": np.arange(len(cell))},
        **{"index": task, "success": success.ravel(), "reward": success.ravel() * 1.0},
        **{"triggers": triggers.ravel(), "billed_tokens": tokens.ravel()},
    )
    preparations = episodes[["environment", "backbone", "seed", "method"]].drop_duplicates().assign(billed_tokens=100)
    return SimpleNamespace(episodes=episodes, preparations=preparations, settings={"methods": names})


def measure_coverage(cells, tasks, seeds, headroom):
    "Measure the fraction of simulated cells in which each of dial's intervals contains the true value."
    run, (rate, effective_rate) = simulate_run(cells, tasks, seeds, headroom), METHODS["dial"]
    table = compare_methods(run).query("method == 'dial'").merge(compare_with_random(run), on="environment")
    slope = headroom * (1 - headroom / 2)
    true_values = {
        "success_diff": slope * effective_rate,
        "cost_ratio": 1 + TRIGGER_COST * rate,
        "tokens_diff": np.exp(5 + 0.5**2 / 2) * TRIGGER_COST * STEPS * rate,
        "success_over_chance": slope * (effective_rate - rate),
        "success_over_mixture": slope * (effective_rate - rate),
    }
    return {
        name: ((table[f"{name}_low"] <= true_value) & (true_value <= table[f"{name}_high"])).mean()
        for name, true_value in true_values.items()
    }


def measure_speed():
    methods = METHODS | {f"dial@{number}": (0.3, 0.6) for number in range(26)}
    run = simulate_run(18, 200, 3, 0.3, methods)
    run.steps = run.episodes.loc[run.episodes.index.repeat(STEPS)].reset_index(drop=True)
    run.steps = run.steps.assign(step=run.steps.index % STEPS, triggered=lambda steps: steps.step < steps.triggers)
    print(f"CPU seconds for {len(run.episodes):,} episodes and {len(run.steps):,} steps in memory:")
    for compute_table in (
        summarize_run,
        compare_methods,
        compare_with_random,
        compute_pareto_frontier,
        compute_trigger_rates,
        compute_payback,
    ):
        start = time.process_time()
        compute_table(run)
        print(f"  {compute_table.__name__:<25}{time.process_time() - start:5.1f}")


if __name__ == "__main__":
    settings = [
        (tasks, seeds, headroom) for tasks, seeds in [(10, 1), (20, 1), (50, 3), (200, 3)] for headroom in (0.05, 0.4)
    ]
    index = pd.MultiIndex.from_tuples(settings, names=["tasks", "seeds", "headroom"])
    table = pd.DataFrame([measure_coverage(500, *case) for case in settings], index)
    print(table.to_string(float_format="{:.1%}".format))
    measure_speed()
