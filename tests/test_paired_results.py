"""Reading paired results: their forms, samples, gaps, cells and errors."""

import numpy as np
import pandas as pd
import pytest

from dial_nb import DialError, fit_gate, read_log, read_paired_results
from dial_nb.stats.trees import pivot_branches

LEVELS = ["small", "medium", "large"]


def make_long_table(task_count=60, sample_count=1, seed=0):
    "Results in which a level solves the tasks whose difficulty is below its skill, with noise."
    generator = np.random.default_rng(seed)
    index = pd.MultiIndex.from_product(
        [range(task_count), LEVELS, range(sample_count)], names=["task", "level", "sample"]
    )
    table = index.to_frame(index=False)
    difficulty, rank = generator.random(task_count)[table.task], table.level.map(LEVELS.index)
    return table.assign(
        task="t" + table.task.astype(str),
        outcome=1.0 * (difficulty + generator.normal(0, 0.15, len(table)) < 0.35 + 0.3 * rank),
        cost=generator.integers(5, 15, len(table)) * 3.0**rank,
        difficulty=difficulty,
        entropy=generator.random(len(table)),
    )


def make_wide_table(long_table):
    wide = long_table.pivot(
        index=["task", "sample", "difficulty"], columns="level", values=["outcome", "cost", "entropy"]
    )
    wide.columns = [level if name == "outcome" else f"{level}_{name}" for name, level in wide.columns]
    return wide.reset_index()


def tabulate_branches(trees, name):
    "The branches' column `name`, by task and seed, and by level."
    index = pd.MultiIndex.from_frame(trees.nodes[["task", "seed"]])
    return pd.DataFrame(pivot_branches(trees, name, np.nan), index, trees.levels).sort_index()[LEVELS]


@pytest.mark.parametrize("seed", range(3))
def test_routing_has_the_means_of_uneven_fractional_samples(seed):
    table = make_long_table(sample_count=3, seed=seed).sample(frac=0.6, random_state=seed)
    table["outcome"] *= table.entropy
    trees = read_paired_results(table, base_level="medium")
    means = table.pivot_table(["outcome", "cost"], "task", "level")
    is_used = means.outcome.medium.notna() & (means.outcome.count(axis=1) > 1)
    outcomes, costs = means.outcome[LEVELS][is_used], means.cost[LEVELS][is_used]
    assert trees.levels[0] == "medium"
    np.testing.assert_allclose(tabulate_branches(trees, "success"), outcomes)
    np.testing.assert_allclose(tabulate_branches(trees, "cost"), costs.sub(costs.medium, axis=0), atol=1e-12)
    assert f"large on {outcomes.large.isna().sum()}" in " ".join(trees.notes)


def test_a_cascade_pays_for_the_base_call_and_pairs_samples():
    table = make_long_table(sample_count=2)
    table = table[(table.level != "large") | (table["sample"] == 1)].assign(outcome=lambda rows: rows.cost % 7)
    trees = read_paired_results(table, base_level="small", cascade=True)
    expected = table.pivot(index=["task", "sample"], columns="level").bfill()
    np.testing.assert_array_equal(tabulate_branches(trees, "success"), expected.outcome[LEVELS])
    np.testing.assert_array_equal(tabulate_branches(trees, "cost"), expected.cost[LEVELS].assign(small=0))
    nodes = trees.nodes.sort_values(["task", "seed"])
    np.testing.assert_array_equal(nodes[["base_cost", "entropy"]], np.c_[expected.cost.small, expected.entropy.small])


def test_a_cascade_uses_the_mean_of_a_level_with_more_samples():
    rows = [("a", "small", 0, 0), ("a", "large", 0, 0), ("a", "large", 1, 1), ("a", "large", 2, 1)]
    table = pd.DataFrame(rows, columns=["task", "level", "sample", "outcome"]).assign(cost=1)
    assert read_paired_results(table, base_level="small", cascade=True).branches.success.tolist() == [0, 2 / 3]


@pytest.mark.parametrize("cascade", [False, True])
def test_long_wide_and_a_file_per_level_agree(tmp_path, cascade):
    table = make_long_table(sample_count=2)
    for level, rows in table.groupby("level"):
        rows.drop(columns="level").to_csv(tmp_path / f"{level}.csv", index=False)
    expected = read_paired_results(table, base_level="small", cascade=cascade)
    wide = read_paired_results(make_wide_table(table), levels=LEVELS, cascade=cascade)
    files = read_paired_results([tmp_path / f"{level}.csv" for level in LEVELS], cascade=cascade)
    for trees in (wide, files):
        assert trees.levels == LEVELS
        for name in ("success", "cost"):
            pd.testing.assert_frame_equal(tabulate_branches(trees, name), tabulate_branches(expected, name))
    assert files.features == expected.features == ["difficulty", "entropy"][: 1 + cascade]
    assert set(wide.features) == ({"difficulty", "small_entropy", "small_cost"} if cascade else {"difficulty"})


