"""Recording trees: their content, the order of expansion, resuming, and the stored format."""

import asyncio
import itertools
import json
import os
import signal
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from processes import build_run_command
from test_replay import STUDY, Doors, replay_trees

from dial_nb import DialError
from dial_nb.cli.main import main
from dial_nb.llm.scripted import ScriptedBackend
from dial_nb.rollout.agent import Agent
from dial_nb.rollout.episode import EpisodeRunner
from dial_nb.rollout.expansion import expand_tree
from dial_nb.rollout.optimizers import optimize_per_action
from dial_nb.storage import tree_tables
from dial_nb.storage.export import export_trees
from dial_nb.storage.recording import TreeShard
from dial_nb.storage.tree_tables import load_trees
from dial_nb.storage.trees import ENDED, UNRECORDED
from dial_nb.study.record_trees import plan_recording, record_trees

STORED_TREES = Path(__file__).parent / "stored" / "trees-1"  # Never regenerate these files.
SMALL_STUDY = STUDY | {"explore": 3, "episodes": 3, "methods": "catts"}


class LongDoors(Doors):
    max_steps = 6


class LiveDoors(Doors):
    deterministic = False


class FatalDoors(Doors):
    def start(self, task):
        directory = os.environ.get("FATAL_DIRECTORY")
        if directory and any(path.read_bytes().count(b"\n") > 3 for path in Path(directory).rglob("trees.jsonl")):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().start(task)


def assert_trees_equal(actual, expected):
    pd.testing.assert_frame_equal(actual.nodes, expected.nodes)
    pd.testing.assert_frame_equal(actual.branches, expected.branches)


def follow_decisions(tree, decisions):
    "Return the outcome and the billed tokens of the path on which step `i` triggers if `decisions[i]`."
    branch, token_count = {"successor": 0}, 0
    while "successor" in branch:
        node = tree["nodes"][branch["successor"]]
        branch = node["branches"]["search" if decisions[node["step"]] else "base"]
        token_count += node["usage"]["tokens"] + branch["usage"].get("tokens", 0)
    return branch["outcome"], token_count


