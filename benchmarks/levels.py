"""Gates that choose among levels, on the recorded results of strong models and on synthetic worlds.

OMP_NUM_THREADS=1 python benchmarks/levels.py DATA [--only mmlu,gsm8k] [--seeds 1,2,3] [--figures DIRECTORY]

DATA has the files that docs/levels.md lists. Every figure is cross-validated by task with `compute_frontier`, and a
seed selects the folds. The learner has no setting that depends on the data. The baseline is a ridge regression on
TF-IDF and six counts, on the same folds and at the same prices.
"""

import argparse
import resource
import time
import timeit
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import betainc
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge

from dial_nb import Sweep, compute_frontier, fit_gate, read_paired_results
from dial_nb.gate.predictions import compute_gate_policy
from dial_nb.gate.sweeps import make_value_gate_sweep
from dial_nb.gate.text_features import count_texts
from dial_nb.report.frontier_view import Frontier
from dial_nb.stats.simulate_trees import LEVEL_COSTS, compute_success_rates, simulate_levels
from dial_nb.stats.tree_evidence import TreeEvidence
from dial_nb.stats.trees import pivot_branches

WEAK, STRONG = "mistralai/Mixtral-8x7B-Instruct-v0.1", "gpt-4-1106-preview"
BASELINE, BASELINE_ALPHA, BASELINE_COUNT_SCALE = "tfidf_ridge", 10.0, 0.15  # Its best settings on RouteLLM's data
PRICE_COUNT = 40


def shuffle_names(names, seed):
    "Replace `names` by random numbers. Folds follow the sorted names, so `seed` selects the folds."
    codes, distinct_names = pd.factorize(names)
    return np.random.default_rng(seed).permutation(len(distinct_names))[codes]


def fit_baseline(nodes, train, prices):
    "Fit the baseline to `train`, and return a function for each of `prices` that decides at any of `nodes`."
    is_train, blocks = nodes.group.isin(train.nodes.group).to_numpy(), []
    for name in train.texts:
        texts = nodes[name].fillna("")
        counts = np.log1p(count_texts(texts))
        z_scores = ((counts - counts[is_train].mean()) / counts[is_train].std().replace(0, 1)).to_numpy()
        vectorizer = TfidfVectorizer(min_df=3, sublinear_tf=True).fit(texts[is_train])
        blocks += [vectorizer.transform(texts), BASELINE_COUNT_SCALE * z_scores]
    features = sparse.hstack(blocks, format="csr")
    outcomes, costs = (
        Ridge(BASELINE_ALPHA).fit(features[is_train], pivot_branches(train, name, 0)).predict(features)
        for name in ("success", "cost")
    )
    keys = list(zip(*(nodes[name].to_numpy(object, na_value=None) for name in train.texts), strict=True))
    for price in prices:
        choices = dict(
            zip(keys, np.take(train.levels, (outcomes - price * costs).argmax(axis=1)).tolist(), strict=True)
        )
        yield lambda signals, choices=choices: choices[tuple(signals[name] for name in train.texts)]


def compare_with_baseline(trees):
    prices = make_value_gate_sweep(TreeEvidence(trees), PRICE_COUNT).settings
    baseline = Sweep(partial(fit_baseline, trees.nodes), prices)
    return compute_frontier(trees, gates={BASELINE: baseline}, setting_count=PRICE_COUNT)


def get_curve(frontier, *methods):
    return frontier.table.query("method in @methods").sort_values(["extra_cost", "outcome"])


def compute_apgr(frontier, method):
    "Compute the area under the fraction of the gain that `method` recovers, against the fraction of strong calls."
    curve = get_curve(frontier, method, "never", "always")
    return np.trapezoid(curve.gain / curve.gain.iloc[-1], curve.trigger_rate)


def measure_routellm(pattern, title, data, seed, cascade=False):
    table = pd.concat(map(pd.read_csv, sorted(data.glob(f"routellm/{pattern}"))), ignore_index=True)
    table.columns = table.columns.str.replace(WEAK, "Mixtral").str.replace(STRONG, "GPT-4")
    table = table.assign(task=shuffle_names(table.index, seed), environment=title)
    options = {"cascade": True, "text": ["prompt", "Mixtral_response"]} if cascade else {"text": "prompt"}
    frontier = compare_with_baseline(
        read_paired_results(table, levels=["Mixtral", "GPT-4"], level_costs=[0, 1], **options)
    )
    return {f"APGR, {method}": compute_apgr(frontier, method) for method in ("value_gate", BASELINE)}, frontier


