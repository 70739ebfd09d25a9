"""The extra tokens with which the value gate and DIAL reach 80% of the gain of always triggering, on recorded trees.

OMP_NUM_THREADS=1 python benchmarks/frontiers.py [TREES ...] [--figure figures/frontiers.png]

Only evaluation tasks are scored. They are split into five folds, and each fold's gates are fitted to the other four
and to the exploration tasks. Both learners get the same tasks, folds and number of settings. DIAL is swept with and
without its model-written features, and the cheaper result counts.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from dial_nb import load_trees
from dial_nb.gate.frontier import compute_cell_frontier
from dial_nb.gate.sweeps import Sweep, make_dial_sweep, make_value_gate_sweep
from dial_nb.inference.curves import compute_percentile_interval
from dial_nb.report.frontier_view import Frontier
from dial_nb.stats.tree_evidence import TreeEvidence
from dial_nb.storage.recording import TreeShard, find_recordings

GAIN_FRACTION = 0.8
SETTING_COUNT = 30
ENVIRONMENTS = ("fever", "hotpotqa", "twexpress", "webshop")


def add_generated_features(trees, directory):
    "Add the recorded values of DIAL's model-written features to `trees`, which has one seed, from `directory`."
    (shard,) = map(TreeShard, directory.glob("cells/*/seed-*"))
    values = {
        key.split()[0]: value[0]
        for line in shard.read_inputs()
        for key, value in line["values"].items()
        if " features " in key
    }
    node_ids = {tree["task"]: [node["id"] for node in tree["nodes"]] for tree in shard.read_trees()}
    keys = [node_id for task in trees.nodes.task.unique() for node_id in node_ids[task]]
    features = pd.DataFrame([values.get(key, {}) for key in keys], trees.nodes.index, dtype=float)
    return replace(trees, nodes=trees.nodes.join(features), features=[*trees.list_features(), *features])


def fit_with_exploration(sweep, trees, train, settings):
    "Fit `sweep` to the evaluation tasks of `train` and to the exploration tasks, with the signals of `trees`."
    nodes = trees.nodes
    test_groups = set(nodes.group[nodes.phase == "evaluate"]) - set(train.nodes.group)
    return sweep.fit(trees.take(lambda table: ~table.group.isin(test_groups)), settings)


def compute_held_out_frontier(directory):
    trees = load_trees(directory)
    dial_trees = add_generated_features(trees, directory)
    evidence = TreeEvidence(dial_trees.select(phase="evaluate"))
    value_sweep, dial_sweep = (make(evidence, SETTING_COUNT) for make in (make_value_gate_sweep, make_dial_sweep))
    learners = {"value_gate": (value_sweep, trees), "dial": (dial_sweep, dial_trees)}
    if len(dial_trees.signals) > len(trees.signals):
        learners["dial@no_llm"] = dial_sweep, trees
    methods = {
        name: Sweep(partial(fit_with_exploration, sweep, source), sweep.settings)
        for name, (sweep, source) in learners.items()
    }
    return compute_cell_frontier(evidence, methods)


def format_ratio(ratios):
    "Format the first of `ratios`, with the 95% range of the resamples that follow it."
    return f"{compute_percentile_interval(np.asarray(ratios)):.2f}"


def build_table(frontiers):
    rows, ratios = {}, []
    for frontier in frontiers:
        costs, points = frontier.resample_costs(GAIN_FRACTION), frontier.table.set_index("method")
        costs["dial"] = costs.filter(like="dial").min(axis=1, skipna=False)
        ratios.append(costs.value_gate / np.minimum(costs.dial, costs.random))
        rows[frontier.cell.environment] = {
            "tasks": f"{frontier.group_sizes.sum():.0f}",
            "success": f"{points.outcome['never']:.1%} to {points.outcome['always']:.1%}",
            "always": f"{points.extra_cost['always']:,.0f}",
            **{name: f"{costs[name][0]:,.0f}" for name in ("random", "dial", "value_gate", "clairvoyant")},
            "ratio": format_ratio(ratios[-1]),
        }
    rows["geometric mean"] = {"ratio": format_ratio(np.exp(np.log(ratios).mean(axis=0)))}
    return pd.DataFrame.from_dict(rows, orient="index").fillna("")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default_trees = [Path(__file__).parents[1] / f"data/trees/{name}-135m" for name in ENVIRONMENTS]
    parser.add_argument("trees", type=Path, nargs="*", default=default_trees)
    parser.add_argument("--figure", type=Path, help="Also draw the frontiers in this image file.")
    args = parser.parse_args()
    frontiers = list(map(compute_held_out_frontier, find_recordings(args.trees)))
    print(f"Extra billed tokens per episode for {GAIN_FRACTION:.0%} of the gain of always triggering.")
    print("The ratio is value_gate's to the lower of dial's and random's, with a 95% interval over tasks.")
    print(build_table(frontiers).to_string())
    if args.figure:
        Frontier(frontiers).plot().savefig(args.figure, dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    main()