def test_a_spreadsheet_export_with_aliases_equals_the_clean_table(tmp_path):
    table = make_long_table().drop(columns="sample")
    names = {"task": "Question ID", "level": "Model", "outcome": "Correct", "cost": "Total Tokens"}
    text = table.assign(outcome=table.outcome.map({0: "FALSE", 1: "TRUE"})).rename(columns=names)
    (path := tmp_path / "results.csv").write_text(
        f"Results\n\n{text.to_csv(sep=';', decimal=',')}\nTotal;;;9\n", "utf-16"
    )
    trees, expected = (read_paired_results(source, base_level="small") for source in (path, table))
    pd.testing.assert_frame_equal(trees.nodes, expected.nodes)
    pd.testing.assert_frame_equal(trees.branches, expected.branches)


def test_costs_and_prices_follow_the_order_of_levels():
    table, levels = make_long_table(), ["large", "small", "medium"]
    fixed = read_paired_results(table, base_level="small", levels=levels, level_costs=[9, 1, 3])
    assert (tabulate_branches(fixed, "cost") == [0, 2, 8]).all(axis=None)
    priced = read_paired_results(table, base_level="small", levels=levels, token_prices=[9, 0, 3])
    expected = table.pivot(index="task", columns="level", values="cost")[LEVELS] * [0, 3, 9]
    np.testing.assert_array_equal(tabulate_branches(priced, "cost"), expected)


def test_unmatched_tasks_and_unscored_results_are_counted():
    table = make_long_table(10).query("not (task == 't0' and level == 'small') and (task != 't1' or level == 'small')")
    table = table.assign(outcome=table.outcome.mask((table.task == "t2") & (table.level == "large")))
    assert list(read_paired_results(table, base_level="small").notes[3:7]) == [
        "Left out 1 result without an outcome.",
        "Left out 1 task with no result at the base level.",
        "Left out 1 task with results only at the base level.",
        "Some levels have no result on some tasks: large on 1.",
    ]


@pytest.mark.parametrize(("column", "role"), [("dataset", "environment"), ("model", "backbone")])
def test_a_column_that_separates_equal_task_names_is_a_cell(column, role):
    table = pd.concat([make_long_table(seed=seed).assign(**{column: name}) for seed, name in enumerate("ab")])
    trees = read_paired_results(table, base_level="small")
    assert trees.nodes[role].value_counts().to_dict() == {"a": 60, "b": 60}
    selected = read_paired_results(table, base_level="small", **{role: "b"})
    pd.testing.assert_frame_equal(
        selected.branches, read_paired_results(make_long_table(seed=1), base_level="small").branches
    )
    with pytest.raises(DialError, match="2 cells"):
        fit_gate(trees)


def test_data_sets_with_distinct_tasks_are_one_cell_and_a_category_only_if_named():
    table = make_long_table().assign(dataset=lambda rows: np.where(rows.difficulty > 0.5, "proofs", "sums"))
    trees = read_paired_results(table, base_level="small")
    assert (len(trees.cell_names), trees.features) == (1, ["difficulty"])
    assert read_paired_results(table, base_level="small", signals="dataset").nodes.dataset.dtype == "category"
    assert len(read_paired_results(table, base_level="small", environment="sums").nodes) < 60


def test_rows_with_one_prompt_stay_in_one_group():
    table = pd.DataFrame({"prompt": ["a", "b", "a", None, None], "small": 0, "large": 1})
    nodes = read_paired_results(table, levels=["small", "large"], level_costs=[0, 1]).nodes
    assert (nodes.task.nunique(), pd.factorize(nodes.group)[0].tolist()) == (5, [0, 1, 0, 2, 3])


def set_cell(table, column, value):
    return table.assign(**{column: table[column].astype(object).mask(table.index == 4, value)})