def measure_routerarena(data, seed, reference="gemini-3-flash-preview"):
    table = pd.read_parquet(data / "routerarena.parquet", columns=["task", "level", "prompt", "score", "cost_usd"])
    table = keep_complete_tasks(table.dropna(subset="score"))
    table = table.assign(level=table.level.str.split("/").str[-1], task=shuffle_names(table.task, seed))
    trees = read_paired_results(table.assign(environment="RouterArena"), base_level=reference, text="prompt")
    frontier, reference_cost = compare_with_baseline(trees), trees.nodes.base_cost.mean()
    results = {f"accuracy of {reference}": get_curve(frontier, "never").outcome.item()}
    for method in ("value_gate", BASELINE, "random"):
        curve = get_curve(frontier, method)
        costs = 1 + curve.extra_cost / reference_cost
        results[f"accuracy at half its cost, {method}"] = np.interp(0.5, costs, curve.outcome)
        results[f"cost ratio at its accuracy, {method}"] = np.interp(0, curve.gain.cummax(), costs)
    return results, frontier


VOTE_SIZES, ADAPTIVE_SIZES, ADAPTIVE_CONFIDENCES = (3, 5, 9, 16, 32, 64), (8, 16, 64), (0.85, 0.95)
FIRST_SAMPLE_COUNT, ORDER_COUNT, MIN_VOTE_GAIN, VOTE_GAIN_FRACTION = 8, 8, 0.01, 0.8


def tally_votes(answers):
    "After each column of `answers`, find each row's leading sample, and the probability that its answer is the mode."
    rows, (leader, first, second) = np.arange(len(answers)), np.zeros((3, len(answers)), int)
    leaders, counts = [], []
    for index, answer in enumerate(answers.T):
        count = (answers[:, : index + 1] == answer[:, None]).sum(axis=1) * (answer >= 0)  # -1 is no answer
        second = np.where(answer == answers[rows, leader], second, np.maximum(second, np.minimum(count, first)))
        leader, first = np.where(count > first, index, leader), np.maximum(count, first)
        leaders.append(leader)
        counts.append((first, second))
    first, second = np.transpose(counts, (1, 2, 0))
    sizes = np.arange(1, answers.shape[1] + 2)
    return np.transpose(leaders), (1 - betainc(sizes[:, None], sizes, 0.5))[first, second]


def derive_vote_levels(samples, seed):
    """Derive paired results from the `samples` of one model.

    A decision follows one sample, and reads only that sample's length and whether it has an answer. A vote includes
    that sample, costs the further ones, and is averaged over `ORDER_COUNT` random orders of them.
    """
    rng, tasks = np.random.default_rng(seed), samples.task.unique()
    columns = pd.factorize(samples.answer)[0], samples.correct.to_numpy(float), samples.output_tokens.to_numpy(float)
    orders = [
        np.append(first, rng.permutation(rows[rows != first]))[: max(VOTE_SIZES)]
        for rows in samples.groupby("task", sort=False).indices.values()
        for first in rng.choice(rows, FIRST_SAMPLE_COUNT, replace=False).repeat(ORDER_COUNT)
    ]
    answers, correct, tokens = (column[np.array(orders)] for column in columns)
    (leaders, confidences), rows = tally_votes(answers), np.arange(len(orders))
    stops = {"one sample": 0} | {f"vote@{size}": size - 1 for size in VOTE_SIZES}
    for size, confidence in product(ADAPTIVE_SIZES, ADAPTIVE_CONFIDENCES):
        stops[f"adaptive@{size},{confidence}"] = np.minimum(
            (confidences < confidence).cumprod(axis=1).sum(axis=1), size - 1
        )
    keys = pd.MultiIndex.from_product([shuffle_names(tasks, seed), range(FIRST_SAMPLE_COUNT)], names=["task", "sample"])
    tables = []
    for level, stop in stops.items():
        cost = tokens.cumsum(axis=1)[rows, stop] - tokens[:, 0] * (level != "one sample")
        values = {"outcome": correct[rows, leaders[rows, stop]], "tokens": cost}
        values |= {"first_length": tokens[:, 0], "has_answer": answers[:, 0] >= 0}
        means = {name: column.reshape(-1, ORDER_COUNT).mean(axis=1) for name, column in values.items()}
        tables.append(pd.DataFrame(means, keys).assign(level=level).reset_index())
    return pd.concat(tables, ignore_index=True)


