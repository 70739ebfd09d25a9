"""Exact evaluation on trees against brute force, evaluation of trials and runs, and the frontier."""

import json
import subprocess
import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dial_nb import DialError, Gate, Sweep, compute_frontier, diagnose, evaluate_gate, price_slider, run_study
from dial_nb.cli.main import main
from dial_nb.gate.tree_fit import fit_gates
from dial_nb.inference.curves import find_first_crossings
from dial_nb.runtime.gate import Term
from dial_nb.runtime.words import hash_words
from dial_nb.stats.labels import read_labelled_log
from dial_nb.stats.simulate import simulate_log, simulate_trial
from dial_nb.stats.simulate_trees import simulate_trees
from dial_nb.stats.trees import build_graph
from dial_nb.storage.trees import BRANCH_COLUMNS, ENDED, UNRECORDED, Trees

LEVELS = ["base", "vote", "think"]
ENTROPY_GATE = Gate({"entropy": Term(1.0, mean=0.5)}, 0.0)


def is_uncertain(signals):
    return signals["entropy"] > 0.5


def make_random_trees(seed, level_count=2, task_count=4, max_nodes=5):
    "Make graphs whose branches merge and skip steps, with their rows shuffled. Some nodes are unreachable."
    rng, nodes, branches = np.random.default_rng(seed), [], []
    for task in range(task_count):
        first, size = len(nodes), rng.integers(1, max_nodes + 1)
        steps = np.r_[0, np.sort(rng.integers(1, 5, size - 1))]
        for step in steps:
            for index, level in enumerate(LEVELS[:level_count]):
                later = first + np.flatnonzero(steps > step)
                successor = rng.choice(later) if len(later) and rng.random() < 0.75 else ENDED
                success = float(rng.random() < 0.3 + 0.2 * index) if successor == ENDED else np.nan
                branches.append((len(nodes), level, index * rng.uniform(50, 400), successor, success, success / 2, 0))
            nodes.append({"task": str(task), "step": step, "base_cost": rng.uniform(5, 30), "entropy": rng.random()})
    nodes, branches = pd.DataFrame(nodes), pd.DataFrame(branches, columns=BRANCH_COLUMNS)
    nodes = nodes.assign(environment="maze", backbone="org/Tiny-Instruct", seed=0, phase="explore", group=nodes.task)
    order = rng.permutation(len(nodes))
    new_rows = np.r_[np.argsort(order), UNRECORDED, ENDED]
    branches = branches.assign(node=new_rows[branches.node], successor=new_rows[branches.successor])
    return Trees(nodes.iloc[order].reset_index(drop=True), branches)


def list_paths(trees, node):
    "List every path from `node` to an ending as (decisions, success, cost)."
    paths = []
    for branch in trees.branches[trees.branches.node == node].itertuples():
        cost, decision = trees.nodes.base_cost[node] + branch.cost, (node, LEVELS.index(branch.level))
        tails = [([], branch.success, 0)] if branch.successor == ENDED else list_paths(trees, branch.successor)
        paths += [([decision, *decisions], success, cost + tail_cost) for decisions, success, tail_cost in tails]
    return paths


def list_root_paths(trees):
    return [list_paths(trees, root) for root in trees.nodes.index[trees.nodes.step == 0]]


def compute_expectation(paths, get_probabilities):
    return sum(
        np.prod([get_probabilities(node)[level] for node, level in decisions]) * np.array([success, cost])
        for decisions, success, cost in paths
    )


def compute_mean(root_paths, get_probabilities):
    return np.mean([compute_expectation(paths, get_probabilities) for paths in root_paths], axis=0)


def concatenate_cells(first, second):
    offset = len(first.nodes)
    successors = second.branches.successor.mask(second.branches.successor >= 0, second.branches.successor + offset)
    branches = second.branches.assign(node=second.branches.node + offset, successor=successors)
    nodes = pd.concat([first.nodes, second.nodes], ignore_index=True)
    return Trees(nodes, pd.concat([first.branches, branches], ignore_index=True))


def cut_branches(trees, is_cut):
    branches = trees.branches.copy()
    branches.loc[is_cut, ["successor", "success", "reward"]] = [UNRECORDED, np.nan, np.nan]
    return replace(trees, branches=branches)


