"""The gain of each gate in two_source when p_I changes during evaluation.

python benchmarks/drift.py [--worlds N] [--before P] [--after P] [--threshold T]
"""

import argparse
import tempfile

import pandas as pd
from scipy import stats

from dial_nb import run_study

DRIFT_AT = 150
PERIOD_BOUNDS = [0, DRIFT_AT, 240, 330, 420]
METHODS = ["dial", "dial@online", "dial@window", "dial@floor+window"]
REFERENCE = "dial, explored after the drift"


def compute_rewards(method: str, threshold: str, world: int, **options: float) -> pd.Series:
    "Run `method` in the two_source instance `world`, and return the reward of each evaluation episode."
    arguments = {
        "methods": method,
        "seeds": world,
        "episodes": PERIOD_BOUNDS[-1],
        "threshold": threshold,
        "measure_gain": "none",
    }
    with tempfile.TemporaryDirectory() as output_directory:
        results = run_study(
            output_directory, env="two_source", options={"world": world, **options}, quiet=True, **arguments
        )
        return results.run.episodes.query("phase == 'evaluate'").set_index("index").reward


def compute_gains(world: int, before: float, after: float, threshold: str) -> pd.Series:
    "Compute the mean reward above that of base_only, by method and period."
    drift = {"p_i": before, "drift_at": DRIFT_AT, "drift_to": after}
    table = pd.DataFrame({method: compute_rewards(method, threshold, world, **drift) for method in METHODS})
    table[REFERENCE] = compute_rewards("dial", threshold, world, p_i=after)[DRIFT_AT:]
    table = table.sub(compute_rewards("base_only", threshold, world, **drift), axis=0)
    return table.groupby(pd.cut(table.index, PERIOD_BOUNDS, right=False), observed=True).mean().unstack()


def print_table(title: str, worlds: pd.DataFrame) -> None:
    half_widths = stats.t.ppf(0.975, len(worlds) - 1) * worlds.sem()
    cells = worlds.mean().map("{:+.2f}".format) + half_widths.map(" ± {:.2f}".format)
    print(f"{title}\n{cells.where(half_widths.notna(), '').unstack(sort=False).to_string()}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"worlds": 6, "before": 0.1, "after": 0.9, "threshold": "0.5"}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args()
    worlds = pd.DataFrame(compute_gains(world, args.before, args.after, args.threshold) for world in range(args.worlds))
    print(f"p_I moves from {args.before} to {args.after} at episode {DRIFT_AT}; threshold {args.threshold}.")
    print_table(f"Gain per episode, with 95% intervals over {args.worlds} worlds", worlds)
    print_table("Paired difference from dial@online", worlds.sub(worlds["dial@online"], level=1))


if __name__ == "__main__":
    main()