@pytest.mark.parametrize("task", ["0", "1", "2"])
def test_every_path_of_a_tree_is_a_live_episode(task):
    runner = EpisodeRunner(Agent(Doors(), ScriptedBackend()), {"search": optimize_per_action})
    tree = asyncio.run(expand_tree([runner], task))
    assert len({node["id"] for node in tree["nodes"]}) == len(tree["nodes"])
    for decisions in itertools.product([0, 1], repeat=3):

        async def decide_step(step, decisions=decisions):
            return decisions[step.signals["step_count"]]

        record = asyncio.run(runner.run_episode(task, decide_step)).record
        outcome, token_count = follow_decisions(tree, decisions)
        assert outcome == {name: record[name] for name in outcome} and token_count == record["billed_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["0", "4"])
def test_the_constant_policies_and_exploration_are_expanded_first(task):
    runner = EpisodeRunner(Agent(LongDoors(), ScriptedBackend()), {"search": optimize_per_action})
    complete_tree = asyncio.run(expand_tree([runner], task))
    expected_ids = set()
    for trigger_probability in (0, 1, 0.5):
        branch = {"successor": 0}
        while "successor" in branch:
            expected_ids.add((node := complete_tree["nodes"][branch["successor"]])["id"])
            branch = node["branches"]["search" if node["draw"] < trigger_probability else "base"]
        tree = asyncio.run(expand_tree([runner], task, max_nodes=len(expected_ids)))
        assert {node["id"] for node in tree["nodes"]} == expected_ids
    assert len(expected_ids) < len(complete_tree["nodes"])


@pytest.mark.slow
def test_extension_gives_the_trees_of_one_recording(tmp_path, monkeypatch):
    expected = record_trees(tmp_path / "expected", **SMALL_STUDY | {"seeds": "0,1"}, quiet=True)
    monkeypatch.setattr(tree_tables, "BATCH_SIZE", 2)
    trees = record_trees(tmp_path / "a", **SMALL_STUDY | {"episodes": 1, "methods": "random"}, max_nodes=2, quiet=True)
    assert (trees.branches.successor == UNRECORDED).any() and trees.nodes.groupby("task").size().max() == 2
    assert trees.branches.success.notna().equals(trees.branches.successor == ENDED)
    for changes in ({"max_nodes": 2}, {}, {"seeds": "0,1"}):
        assert plan_recording(tmp_path / "a", **SMALL_STUDY | changes).cells.trees.sum() > 0
        trees = record_trees(tmp_path / "a", **SMALL_STUDY | changes, quiet=True)
        assert plan_recording(tmp_path / "a", **SMALL_STUDY | changes).cells.trees.sum() == 0
    assert_trees_equal(trees, expected)
    steps = (
        replay_trees(tmp_path / name, tmp_path / f"run-{name}", methods="catts").steps for name in ("a", "expected")
    )
    pd.testing.assert_frame_equal(*steps)

    contents = {path: path.read_bytes() for path in (tmp_path / "a").rglob("*.jsonl")}
    record_trees(tmp_path / "a", **SMALL_STUDY, max_nodes=2, quiet=True)
    assert contents == {path: path.read_bytes() for path in contents}
    with pytest.raises(DialError, match="horizon was 2, now 3"):
        record_trees(tmp_path / "a", **SMALL_STUDY | {"horizon": 3})


@pytest.mark.slow
def test_a_killed_recording_resumes(tmp_path):
    study, directory = SMALL_STUDY | {"env": "test_recording:FatalDoors", "concurrency": 1}, tmp_path / "killed"
    program, _, *options = build_run_command(directory, study)
    variables = os.environ | {"FATAL_DIRECTORY": str(directory), "PYTHONPATH": str(Path(__file__).parent)}
    assert subprocess.run([program, "record", *options], env=variables, check=False).returncode == -signal.SIGKILL
    (path,) = directory.rglob("trees.jsonl")
    path.write_bytes(path.read_bytes() + b'{"phase":"evalu')
    assert load_trees(directory).nodes.task.nunique() == 4
    expected = record_trees(tmp_path / "expected", **study, quiet=True)
    assert_trees_equal(record_trees(directory, **study, quiet=True), expected)
    assert len(list(TreeShard(path.parent).read_trees())) == 6


@pytest.mark.slow
def test_a_token_budget_stops_a_recording_and_the_command_resumes_it(tmp_path, capsys):
    command = ["record", *build_run_command(tmp_path / "a", SMALL_STUDY | {"concurrency": 1})[2:]]
    assert main([*command, "--budget-tokens=1"]) == 0
    assert "The budget is spent, with 6 trees remaining" in capsys.readouterr().err
    assert main([*command, "--dry-run"]) == 0 and "trees" in capsys.readouterr().out
    assert main(command) == 0 and "The trees are in" in capsys.readouterr().out
    assert_trees_equal(load_trees(tmp_path / "a"), record_trees(tmp_path / "b", **SMALL_STUDY, quiet=True))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": "test_recording:LiveDoors", "optimizer": "vote"}, "deterministic = False, so its episodes cannot"),
        ({"max_nodes": 0}, "Invalid max_nodes=0"),
        ({"max_nodes": 2.5}, "Invalid max_nodes=2.5"),
        ({"max_nodes": 10**6}, "from 1 to 10,000"),
    ],
)
def test_invalid_settings_are_refused_before_anything_is_written(tmp_path, changes, message):
    with pytest.raises(DialError, match=message):
        record_trees(tmp_path / "a", **SMALL_STUDY | changes)
    assert not (tmp_path / "a").exists()


def test_the_trees_of_format_1_load_completely():
    trees = load_trees(STORED_TREES)
    assert (len(trees.nodes), trees.nodes.base_cost.sum(), trees.branches.cost.sum()) == (23, 465, 4615)
    assert trees.branches.success.sum() == 8 and trees.nodes.phase.unique().tolist() == ["explore", "evaluate"]


@pytest.mark.slow
def test_the_trees_of_format_1_replay_and_export(tmp_path):
    episodes = replay_trees(STORED_TREES, tmp_path / "run").episodes
    assert (len(episodes), episodes.billed_tokens.sum()) == (10, 2600)
    export_trees(STORED_TREES, tmp_path / "copy", text=True)
    assert_trees_equal(load_trees(tmp_path / "copy"), load_trees(STORED_TREES))
    with pytest.raises(DialError, match="is not empty"):
        export_trees(STORED_TREES, tmp_path / "copy")


def make_cycle(text):
    tree = json.loads(text.splitlines()[0])
    tree["nodes"][0]["branches"]["base"] = {"usage": {}, "successor": 0}
    return f"{text}{json.dumps(tree)}\n"


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("trees.json", lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade dial-nb"),
        ("cell.json", lambda text: text.replace('"levels"', '"other"'), r"cell.json is corrupt \(recording.levels"),
        ("trees.jsonl", lambda text: text.replace('"draw"', '"other"', 1), r"line 1, is corrupt \(nodes.0.draw"),
        ("trees.jsonl", lambda text: "[\n" + text, "line 1, is corrupt"),
        ("trees.jsonl", lambda text: text.partition("\n")[2], "holds 6 of its 7 trees"),
        ("trees.jsonl", make_cycle, "line 8, is corrupt .* later successor"),
    ],
)
def test_a_corrupt_recording_raises_dial_error(tmp_path, name, corrupt, message):
    (path,) = STORED_TREES.copy(tmp_path / "trees").rglob(name)
    path.write_text(corrupt(path.read_text()))
    with pytest.raises(DialError, match=message):
        load_trees(tmp_path / "trees")
