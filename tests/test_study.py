"""Settings, task splits, resuming, limits and cost estimates."""

import inspect
import json
import pydoc
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from conftest import execute_test_study
from fake_server import FakeServer
from processes import assert_runs_equal
from proxy import Proxy

from dial_nb import DialError, plan_study, run_study
from dial_nb.cli.main import main
from dial_nb.envs.corridor import Corridor
from dial_nb.llm.usage import TokenCounter
from dial_nb.study import limits
from dial_nb.study.execution import lock_directory
from dial_nb.study.settings import SETTING_FIELDS, read_settings
from dial_nb.study.tasks import split_tasks

CORRIDOR = "dial_nb.envs.corridor:Corridor"


run_small_study = partial(execute_test_study, explore=12, episodes=6)


@pytest.mark.slow
def test_methods_share_evaluation_tasks_that_are_disjoint_from_exploration(tmp_path):
    run = run_small_study(
        tmp_path, env=Corridor, model="uniform", seeds="0,1", methods="base_only,random@0.25,dial@no_llm"
    )
    tasks = run.episodes.groupby(["method", "seed"]).task.agg(tuple)
    evaluated, explored = set(tasks.drop("explore")), set(tasks["explore"])
    assert len(tasks) == 8 and len(evaluated) == len(explored) == 1
    assert len({*evaluated.pop(), *explored.pop()}) == 18
    assert run.steps[["utility", "gain"]].notna().eq(run.steps.triggered, axis=0).all(axis=None)


def test_a_task_group_belongs_to_one_phase():
    class GroupedCorridor(Corridor):
        def group(self, task):
            return str(int(task) % 30)

    env = GroupedCorridor()
    explored, evaluated = split_tasks("subjects", env, 50, 200)
    assert len({*explored, *evaluated}) == 250 and len(set(map(env.group, explored))) == 10
    assert not set(map(env.group, explored)) & set(map(env.group, evaluated))
    with pytest.raises(DialError, match="leaves 200 to evaluate"):
        split_tasks("subjects", env, 50, 201)
    assert len({task for part in split_tasks("corridor", Corridor(), 170, 130) for task in part}) == 300


@pytest.mark.slow
def test_concurrency_does_not_change_a_run(tmp_path):
    settings = {"env": Corridor, "explore": 5, "episodes": 4, "max_steps": 3, "methods": "random,dial@no_llm"}
    with FakeServer("vllm") as server:
        runs = [
            run_small_study(tmp_path / str(count), base_url=server.url, concurrency=count, **settings)
            for count in (1, 32)
        ]
    assert_runs_equal(*runs)


@pytest.mark.slow
def test_an_extended_run_equals_an_uninterrupted_one(tmp_path):
    run_small_study(tmp_path / "extended", methods="base_only", explore=None, episodes=3)
    before = next(tmp_path.glob("extended/cells/*/seed-0/episodes.jsonl")).read_bytes()
    assert before.count(b"\n") == 3
    extended = run_small_study(tmp_path / "extended", seeds="0,1")
    assert_runs_equal(extended, run_small_study(tmp_path / "expected", seeds="0,1"))
    assert next(tmp_path.glob("extended/cells/*/seed-0/episodes.jsonl")).read_bytes().startswith(before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"horizon": 5}, "horizon was 3, now 5"),
        ({"explore": 20}, "explore was 12, now 20"),
        ({"max_steps": 4}, "max_steps was 8, now 4"),
        ({"options": {"p_i": 0.9}}, "p_i was 0.5, now 0.9"),
        ({"env": Corridor, "model": "uniform", "methods": "random"}, r"env was \['two_source'\]"),
    ],
)
@pytest.mark.slow
def test_resuming_with_other_settings_reports_the_difference(change, message, tmp_path):
    before = run_small_study(tmp_path)
    with pytest.raises(DialError, match=message):
        run_small_study(tmp_path, **change)
    assert_runs_equal(run_small_study(tmp_path), before)