def measure_boinf(data, seed):
    ratios, is_reached, frontiers = [], [], {}
    for (dataset, model), samples in pd.read_parquet(data / "boinf.parquet").groupby(["dataset", "level"]):
        table = derive_vote_levels(samples, seed).assign(environment=dataset, backbone=model)
        outcomes = table.groupby("level").outcome.mean()
        if (gain := outcomes[f"vote@{max(VOTE_SIZES)}"] - outcomes["one sample"]) < MIN_VOTE_GAIN:
            continue
        read = partial(
            read_paired_results, base_level="one sample", cascade=True, signals=["first_length", "has_answer"]
        )
        frontiers[dataset, model] = compute_frontier(read(table), setting_count=20)
        fixed = compute_frontier(read(table[~table.level.str.startswith("adaptive")]), methods=[])
        costs, fixed_costs = (  # Row 0 is the sample's own value, which is defined even if the gain is not significant
            frontier.cells[0].resample_costs(VOTE_GAIN_FRACTION).iloc[0]
            for frontier in (frontiers[dataset, model], fixed)
        )
        ratios.append(costs[["value_gate", "random"]] / fixed_costs["random"])
        is_reached.append(get_curve(frontiers[dataset, model], "value_gate").gain.max() >= VOTE_GAIN_FRACTION * gain)
    log_ratios = np.log(pd.DataFrame(ratios))
    results = {"cells": len(ratios), **np.exp(log_ratios.mean(skipna=False)).add_prefix("token ratio, ")}
    results["cells where the gate reaches the gain"] = sum(is_reached)
    results |= np.exp(log_ratios[is_reached].mean(skipna=False)).add_prefix("token ratio in those, ").to_dict()
    return results, frontiers["gpqa_diamond", "gpt-oss-20b"]


def measure_small_cells(tables, cost_column, seed):
    "Compare the gate with the best random mixture in each of `tables`, whose cheapest level is the base level."
    rows, frontiers = [], []
    for table in tables:
        table = table.assign(task=shuffle_names(table.task, seed), environment=table.dataset)
        means = table.groupby("level")[["score", cost_column]].mean()
        columns = ["environment", "task", "level", "sample", "prompt", "score", cost_column]
        trees = read_paired_results(
            table[columns], {"cost": cost_column}, base_level=means[cost_column].idxmin(), text="prompt"
        )
        frontiers.append(compute_frontier(trees, setting_count=8))
        curve = get_curve(frontiers[-1], "value_gate")
        row = {"cells": 1, "points": len(curve), "points significantly better": (curve.over_random_low > 1e-9).sum()}
        row["points significantly worse"] = (curve.over_random_high < -1e-9).sum()
        row["cells with such a point"] = row["points significantly worse"] > 0
        if means.score[trees.levels[0]] == means.score.max():
            is_named = repr(fit_gate(trees)).startswith(f"Gate: always choose {trees.levels[0]}.")
            row |= {"cells whose cheapest level is best": 1, "gates that say so": is_named}
        rows.append(row)
    return pd.DataFrame(rows).sum().to_dict(), frontiers


def keep_complete_tasks(table):
    return table[table.groupby("task")["level"].transform("nunique") == table.level.nunique()]


def measure_tau2(data, seed):
    table = pd.read_parquet(data / "tau2.parquet").dropna(subset=["score", "cost_usd"])
    table = table[(table.dataset != "airline") | (table.level != "gemini-3-flash")]
    efforts = table[table.dataset.eq("telecom") & table.level.str.startswith("gpt-5.2@")]
    tables = [keep_complete_tasks(cell) for _, cell in table.groupby("dataset")]
    results, frontiers = measure_small_cells([*tables, efforts], "cost_usd", seed)
    return results, frontiers[2]


def measure_effort(data, seed):
    table = pd.read_parquet(data / "effort.parquet")
    table = table.assign(score=table.score.astype(float).fillna(table.correct.astype(float)))  # Each source has one
    table = table.dropna(subset=["score", "output_tokens", "effort"])
    cells = (keep_complete_tasks(cell.assign(level=cell.effort)) for _, cell in table.groupby(["dataset", "model"]))
    tables = [cell for cell in cells if cell.level.nunique() > 1 and cell.task.nunique() >= 10]
    results, frontiers = measure_small_cells(tables, "output_tokens", seed)
    return results, max(frontiers, key=lambda frontier: len(frontier.cells[0].cell.levels))


