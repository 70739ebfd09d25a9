"""A replay of recorded trees equals the live run, or says what it lacks."""

import gzip
import json
from dataclasses import replace

import pandas as pd
import pytest
from conftest import execute_test_study
from fake_server import FakeServer

from dial_nb import DialError, Gate, load_run, make_report, plan_study, run_study
from dial_nb.core.seeds import draw_uniform
from dial_nb.envs.core import Environment, State
from dial_nb.methods import Method
from dial_nb.stats.coverage import compute_coverage
from dial_nb.stats.summary import summarize_run
from dial_nb.storage.export import export_trees
from dial_nb.study.execution import execute_blocking
from dial_nb.study.record_trees import record_trees
from dial_nb.study.tree_settings import read_replay_settings

pytestmark = pytest.mark.slow
STUDY = {"env": "test_replay:Doors", "model": "uniform", "explore": 12, "episodes": 4, "rollouts": 2, "horizon": 2}
FREE_METHODS = "base_only,always_trigger,random@0.3,cats,seag,corefine,s1_budget,s1_budget@60,dial@no_llm"


class Doors(Environment):
    "Three doors in each of three rooms. Each door has a reward, and some end the episode."

    max_steps = 3

    def tasks(self):
        return [str(index) for index in range(60)]

    def group(self, task):
        return f"secret{int(task) // 2}"

    def start(self, task):
        return State(f"Find treasure {task}.", ("red", "green", "blue"), signals={"luck": draw_uniform(task)})

    def advance(self, state, action):
        luck = draw_uniform(state.task, state.history, action)
        reward = state.reward + round(luck, 1)
        fields = {"reward": reward, "done": luck < 0.2, "success": reward > 1.5, "signals": {"luck": luck}}
        return replace(state, observation=f"Treasure room {luck:.1f}.", metrics={"rooms": len(state.history)}, **fields)