@pytest.mark.parametrize("seed", range(8))
def test_gate_and_random_triggering_match_the_sum_over_all_paths(seed):
    trees = make_random_trees(seed)
    table, paths, entropy = (
        evaluate_gate(lambda signals: signals["entropy"], trees),
        list_root_paths(trees),
        trees.nodes.entropy,
    )
    base_cost = compute_mean(paths, lambda node: [1, 0])[1]
    rate = table.trigger_rate["random"]
    rates = {"gate": entropy, "never": 0 * entropy, "always": 0 * entropy + 1, "random": 0 * entropy + rate}
    for name, probabilities in rates.items():
        outcome, cost = compute_mean(paths, np.column_stack([1 - probabilities, probabilities]).__getitem__)
        assert table.loc[name, ["outcome", "extra_cost"]].tolist() == pytest.approx([outcome, cost - base_cost])
    assert table.extra_cost["random"] == pytest.approx(min(table.extra_cost["gate"], table.extra_cost["always"]))


@pytest.mark.parametrize(("seed", "level_count"), list(product(range(5), (2, 3))))
def test_clairvoyant_policy_takes_the_best_path_at_every_price(seed, level_count):
    trees = make_random_trees(seed, level_count)
    graph, root_paths = build_graph(trees), list_root_paths(trees)
    for price in (0, 1e-3, 5e-3):
        best = [max((success - price * cost, -cost, success) for _, success, cost in paths) for paths in root_paths]
        values, (_, negative_cost, success) = (
            graph.evaluate_policy(graph.solve_clairvoyant(price)),
            np.mean(best, axis=0),
        )
        assert [values.outcome.mean(), values.cost.mean()] == pytest.approx([success, -negative_cost])


@pytest.mark.parametrize("seed", range(4))
def test_gains_include_later_steps_under_a_stochastic_policy(seed):
    trees = make_random_trees(seed, level_count=3)
    policy = np.random.default_rng(seed).dirichlet(np.ones(3), len(trees.nodes))
    gains = build_graph(trees).compute_gains(policy)
    for node in trees.nodes.index:
        paths, values = list_paths(trees, node), []
        for row in np.eye(3):
            values.append(
                compute_expectation(paths, np.where((trees.nodes.index == node)[:, None], row, policy).__getitem__)
            )
        assert np.column_stack([gains.outcome[node], gains.cost[node]]) == pytest.approx(values - values[0])


@pytest.mark.parametrize("seed", range(3))
def test_random_baseline_of_three_levels_is_the_best_mixture_at_equal_cost(seed):
    from scipy.optimize import linprog

    trees = make_random_trees(seed, level_count=3, task_count=30, max_nodes=1)
    table = evaluate_gate(lambda signals: LEVELS[int(3 * signals["entropy"])], trees)
    means = trees.branches.groupby("level")[["success", "cost"]].mean()
    best = linprog(-means.success, A_eq=[means.cost, np.ones(3)], b_eq=[table.extra_cost["gate"], 1])
    assert table.outcome["random"] == pytest.approx(-best.fun)
    assert table.extra_cost["always"] == pytest.approx(means.cost.max())


@pytest.mark.parametrize("seed", range(6))
def test_bounds_of_incomplete_trees_contain_the_complete_values(seed):
    trees = make_random_trees(seed, task_count=12)
    incomplete = cut_branches(trees, np.random.default_rng(seed).random(len(trees.branches)) < 0.25)
    exact, bounded = (evaluate_gate(lambda signals: 0.5, source) for source in (trees, incomplete))
    row, expected = bounded.loc["gate"], exact.loc["gate"]
    assert (
        "clairvoyant" not in bounded.index and row.status == "bounded" and np.isnan([row.outcome, row.extra_cost]).all()
    )
    assert row.outcome_low <= row.outcome_min <= expected.outcome <= row.outcome_max <= row.outcome_high
    assert row.outcome_max - row.outcome_min == pytest.approx(1 - row.coverage)
    assert not row.extra_cost_min > expected.extra_cost and np.isnan(row.extra_cost_high)