ERRORS = {
    "'large' shares no scored task": (lambda t: t.assign(task=t.task.mask(t.level == "large", t.task + "x")), {}),
    "record 5, 'cost' is empty": (lambda t: set_cell(t, "cost", None), {}),
    "record 5, 'cost' is '-3'": (lambda t: set_cell(t, "cost", -3), {}),
    "record 5, 'outcome' is 'inf'": (lambda t: set_cell(t, "outcome", np.inf), {}),
    "record 5, 'outcome' is 'maybe'": (lambda t: set_cell(t, "outcome", "maybe"), {}),
    "record 5, 'level' is empty": (lambda t: set_cell(t, "level", ""), {}),
    "record 5, 'task' is empty": (lambda t: set_cell(t, "task", None), {}),
    "'medium' and 'Medium' differ only in letter case": (lambda t: set_cell(t, "level", "Medium"), {}),
    "Record 181 repeats the task, level and sample": (lambda t: pd.concat([t, t.head(1)]), {}),
    "differ in 'doc_id'": (lambda t: t.drop(columns="sample").assign(task="gsm8k", doc_id=t.task), {}),
    "have no cost": (lambda t: t.drop(columns="cost"), {}),
    "no outcome column": (lambda t: t.drop(columns="outcome"), {}),
    "no rows": (lambda t: t.head(0), {}),
    "got only 'small'": (lambda t: t[t.level == "small"], {}),
    "'small' has no result with an outcome": (lambda t: t.assign(outcome=t.outcome.mask(t.level == "small")), {}),
    "Did you mean 'small'": (lambda t: t, {"base_level": "Small"}),
    "levels small, medium, large. Name the one": (lambda t: t, {"base_level": None}),
    "repeats a level": (lambda t: t, {"levels": ["small", "small"]}),
    "a number for each of": (lambda t: t, {"level_costs": [1, 2, 3]}),
    "numbers from 0": (lambda t: t, {"levels": LEVELS, "level_costs": [1, -2, 3]}),
    "not both": (lambda t: t, {"levels": LEVELS, "level_costs": [1, 2, 3], "token_prices": [1, 2, 3]}),
    "Unknown column 'huge'": (make_wide_table, {"levels": ["small", "huge"]}),
    "Unknown column 'question'": (lambda t: t, {"text": "question"}),
    "Unknown role 'winner'": (lambda t: t, {"columns": {"winner": "level"}}),
}


@pytest.mark.parametrize("message", ERRORS)
def test_bad_input_gets_one_line_with_the_cause(message):
    modify, options = ERRORS[message]
    with pytest.raises(DialError, match=message) as error:
        read_paired_results(modify(make_long_table()), **{"base_level": "small"} | options)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("names", [{}, {"level": "model"}, {"level": "option", "outcome": "gain"}])
def test_several_levels_are_never_pooled(names):
    with pytest.raises(DialError, match=r"small, medium, large\. Name the one that runs by default with `base_level`"):
        fit_gate(make_long_table().rename(columns=names))


def test_a_log_with_a_difficulty_level_is_still_a_log():
    table = pd.DataFrame(
        {"episode": np.arange(40) // 2, "entropy": np.arange(40) % 7, "utility": np.arange(40) % 3 // 2}
    )
    assert read_log(table.assign(level=np.where(table.episode % 2, "easy", "hard"))).categories == ["level"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levels": ["small", "large"], "level_costs": "19"}, "`level_costs` must be a list"),
        ({"levels": ["small", "large"], "level_costs": {"small": 1, "large": 9}}, "`level_costs` must be a list"),
        ({"base_level": "small"}, "list those in `levels`"),
        ({}, "a column per level, pass `levels`"),
    ],
)
def test_a_wide_table_with_wrong_options_gets_the_right_ones(options, message):
    with pytest.raises(DialError, match=message):
        fit_gate(pd.DataFrame({"prompt": ["a", "b"], "small": [0, 1], "large": [1, 1]}), **options)


def test_a_numeric_signal_named_level_may_vary_along_an_episode():
    steps = pd.DataFrame({"episode": np.arange(60) // 4, "level": np.arange(60) % 3, "utility": np.arange(60) % 2})
    assert read_log(steps).signals == ["level"]


def test_notes_say_when_the_tokens_of_all_levels_have_one_price():
    table = pd.DataFrame({"task": [1, 1, 2, 2], "level": ["a", "b"] * 2, "outcome": [0, 1, 1, 1], "total_tokens": 9})
    for options, is_noted in (({}, True), ({"levels": ["a", "b"], "token_prices": [1, 10]}, False)):
        notes = " ".join(read_paired_results(table, base_level="a", **options).notes)
        assert ("one price for all levels" in notes) == is_noted
