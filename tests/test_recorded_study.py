"""The script that makes `data/trees` and `data/study`, and the figures of a study."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from scipy.spatial import ConvexHull
from scipy.stats import spearmanr

from dial_nb import DialError, fit_gate, load_run, load_trees, make_report, record_trees, run_study
from dial_nb.report.frontier import find_frontier, group_ties

ROOT = Path(__file__).parents[1]
with patch.object(sys, "path", [str(ROOT / "scripts"), *sys.path]):
    SCRIPT = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "record_study.py")))
CORRIDOR, METHODS = "dial_nb.envs.corridor:Corridor", "base_only,always_trigger,random"


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_cells_that_differ_in_optimizer_stay_apart_and_replay_reproducibly(tmp_path):
    for name, settings in {"paper": {}, "vote": {"optimizer": "vote@3"}}.items():
        cell, recording = SCRIPT.Cell(CORRIDOR, "", METHODS, 2, 3, settings), tmp_path / "recordings" / name
        sizes = {"explore": 2, "episodes": 3, "max_steps": 2}
        record_trees(recording, env=CORRIDOR, model="uniform", methods=METHODS, quiet=True, **sizes, **settings)
        SCRIPT.export_cell(cell, recording, tmp_path / "trees" / name)
        SCRIPT.replay_cell(cell, tmp_path / "trees" / name, tmp_path / "study" / name)
    run, expected_names = load_run(tmp_path / "study"), {CORRIDOR, f"{CORRIDOR}@vote"}
    assert set(run.episodes.environment) == set(load_trees(tmp_path / "trees").nodes.environment) == expected_names
    assert len(run.episodes) == 2 * (2 + 3 * 3) and run.traces.empty

    files = read_files(tmp_path)
    SCRIPT.replay_cell(cell, tmp_path / "trees" / name, tmp_path / "study" / name)
    with pytest.raises(DialError, match="has 5 of 6 trees"):
        SCRIPT.export_cell(cell._replace(episodes=4), recording, tmp_path / "trees" / name)
    assert read_files(tmp_path) == files
    assert not any(str(tmp_path).encode() in content for content in read_files(tmp_path / "study").values())


def test_the_data_directory_is_under_30_mb():
    assert sum(path.stat().st_size for path in (ROOT / "data").rglob("*") if path.is_file()) < 30e6


@pytest.mark.slow
def test_a_gate_does_not_depend_on_the_signals_of_other_environments():
    fever, apps = (ROOT / "data" / "study" / name for name in ("fever-135m", "apps-135m"))
    assert fit_gate(load_run(fever, apps), environment="fever") == fit_gate(fever)


def test_frontier_is_the_rising_upper_hull():
    for seed in range(20):
        x, success = np.random.default_rng(seed).random((2, 12))
        corners = [(2, success.max()), (2, -1), (x.min(), -1)]
        expected_indices = set(ConvexHull([*zip(x, success, strict=True), *corners]).vertices) & set(range(12))
        assert set(find_frontier(pd.DataFrame({"x": x, "success": success})).index) == expected_indices


def test_only_methods_with_equal_results_share_a_point():
    cell = pd.DataFrame({"method": list("abcde"), "x": [1, 1, 1, 10, 10.01], "success": [0.2, 0.2, 0.3, 0.2, 0.2]})
    assert ["".join(group.method) for group in group_ties(cell)] == ["ab", "de", "c"]


@pytest.mark.slow
def test_figure_8_of_one_cell_is_not_clipped():
    figure = make_report(ROOT / "data" / "demo")["figure08"].shown
    figure.draw_without_rendering()
    texts = [text for axes in figure.axes for text in (axes.title, axes.yaxis.label, *axes.get_xticklabels())]
    boxes = [text.get_window_extent() for text in texts if text.get_text()]
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "pooled_methods"),
    [
        ({}, ["explore", "random"]),  # random@0.5 has the same episodes, and must not count twice
        ({"explore_rate": 0.25}, ["explore", "random@0.25"]),
        ({"explore_rate": 0.9}, ["explore"]),
        ({"measure_gain": "explore"}, ["explore"]),
    ],
)
def test_correlations_use_the_random_method_that_matches_exploration(tmp_path, settings, pooled_methods):
    methods = "always_trigger,random@0.25,random,random@0.5"
    run = run_study(tmp_path, env="two_source", methods=methods, explore=10, episodes=10, quiet=True, **settings).run
    steps = run.steps.copy()
    triggers = steps[steps.method.isin(pooled_methods) & steps.triggered]
    row = make_report(run).data.correlations.set_index("signal").loc["token_entropy"]
    expected_rho = spearmanr(triggers.token_entropy, triggers.utility).statistic
    assert (row.n, row.spearman_rho) == (len(triggers), pytest.approx(expected_rho))
    assert run.steps.equals(steps)