def test_a_gate_that_stays_in_the_recorded_part_is_exact():
    trees = simulate_trees(50)
    is_cut = (trees.branches.level == "trigger") & (trees.nodes.entropy[trees.branches.node].to_numpy() <= 0.5)
    columns = ["outcome", "outcome_low", "extra_cost", "coverage", "status"]
    expected = evaluate_gate(is_uncertain, trees).loc["gate", columns].tolist()
    for incomplete in (cut_branches(trees, is_cut), replace(trees, branches=trees.branches[~is_cut])):
        assert evaluate_gate(is_uncertain, incomplete).loc["gate", columns].tolist() == expected


def test_intervals_treat_the_seeds_of_a_task_as_one_cluster():
    trees = simulate_trees(60)
    repeated = concatenate_cells(trees, replace(trees, nodes=trees.nodes.assign(seed=1)))
    table = evaluate_gate(ENTROPY_GATE, trees)
    pd.testing.assert_frame_equal(evaluate_gate(is_uncertain, repeated), table)
    graph = build_graph(trees)
    costs = graph.evaluate_policy([0, 1]).cost - graph.evaluate_policy([1, 0]).cost
    limits = stats.ttest_1samp(costs, 0).confidence_interval()
    assert table.loc["always", ["extra_cost_low", "extra_cost_high"]].tolist() == pytest.approx(list(limits))


def test_a_success_rate_of_zero_has_wilsons_interval():
    trees = simulate_trees(40)
    table = evaluate_gate(is_uncertain, replace(trees, branches=trees.branches.assign(success=0.0)))
    assert table.outcome_high["gate"] == pytest.approx(stats.binomtest(0, 40).proportion_ci(method="wilson").high)


def test_each_cell_is_evaluated_separately_and_can_be_selected_by_its_short_name():
    maze, simulated = make_random_trees(0), simulate_trees(20)
    trees = concatenate_cells(maze, simulated)
    table = evaluate_gate(ENTROPY_GATE, trees)
    pd.testing.assert_frame_equal(
        table.xs(simulated.cell_names[0], level=(1, 2)), evaluate_gate(ENTROPY_GATE, simulated)
    )
    pd.testing.assert_frame_equal(
        evaluate_gate(ENTROPY_GATE, trees, backbone="Tiny"), evaluate_gate(ENTROPY_GATE, maze)
    )
    assert trees.summarize_cells().levels.tolist() == ["base, vote", "base, trigger"]
    with pytest.raises(DialError, match="'noise', which has no values in maze"):
        evaluate_gate(lambda signals: signals["noise"] > 0.5, trees)
    with pytest.raises(DialError, match="2 cells"):
        price_slider(trees)


def test_a_column_that_is_added_after_an_evaluation_is_a_signal():
    trees = simulate_trees(20)
    expected = evaluate_gate(is_uncertain, trees)
    trees.nodes["mood"] = np.where(trees.nodes.entropy > 0.5, "unsure", None)
    pd.testing.assert_frame_equal(evaluate_gate(lambda signals: signals["mood"] is not None, trees), expected)