class Lookup(Environment):
    "Free replies and tool calls. The answer is right after an odd number of calls."

    max_steps = 3
    tools = ({"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}},)

    def tasks(self):
        return [str(index) for index in range(30)]

    def start(self, task):
        return State(f"Question {task}")

    def call_tool(self, name, arguments):
        return f"Found {arguments}"

    def advance(self, state, action):
        is_right = len(state.history) % 2 == 1 and bool(action)
        return State("", reward=float(is_right), done=True, success=is_right)


def write_lookup_reply(body, index):
    draw = draw_uniform(body["messages"], body.get("temperature"), body.get("seed"), index)
    if draw < 0.5:
        return {"content": f"Looking {draw:.1f}", "reasoning": "Let me see", "tool_calls": [("look", {"page": 1})]}
    return "word " * (12 if draw > 0.9 else 1)


class Resample(Method):
    "Learns from new samples at revisited steps, and reads every part of a step."

    async def measure_step(self, step):
        (sample,) = await step.agent.sample(step.node, "resample", 1.0, range(1), step.bill)
        state = step.node.state
        parts = sample.action, step.text, step.prompt[:3], step.base.reply.text, state.observation, state.actions
        return draw_uniform(*parts, state.history, state.reward, dict(state.signals), step.index)

    async def prepare(self, exploration):
        self.threshold = pd.Series([await self.measure_step(step) for step in await exploration.revisit()]).median()

    async def decide(self, step):
        step.signals["measured"] = await self.measure_step(step)
        return step.signals["measured"] > self.threshold


class ReadsObservation(Method):
    def decide(self, step):
        return "room" in step.node.state.observation


class LooksAhead(Method):
    async def decide(self, step):
        return (await step.agent.advance(step.node, step.base.action)).state.done


def replay_trees(trees_directory, output_directory, **settings):
    "Replay without writing result files, and return the stored run."
    (replay,) = read_replay_settings(trees_directory, **settings)
    execute_blocking(replay, output_directory, quiet=True)
    return load_run(output_directory)


def assert_replay_equals(replayed, live, has_text=True):
    ignored_columns = [] if has_text else ["group"]
    for name in ("episodes", "steps", "traces")[: 2 + has_text]:
        actual, expected = (getattr(run, name).drop(columns=ignored_columns) for run in (replayed, live))
        pd.testing.assert_frame_equal(actual, expected, check_exact=True, check_like=True)
    columns = ["method", "billed_tokens", "notes"]
    pd.testing.assert_frame_equal(replayed.preparations[columns], live.preparations[columns])
    if has_text:
        gates = ([Gate.load(path) for path in run.preparations.gate.dropna()] for run in (replayed, live))
        assert next(gates) == next(gates)


@pytest.fixture(scope="module")
def trees_directory(tmp_path_factory):
    record_trees(directory := tmp_path_factory.mktemp("trees"), **STUDY, methods="base_only", quiet=True)
    return directory


def test_every_method_replays_exactly_on_a_neural_network(tmp_path):
    from test_revisions import save_model

    save_model(tmp_path / "model", seed=0)
    built_in_methods = f"{FREE_METHODS},dial,dial@pool,dial@probe,dial@online,catts,auq,value_gate"
    study = STUDY | {"model": tmp_path / "model", "cache": tmp_path / "cache", "precision": "float32", "device": "cpu"}
    study |= {"methods": f"{built_in_methods},test_replay:Resample", "context": 1024}
    record_trees(tmp_path / "trees", **study, quiet=True)
    live = execute_test_study(tmp_path / "live", **study)
    assert live.steps.changed.nunique() == 2 and live.episodes.success.nunique() == 2
    assert_replay_equals(replay_trees(tmp_path / "trees", tmp_path / "replay"), live)

    export_trees(tmp_path / "trees", tmp_path / "shared")
    live = execute_test_study(tmp_path / "live-built-in", **study | {"methods": built_in_methods})
    replayed = replay_trees(tmp_path / "shared", tmp_path / "replay-shared", methods=built_in_methods)
    assert_replay_equals(replayed, live, has_text=False)
    for path in filter(lambda path: path.is_file(), (tmp_path / "shared").rglob("*")):
        content = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).lower()
        assert not any(word in content for word in (b"treasure", b"secret", b"green"))
    with pytest.raises(DialError, match="Cannot replay dial: it reads features that a model generates"):
        replay_trees(tmp_path / "trees", tmp_path / "other-exploration", methods="dial", explore=8)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "sequences", "methods": "always_trigger,random", "seeds": "3,1", "base_temperature": 1},
        {"optimizer": "vote@3", "methods": "random", "measure_gain": "explore"},
        {"methods": "random,dial@h1+no_llm"},
    ],
)
def test_other_optimizers_and_levels_replay_exactly(tmp_path, settings):
    study = STUDY | {"explore": 4} | settings
    record_trees(tmp_path / "trees", **study, quiet=True)
    assert_replay_equals(
        replay_trees(tmp_path / "trees", tmp_path / "replay"), execute_test_study(tmp_path / "live", **study)
    )


def test_tool_calls_and_truncated_replies_replay_exactly_before_and_after_raising_the_limit(tmp_path):
    study = {"env": "test_replay:Lookup", "optimizer": "vote@3", "explore": 3, "episodes": 3}
    study |= {"methods": "always_trigger,test_replay:Resample", "cache": tmp_path / "cache"}
    with FakeServer(write_reply=write_lookup_reply) as server:
        for limit in (10, 20):
            settings = study | {"base_url": server.url, "max_reply_tokens": limit}
            record_trees(tmp_path / "trees", **settings, quiet=True)
            live = execute_test_study(tmp_path / f"live-{limit}", **settings)
            assert live.episodes.truncated_replies.any() == (limit == 10) and "look" in set(live.steps.tool)
            assert_replay_equals(replay_trees(tmp_path / "trees", tmp_path / f"replay-{limit}"), live)