def test_a_locked_or_unrelated_directory_is_not_modified(tmp_path):
    with lock_directory(tmp_path), pytest.raises(DialError, match="Another process"):
        run_small_study(tmp_path)
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(DialError, match="is not a run"):
        run_study(tmp_path, env="two_source")
    assert (tmp_path / "summary.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--env twexpres", "Did you mean 'twexpress'"),
        ("--env two_source --methods base_only,dail", "Did you mean 'dial'"),
        ("--env two_source --methods random@2", "a rate from 0 to 1"),
        ("--env two_source --methods base_only@1", "takes no value"),
        ("--env two_source --optimizer mcts", "Unknown optimizer"),
        ("--env two_source --scorer jury", "Unknown scorer"),
        ("--env two_source --seeds a", "Invalid --seeds a: input should be a valid integer"),
        ("--env two_source --explore 0", "dial learns from exploration, which --explore 0 disables"),
        ("--env two_source --option alpha", "KEY=VALUE"),
        ("--env two_source --option two_sorce.alpha=1", "Did you mean 'two_source'"),
        ("--env two_source --data nowhere", "does not exist"),
        ("--env two_source --frobnicate", "unrecognized arguments"),
        ("--profile fast", "Unknown profile"),
        ("--profile wrong", "In [wrong] of settings.ini: Invalid horizon='three': input should be a valid integer"),
        ("--profile misspelt", "Did you mean 'episodes'"),
        ("", "--env"),
        (f"--env {CORRIDOR} --model uniform --episodes 300", "leaves 250 to evaluate"),
        (f"--env {CORRIDOR} --model ./no/such/directory", "Cannot load the model"),
        (f"--env {CORRIDOR} --base-url localhost:8000", "must look like http://"),
        (f"--env {CORRIDOR} --base-url CLOSED", "cannot be reached"),
    ],
)
@pytest.mark.slow
def test_invalid_input_prints_one_line_and_writes_nothing(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("settings.ini").write_text("[wrong]\nhorizon = three\n[misspelt]\nepisods = 3\n")
    with FakeServer() as server:
        options = options.replace("CLOSED", server.url)
    assert main(["run", "--out", "out", *options.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not Path("out").exists()


def test_settings_accept_text_and_python_values():
    from_text = read_settings(
        env=f"Two_Source,\n{CORRIDOR}", seeds="2, 0,2", temperature="0.7", threshold="CV", api="Chat", cache="~/c"
    )
    from_python = read_settings(
        env=["two_source", Corridor], seeds=np.array([2, 0]), temperature=np.float32(0.7), api="chat", cache=Path("~/c")
    )
    assert from_text == from_python
    assert (from_python.env, from_python.seeds) == (("two_source", CORRIDOR), (2, 0))
    assert (from_python.temperature, from_python.cache) == (0.7, Path.home() / "c")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"episodes": -1}, "Invalid episodes=-1: input should be greater than or equal to 0."),
        ({"episodes": True}, "Invalid episodes=True: input should be a valid integer"),
        ({"episodes": 2.5}, "Invalid episodes=2.5: input should be a valid integer"),
        ({"price": float("inf")}, "Invalid price=inf: input should be a finite number."),
        ({"threshold": "nan"}, "Invalid threshold='nan': input should be 'cv', or input should be"),
        ({"methods": " ,"}, "Invalid methods=' ,': value should have at least 1 item"),
        ({"seeds": np.arange(-1, 99)}, "Invalid seeds=array([-1, 0, 1,"),
        ({"scorer": lambda state: 0}, "defined at the top level."),
        ({"api_key": "secret"}, "Unknown setting 'api_key'."),
        ({"optimizer": "escalate"}, "optimizer='escalate' requires `larger_model`."),
    ],
)
def test_an_invalid_setting_is_named_in_one_line(settings, message):
    with pytest.raises(DialError) as error:
        read_settings(env="two_source", **settings)
    (line,) = str(error.value).splitlines()
    assert message in line and "secret" not in line


def test_the_fixed_settings_are_those_of_a_stored_run():
    stored = json.loads((Path(__file__).parent / "stored/format-1/run/run.json").read_text())["settings"]
    fixed = read_settings(env="two_source").get_fixed_settings()
    assert fixed.pop("max_reply_tokens") == 2048  # Not in format 1
    assert stored.keys() - fixed.keys() == {"env", "model", "methods", "seeds", "explore", "episodes"}
    assert json.dumps(fixed, sort_keys=True) == json.dumps({name: stored[name] for name in fixed}, sort_keys=True)