def measure_synthetic(data, seed, world_count=10):
    "Fit to new worlds of four levels, and compare the true net gain with that of the best decisions."
    test_nodes, costs, rows = simulate_levels(5000, seed=10**6).nodes, np.array(list(LEVEL_COSTS.values())), []
    rates = compute_success_rates(test_nodes).to_numpy()
    for world in range(world_count * seed, world_count * (seed + 1)):
        row = {}
        for task_count, price in product((500, 2000), (2e-5, 5e-5)):
            net_gains = rates - rates[:, :1] - price * costs
            policy = compute_gate_policy(fit_gate(simulate_levels(task_count, world), price=price), test_nodes)
            row[f"net gain / best, {task_count} tasks, price {price}"] = (policy * net_gains).sum() / net_gains.max(
                1
            ).sum()
        outcomes = np.random.default_rng(world).random((500, 4)) < 0.5
        table = pd.DataFrame(outcomes, columns=list("abcd")).join(test_nodes[["difficulty", "prompt"]])
        placebo = read_paired_results(table, levels=list("abcd"), level_costs=[1, 2, 4, 8], text="prompt")
        for goal in ({}, {"price": 1e-3}, {"budget": 0.25}):
            row[f"base level on a placebo, {goal}"] = repr(fit_gate(placebo, **goal)).startswith(
                "Gate: always choose a."
            )
        rows.append(row)
    return pd.DataFrame(rows).mean().to_dict(), None


def measure_speed(data, seed, task_count=1_000_000):
    "Time a decision on a long prompt, and a fit to a table of `task_count` rows with five levels and ten signals."
    table = pd.concat(map(pd.read_csv, sorted(data.glob("routellm/mmlu/*.csv"))), ignore_index=True)
    gate = fit_gate(table, levels=[WEAK, STRONG], level_costs=[0, 1], text="prompt", budget=0.5)
    decide = partial(gate.choose_level, {"prompt": " ".join(table.prompt[table.prompt.str.len() > 1000])[:2000]})
    results = {"decision on 2,000 characters, ms": min(timeit.repeat(decide, timer=time.process_time, number=100)) * 10}
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.random((task_count, 10))).add_prefix("x")
    table = table.assign(
        **{level: rng.random(task_count) < 0.5 + 0.1 * i * table[f"x{i}"] for i, level in enumerate("abcde")}
    )
    started = time.process_time()
    fit_gate(table, levels=list("abcde"), level_costs=[1, 2, 3, 4, 5], budget=0.3)
    results["fit to a million rows, s"] = time.process_time() - started
    return results | {"peak memory, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}, None


BENCHMARKS = {
    "mmlu": ("APGR 0.70", partial(measure_routellm, "mmlu/*.csv", "MMLU")),
    "gsm8k": ("APGR 0.63", partial(measure_routellm, "gsm8k*.csv", "GSM8K")),
    "gsm8k_cascade": ("APGR 0.70", partial(measure_routellm, "gsm8k*.csv", "GSM8K, cascade", cascade=True)),
    "routerarena": ("the reference's accuracy at half of its cost", measure_routerarena),
    "boinf": ("half of the tokens of the best mixture of fixed votes, for 80% of the gain", measure_boinf),
    "tau2": ("never significantly worse than the best mixture", measure_tau2),
    "effort": ("never significantly worse than the best mixture", measure_effort),
    "synthetic": ("90% of the best net gain, and the base level on a placebo", measure_synthetic),
    "speed": ("1 ms, 60 s and 2 GB", measure_speed),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", default=",".join(BENCHMARKS))
    parser.add_argument("--seeds", default="1,2,3")
    parser.add_argument("--figures", type=Path, help="the directory in which to draw the first seed's frontiers")
    arguments = parser.parse_args()
    seeds = list(map(int, arguments.seeds.split(",")))
    print("RouteLLM's routers, at APGR 0.603 on MMLU and 0.622 on GSM8K, were trained on other prompts: a harder task.")
    for name in arguments.only.split(","):
        target, measure = BENCHMARKS[name]
        results, frontiers = zip(*(measure(arguments.data, seed) for seed in seeds), strict=True)
        table = pd.DataFrame(results, [f"seed {seed}" for seed in seeds], dtype=float).T
        print(f"\n{name}. Target: {target}\n{table.assign(mean=table.mean(axis=1)).round(4).to_string()}", flush=True)
        if arguments.figures and isinstance(frontiers[0], Frontier):
            frontiers[0].plot().savefig(arguments.figures / f"routing_{name}.png", dpi=90, metadata={"Software": None})