def test_a_replay_may_change_the_fitting_settings_and_use_fewer_tasks(trees_directory, tmp_path):
    changes = {"methods": "dial,random", "explore": 8, "episodes": 2, "explore_rate": 0.7, "explore_plan": "focused"}
    live = execute_test_study(tmp_path / "live", **STUDY | changes)
    assert plan_study(replay=trees_directory, **changes).cells.episodes.tolist() == [12]
    assert_replay_equals(replay_trees(trees_directory, tmp_path / "replay", **changes), live)
    assert plan_study(tmp_path / "replay", replay=trees_directory, **changes).cells.episodes.tolist() == [0]
    with pytest.raises(DialError, match="source was trees, now live"):
        execute_test_study(tmp_path / "replay", **STUDY | changes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"methods": "catts"}, "Cannot replay catts: it reads additional model replies.* record with methods='catts'"),
        ({"methods": "dial@probe"}, "Cannot replay dial@probe: it reads hidden states"),
        ({"methods": "dial@h5"}, "Cannot replay dial@h5: it triggers per_action@h5"),
        ({"methods": "test_replay:LooksAhead"}, "Cannot replay test_replay:LooksAhead: it reads the environment"),
        ({"episodes": 5}, "has trees for 4 tasks to evaluate, too few for episodes=5"),
        ({"seeds": 1}, "no trees for seed 1"),
        ({"env": "fever"}, "no trees for env='fever'. It has: test_replay:Doors × uniform"),
        ({"horizon": 3}, "recorded with horizon=2, and cannot be replayed with horizon=3"),
        ({"max_steps": 2}, "recorded with max_steps=3"),
        ({"optimizer": "vote@8"}, "recorded with optimizer='per_action'"),
    ],
)
def test_what_was_not_recorded_is_refused_by_name(trees_directory, tmp_path, settings, message):
    with pytest.raises(DialError, match=message):
        replay_trees(trees_directory, tmp_path, **settings)


def test_a_method_that_reads_text_needs_trees_with_text(trees_directory, tmp_path):
    run = replay_trees(trees_directory, tmp_path / "a", methods=[ReadsObservation], explore=0)
    assert (run.steps.triggered == (run.steps.step > 0)).all()
    export_trees(trees_directory, tmp_path / "shared")
    with pytest.raises(DialError, match="Cannot replay test_replay:ReadsObservation: it reads the benchmark's text"):
        replay_trees(tmp_path / "shared", tmp_path / "b", methods=[ReadsObservation])


def test_an_episode_that_leaves_its_tree_is_stored_and_bounded(tmp_path):
    study = STUDY | {"methods": "base_only,always_trigger,random", "episodes": 12, "explore": 6}
    record_trees(tmp_path / "trees", **study, max_nodes=3, quiet=True)
    results = run_study(tmp_path / "replay", replay=tmp_path / "trees", quiet=True)
    live, replayed = execute_test_study(tmp_path / "live", **study), results.run

    is_known = replayed.episodes.success.notna()
    assert len(replayed.episodes) == len(live.episodes) and replayed.episodes.reward.notna().equals(is_known)
    assert replayed.episodes.reward[is_known].equals(live.episodes.reward[is_known])
    bounds, exact = results.coverage.set_index("method"), compute_coverage(live).set_index("method")
    assert bounds.coverage.base_only == 1 and 0 < bounds.coverage.random < 1
    assert exact.success_min.between(bounds.success_min, bounds.success_max).all()
    assert (bounds.success_max - bounds.success_min).tolist() == pytest.approx(1 - bounds.coverage)
    assert (bounds.billed_tokens_min <= exact.billed_tokens_min).all()
    pd.testing.assert_frame_equal(results.table, summarize_run(live).head(1))
    assert "random in test_replay:Doors × uniform has a coverage of" in str(results)
    assert (tmp_path / "replay" / "coverage.csv").exists() and make_report(replayed).source


def test_several_recordings_replay_into_subdirectories(trees_directory, tmp_path):
    export_trees(trees_directory, tmp_path / "all" / "doors")
    record_trees(tmp_path / "all" / "toy", env="two_source", max_steps=2, methods="random", episodes=2, quiet=True)
    replays = read_replay_settings(tmp_path / "all", env="two_source")
    assert [replay.replay.name for replay in replays] == ["toy"]
    results = run_study(tmp_path / "runs", replay=tmp_path / "all", methods="base_only", quiet=True)
    assert results.table.episodes.tolist() == [4, 2]
    assert json.loads((tmp_path / "runs" / "toy" / "run.json").read_text())["settings"]["episodes"] == 2