@pytest.mark.parametrize("function", [run_study, plan_study])
def test_help_shows_every_setting_with_its_description_and_default(function):
    text, parameters = " ".join(pydoc.render_doc(function).split()), inspect.signature(function).parameters
    for name, field in SETTING_FIELDS.items():
        assert f"{name}: {field.description} Default: {parameters[name].default!r}." in text
    assert (parameters["episodes"].default, parameters["base_url"].default) == (50, None)


@pytest.mark.slow
def test_top_level_help_does_not_import_pydantic():
    script = "import sys; from dial_nb.cli.main import main; main([]); assert 'pydantic' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)


def test_a_profile_accepts_common_ini_variants(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (
        '[DEFAULT]\nlib_name = x\n[Demo]\r\nMax-Steps: 7 ; short\r\nmethods = Base_Only,\r\n  dial\r\nmodel = "a/B"\r\n'
    )
    Path("settings.ini").write_text(text, encoding="utf-8-sig")
    settings = read_settings("demo", episodes=3)
    assert (settings.methods, settings.model, settings.episodes) == (("base_only", "dial"), ("a/B",), 3)
    assert settings.get_environment_options("twexpress").items() >= {"game": "twc", "max_steps": 7}.items()


@pytest.mark.slow
def test_a_missing_extra_names_its_install_command(tmp_path):
    script = f"""
import sys
class NoTorch:
    def find_spec(self, name, *rest):
        if name == "torch":
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, NoTorch())
from dial_nb.cli.main import main
assert main(["run", "--env", "two_source", "--episodes", "3", "--quiet", "--out", "a"]) == 0
sys.exit(main(["run", "--env", "{CORRIDOR}", "--out", "b"]))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2 and 'pip install ".[embedded]"' in result.stderr


@pytest.mark.slow
def test_a_token_budget_stops_a_study_that_then_resumes(tmp_path, monkeypatch):
    settings = {"env": "two_source", "explore": 12, "episodes": 6, "quiet": True}
    expected = run_study(tmp_path / "expected", **settings).run
    counters, stop_count = [], 0
    monkeypatch.setattr(limits, "TokenCounter", lambda limit: counters.append(TokenCounter(limit)) or counters[-1])
    while (
        results := run_study(tmp_path / "resumed", budget_tokens=100, concurrency=1, **settings)
    ).remaining_episode_count:
        assert results.remaining_episode_count + len(results.run.episodes) == len(expected.episodes)
        assert "budget is spent" in repr(results)
        assert counters[-1].token_count == counters[-1].request_count == 100  # Each call is one token
        stop_count += 1
    assert stop_count >= 2
    assert_runs_equal(results.run, expected)


@pytest.mark.slow
def test_a_time_budget_stops_a_study_that_waits_for_its_server(tmp_path):
    settings = {"env": Corridor, "methods": "base_only", "episodes": 2, "quiet": True}
    with FakeServer() as model, Proxy(model.url) as server:
        server.fault = lambda request_index, body: time.sleep(0.5) if "ello" not in str(body) and body else None
        assert run_study(tmp_path, base_url=server.url, budget_hours=1e-5, **settings).remaining_episode_count == 2
        server.fault = lambda request_index, body: None
        assert len(run_study(tmp_path, base_url=server.url, budget_hours=1, **settings).run.episodes) == 2


@pytest.mark.slow
def test_an_estimate_counts_remaining_episodes_and_approximates_calls(tmp_path):
    settings = {"env": "two_source", "seeds": "0,1", "explore": 40, "episodes": 30}
    (estimate,) = plan_study(tmp_path / "run", **settings).cells.itertuples()
    assert not (tmp_path / "run").exists()
    episodes = run_small_study(tmp_path / "run", **settings).episodes
    assert estimate.episodes == len(episodes)
    assert estimate.calls == pytest.approx(episodes.billed_samples.sum(), rel=0.15)
    assert plan_study(tmp_path / "run", **settings | {"episodes": 31}).cells.episodes.tolist() == [2 * 4]


@pytest.mark.slow
def test_a_dry_run_of_the_paper_profile_loads_no_model(tmp_path):
    script = """
import sys
from dial_nb.cli.main import main
assert main(["run", "--profile", "paper", "--dry-run"]) == 0
assert not {"torch", "transformers", "openai", "jsonschema"} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Cells: 18. Seeds: 0, 1, 2." in result.stdout and not list(tmp_path.iterdir())