@pytest.mark.parametrize(
    ("gate", "options", "message"),
    [
        (Gate({"llm_length": Term(1.0)}, 0.0), {}, "'llm_length', which has no values.*entropy, noise"),
        (lambda signals: signals["success"], {}, "'success', which has no values"),
        (lambda signals: 1.5, {}, "a bool, a probability or the name of a level; got 1.5"),
        (lambda signals: float("nan"), {}, "got nan"),
        (lambda signals: None, {}, "got None"),
        (lambda signals: "triger", {}, "Did you mean 'trigger'"),
        (0.5, {}, "must be a Gate or a function"),
        (is_uncertain, {"outcome": "score"}, "Unknown outcome"),
        (is_uncertain, {"environment": "fever"}, "Unknown environment"),
        (is_uncertain, {"columns": {"gain": "x"}}, "does not apply to trees"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(gate, options, message):
    with pytest.raises(DialError, match=message):
        evaluate_gate(gate, simulate_trees(5), **options)


def test_a_function_gets_the_same_words_from_hashed_text_or_an_error():
    trees = simulate_trees(20)
    actions = pd.Series(np.where(trees.nodes.entropy > 0.5, "Put apple", "take apple")).mask(trees.nodes.entropy < 0.1)
    nodes = trees.nodes.assign(proposed_action=actions.map(hash_words, na_action="ignore"))
    hashed = replace(trees, nodes=nodes, cells=[trees.cells[0] | {"has_text": False}])
    for gate in (
        lambda row: "put" in (row["proposed_action"] or ""),
        lambda row: row["proposed_action"] == "Put apple",
    ):
        pd.testing.assert_frame_equal(evaluate_gate(gate, hashed), evaluate_gate(is_uncertain, trees))
    with pytest.raises(DialError, match="word hashes"):
        evaluate_gate(lambda row: (row["proposed_action"] or "").startswith("Put"), hashed)


def test_a_key_error_in_the_users_own_code_is_not_reported_as_a_missing_signal():
    with pytest.raises(KeyError, match="limit"):
        evaluate_gate(lambda signals: signals["entropy"] > {}["limit"], simulate_trees(5))


@pytest.mark.slow
def test_a_gate_of_three_levels_equals_its_choose_level():
    trees = make_random_trees(0, level_count=3, task_count=150, max_nodes=1)
    is_useful = trees.nodes.entropy[trees.branches.node].to_numpy() * 3 // 1 == trees.branches.level.map(LEVELS.index)
    trees = replace(trees, branches=trees.branches.assign(success=1.0 * is_useful))
    (gate,) = fit_gates(trees, [1e-5])
    table = evaluate_gate(gate, trees)
    pd.testing.assert_frame_equal(table, evaluate_gate(gate.choose_level, trees))
    assert table.outcome["gate"] > 0.9
    for two_level_gate in (ENTROPY_GATE, is_uncertain):
        with pytest.raises(DialError, match="base, vote, think"):
            evaluate_gate(two_level_gate, trees)


@pytest.mark.slow
def test_estimates_from_a_trial_contain_the_true_values():
    table = evaluate_gate(is_uncertain, simulate_trial(4_000, steps=2))
    assert table.index.tolist() == ["gate", "never", "always", "random"] and set(table.status) == {"estimated"}
    for name, pass_rate, step_cost in (("never", 0.7, 0), ("always", 0.85, 200), ("gate", 0.85, 125)):
        assert table.outcome[name] == pytest.approx(pass_rate**2, abs=0.04)
        assert table.extra_cost[name] == pytest.approx(step_cost * (1 + pass_rate), rel=0.06)
    assert table.extra_cost["random"] == pytest.approx(table.extra_cost["gate"], rel=2e-3)


@pytest.mark.slow
def test_a_runs_exploration_is_a_trial_of_its_evaluated_methods(tmp_path):
    options = {"env": "two_source", "methods": "random", "explore": 60, "episodes": 0, "quiet": True}
    run = run_study(tmp_path, **options).run
    table = evaluate_gate(lambda signals: 0.5, run, outcome="reward")
    assert table.outcome["gate"] == pytest.approx(run.episodes.reward.mean(), abs=0.1)
    assert table.status["always"] == "extrapolated" and table.outcome_low["always"] < table.outcome_high["always"]
    with pytest.raises(DialError, match="'reward', which has no values"):
        evaluate_gate(lambda signals: signals["reward"] > 0, run, outcome="reward")


def test_a_labelled_log_gives_the_mean_label_per_step():
    log = simulate_log(30, 0.5, rate=None)
    table = evaluate_gate(lambda signals: signals["entropy"] > 1, log)
    assert table.outcome["gate"] == pytest.approx((log.utility * (log.entropy > 1)).mean())
    assert table.outcome["random"] == pytest.approx(log.utility.mean() * (log.entropy > 1).mean())


def test_first_crossing_matches_interpolation_and_ignores_later_dips():
    costs, gains = np.array([[40.0, 0, 10, 20, 30]] * 3), np.array([[1.0, 0, 0.2, 0.6, 0.3]] * 3)
    crossings = find_first_crossings(costs, gains, np.array([0.5, 0.8, 0.0]))
    expected = [np.interp(0.5, [0.2, 0.6], [10, 20]), np.interp(0.8, [0.3, 1], [30, 40]), np.nan]
    assert crossings == pytest.approx(expected, nan_ok=True)


@pytest.mark.slow
def test_a_learner_that_memorises_its_training_tasks_gains_nothing():
    trees, training_sets = simulate_trees(100), []

    def fit_memorizing_gates(train, settings):
        training_sets.append(set(train.nodes.task))
        useful = set(train.nodes.noise[train.branches.node[train.branches.utility == 1]])
        return [lambda signals: signals["noise"] in useful]

    gates = {
        "first": Sweep(fit_memorizing_gates, [0]),
        "second": Sweep(fit_memorizing_gates, [0]),
        "fixed": fit_memorizing_gates(trees, None)[0],
    }
    table = compute_frontier(trees, [], gates).table.groupby("method").gain.max()
    assert table["first"] == 0 and table["fixed"] == pytest.approx(table["clairvoyant"])
    assert training_sets[1:6] == training_sets[6:] and {len(tasks) for tasks in training_sets[1:]} == {80}


@pytest.mark.slow
def test_frontier_lies_below_the_clairvoyant_curve_and_reaches_the_gain_for_less_than_random():
    frontier = compute_frontier(simulate_trees(300), ["value_gate", "dial"], setting_count=8)
    table, costs = frontier.table, frontier.estimate_cost_to_reach(0.8).set_index("method")
    bound = table[table.method == "clairvoyant"].sort_values("extra_cost")
    assert (table.outcome <= np.interp(table.extra_cost, bound.extra_cost, bound.outcome) + 1e-9).all()
    random = table[table.method == "random"]
    assert costs.extra_cost["random"] == pytest.approx(
        np.interp(0.8 * random.gain.max(), random.gain, random.extra_cost)
    )
    assert costs.extra_cost_high["value_gate"] < costs.extra_cost_low["random"] and costs.ratio["dial"] == 1
    axes = frontier.plot().axes[0]
    boxes = [text.get_window_extent() for text in axes.texts]
    assert {text.get_text() for text in axes.texts} == set(table.method)
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


@pytest.mark.slow
@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_frontier_without_a_gain_or_with_incomplete_trees_has_no_cost_to_reach():
    trees = simulate_trees(40)
    for source in (
        replace(trees, branches=trees.branches.assign(success=0.0)),
        cut_branches(trees, trees.branches.index % 9 == 1),
    ):
        frontier = compute_frontier(source, ["value_gate", "dial"], setting_count=3)
        assert frontier.estimate_cost_to_reach().extra_cost.isna().all()
        assert frontier._repr_png_().startswith(b"\x89PNG")


@pytest.mark.slow
def test_diagnosed_steps_occur_as_often_as_exploration_reaches_them():
    trees = simulate_trees(4_000)
    steps, reach = read_labelled_log(trees).steps, build_graph(trees).compute_reach([0.5, 0.5])
    assert steps.step.value_counts().sort_index().tolist() == pytest.approx(
        np.bincount(trees.nodes.step, reach), rel=0.02
    )
    assert steps.gain[steps.step == 2].tolist() == steps.utility[steps.step == 2].tolist()
    table = diagnose(trees.take(lambda table: table.task < 300)).table.set_index("signal")
    assert table.direction[["entropy", "noise"]].tolist() == ["positive", "unclear"]


@pytest.mark.slow
def test_slider_on_trees_gives_a_gate_between_its_stops():
    trees = simulate_trees(60)
    slider = price_slider(trees, stops=3)
    assert slider.gates[1.23e-4].price == 1.23e-4 and len(slider.gates) == len(slider.table) == 3
    assert slider.frontier.table.set_index("method").gain["always"] == evaluate_gate(is_uncertain, trees).gain["always"]
    assert "success per billed token" in slider.to_html() and "slider.gates[0].save" in slider.to_html()


@pytest.mark.slow
def test_command_prints_the_table_of_evaluate_gate_without_importing_a_learner(tmp_path, capsys):
    log = simulate_log(30, 0.5, rate=None)
    log.to_csv(tmp_path / "log.csv", index=False)
    ENTROPY_GATE.save(tmp_path / "gate.json")
    arguments = ["evaluate", str(tmp_path / "gate.json"), str(tmp_path / "log.csv")]
    assert main([*arguments, "--json"]) == 0
    records = json.loads(capsys.readouterr().out)
    assert [record["outcome"] for record in records] == pytest.approx(evaluate_gate(ENTROPY_GATE, log).outcome.tolist())
    program = "import sys; from dial_nb.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    output = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=True
    ).stdout
    assert "random triggering at equal cost" in output
    assert not {"sklearn", "matplotlib", "scipy.stats", "scipy.optimize", "statsmodels", "torch"} & set(output.split())
