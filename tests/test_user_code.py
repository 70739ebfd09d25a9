"""Exceptions and NumPy or pandas values from user code, and the signals that a run stores."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fake_server import FakeServer

from dial_nb import DialError, Gate, load_run, run_study
from dial_nb.core.seeds import derive_seed
from dial_nb.core.signals import UNIVERSAL_SIGNALS
from dial_nb.envs import Environment, Form, State, make
from dial_nb.methods import Method

SETTINGS = {"model": "uniform", "explore": 3, "episodes": 2, "rollouts": 1, "horizon": 1, "quiet": True}


class PlainGame:
    actions, max_steps = ("left", "right"), 2

    def reset(self, seed):
        assert type(seed) is int
        return f"Level {seed}."

    def step(self, action):
        return action, float(action == "left"), False


class SubclassGame(Environment):
    max_steps = 2

    def tasks(self):
        return [str(index) for index in range(12)]

    def start(self, task):
        return State(task, ("left", "right"))

    def advance(self, state, action):
        return State(action, state.actions, reward=state.reward + (action == "left"))


class NumpyGame(SubclassGame):
    max_steps, show_actions = np.int64(2), np.False_

    def tasks(self):
        return np.array(super().tasks())

    def group(self, task):
        return np.int64(task)

    def score(self, state):
        return np.array(state.reward, dtype=np.float32)

    def is_finish(self, action):
        return np.False_

    def advance(self, state, action):
        reward = np.float32(state.reward + (action == "left"))
        signals = pd.Series({"depth": 1, "width": None}, dtype="Int64")
        return State(action, np.array(state.actions), reward=reward, done=np.False_, signals=signals)


class BlockMethod(Method):
    refit_every = np.int64(1)

    def prepare(self, exploration):
        exploration.bill.tokens += np.int64(1)

    def decide(self, step):
        return np.array([True])


def score_state(state):
    return np.bool_(state.reward)


def compute_features(text):
    return pd.Series({"length": len(text), "absent": None}, dtype="Int64")


def raise_error(*arguments):
    raise ValueError("first\nsecond")


@pytest.mark.parametrize(
    "tasks",
    [
        range(50, 53),
        np.arange(50, 53),
        np.arange(50, 53, dtype=np.uint8),
        np.arange(50.0, 53.0),
        set(np.arange(50, 53)),
        [np.array(seed) for seed in range(50, 53)],
        pd.Series([50, 51, 52], dtype="Int64"),
        pd.RangeIndex(50, 53),
    ],
)
def test_any_integer_type_is_a_seed(tasks):
    env = make(type("Game", (PlainGame,), {"tasks": tasks}))
    assert {task: env.reset(task).observation for task in env.tasks()} == {
        str(seed): f"Level {seed}." for seed in range(50, 53)
    }


def test_the_rows_of_a_dataframe_are_tasks():
    members = {"tasks": pd.DataFrame({"question": ["a", "b"]}), "reset": lambda self, task: task["question"]}
    env = make(type("Game", (PlainGame,), members))
    assert [env.reset(task).observation for task in env.tasks()] == ["a", "b"]


@pytest.mark.slow
def test_numpy_and_pandas_values_give_the_results_of_python_values(tmp_path):
    settings = SETTINGS | {"methods": [BlockMethod], "features": compute_features}
    for name, scorer in {"oracle": "oracle", "custom": score_state}.items():
        expected, actual = (
            run_study(tmp_path / name / game.__name__, env=game, scorer=scorer, **settings).run.steps
            for game in (SubclassGame, NumpyGame)
        )
        columns = expected.columns.drop(["environment", "group", "task"])
        assert len(actual) == len(expected) and actual.depth.max() == 1 and actual.width.isna().all()
        assert actual[columns].dtypes.equals(expected[columns].dtypes) and actual.absent.isna().all()
    assert type(State("", forms=(Form(max_tokens=np.int64(3)),)).forms[0].max_tokens) is int


@pytest.mark.parametrize(
    ("owner", "member"),
    [
        *((PlainGame, name) for name in ("is_finish", "group", "close", "tasks", "actions", "forms", "instructions")),
        *((SubclassGame, name) for name in ("is_finish", "group", "close", "score", "split", "describe", "advance")),
        *((SubclassGame, name) for name in ("instructions", "max_steps", "blocking")),
        *((BlockMethod, name) for name in ("__init__", "prepare", "decide", "update", "horizon", "needs_logprobs")),
        (sys.modules[__name__], "score_state"),
        (sys.modules[__name__], "compute_features"),
    ],
)
def test_an_exception_in_any_hook_is_one_line(owner, member, tmp_path, monkeypatch):
    is_property = member in ("instructions", "max_steps", "blocking", "horizon", "needs_logprobs", "actions")
    monkeypatch.setattr(owner, member, property(raise_error) if is_property else raise_error, raising=False)
    settings = {"env": PlainGame if owner is PlainGame else SubclassGame, "methods": [BlockMethod]}
    settings |= {"features": f"{__name__}:compute_features"}
    settings |= {"scorer": f"{__name__}:score_state"} if member == "score_state" else {}
    with pytest.raises(DialError, match=r"^.* raised ValueError: first second \(test_user_code.py, line \d+\)\.$"):
        run_study(tmp_path, **SETTINGS | settings)


@pytest.mark.slow
def test_every_signal_that_a_gate_reads_is_stored(tmp_path):
    methods = {
        "value_gate@no_refit": ["prompt_tokens", "confidence", "is_repeat"],
        "cats": ["action_surprisal"],
        "seag": ["token_doubt"],
        "catts": ["vote_entropy", "vote_closeness"],
        "corefine": ["trace_doubt"],
        "s1_budget": ["tokens_spent"],
    }
    with FakeServer() as server:
        settings = SETTINGS | {"model": None, "base_url": server.url, "explore": 8, "methods": list(methods)}
        run = run_study(tmp_path, env=SubclassGame, **settings).run
    assert run.features == list(UNIVERSAL_SIGNALS)
    labeled_steps = run.steps.query("phase == 'explore' and triggered")
    for method, names in methods.items():
        assert labeled_steps[names].notna().all(axis=None) and set(names) <= set(run.signals)
        assert method == "corefine" or run.steps.loc[run.steps.method == method, names].notna().all(axis=None)
    assert run.steps.confidence.notna().all()
    assert np.allclose(labeled_steps.confidence, np.exp(-labeled_steps.action_surprisal))


@pytest.mark.slow
def test_hidden_state_axes_and_pool_features_are_stored(tmp_path, monkeypatch):
    class FakeHiddenStates:
        model = None

        async def compute_hidden_state(self, messages):
            return np.random.default_rng(derive_seed(messages)).normal(size=4)

        async def close(self):
            pass

    monkeypatch.setattr("dial_nb.study.setup.open_hidden_states", lambda *arguments: FakeHiddenStates())
    settings = SETTINGS | {"explore": 60, "max_steps": 3, "horizon": 3, "methods": "dial@l2"}
    run = run_study(tmp_path, env="dial_nb.envs.corridor:Corridor", **settings).run
    gate = Gate.load(run.preparations.gate[0])
    assert gate.axes and "state_length" in gate.terms and run.features == list(UNIVERSAL_SIGNALS)
    labeled_steps, evaluation_steps = (
        run.steps.query("phase == 'explore' and triggered"),
        run.steps.query("phase == 'evaluate'"),
    )
    for name, term in gate.terms.items():
        assert labeled_steps[name].mean() == pytest.approx(term.mean)
    assert [gate.decide(step) for step in evaluation_steps.to_dict("records")] == evaluation_steps.triggered.tolist()


def test_is_repeat_is_derived_for_a_run_that_lacks_it():
    run = load_run(Path(__file__).parent / "stored" / "format-1" / "twexpress_run")
    term = Gate.load(run.preparations.set_index("method").gate["value_gate"]).terms["is_repeat"]
    assert run.steps.query("phase == 'explore' and triggered").is_repeat.mean() == pytest.approx(term.mean)
    assert run.features == list(UNIVERSAL_SIGNALS)
