"""Custom environments: the adapter, the replay check and their errors."""

import random

import pytest
from conftest import apply_actions

from dial_nb.core.errors import DialError
from dial_nb.envs import Environment, Form, State, make


class Walk:
    "Move to the position that the task names. A step fails with probability `slip`, seeded by the task."

    tasks = (1, 2, 3)
    actions = frozenset({"right", "left"})
    instructions = "Walk."

    def __init__(self, slip=0.0):
        self.slip = slip

    def reset(self, task):
        self.position, self.goal, self.rng = 0, task, random.Random(task)
        return "At 0."

    def step(self, action):
        self.position += {"left": -1, "right": 1}[action] * (self.rng.random() >= self.slip)
        success = self.position == self.goal
        return f"At {self.position}.", 1.0 if success else -0.25, success


def make_walk_subclass(**members):
    return type("Walk", (Walk,), members)


def test_annotations_may_name_what_only_a_type_checker_imports():
    class Typed(Walk):
        def __init__(self, slip: Probability = 0.0):  # noqa: F821
            super().__init__(slip)

        def reset(self, task: Position):  # noqa: F821
            return super().reset(task)

    assert apply_actions(make(Typed), "1", "right").success


def test_plain_class_reports_success_and_cumulative_reward():
    env = make(Walk, max_steps=3)
    assert env.tasks() == ["1", "2", "3"] and env.instructions == "Walk."
    assert apply_actions(env, "2").actions == ("left", "right")
    solved, failed = apply_actions(env, "2", "right", "right"), apply_actions(env, "2", "left", "left", "left")
    assert (solved.done, solved.success, solved.reward) == (True, True, 0.75)
    assert (failed.done, failed.success, failed.reward) == (True, False, -0.75)


def test_unlisted_action_only_consumes_a_step():
    env = make(Walk)
    assert "not a valid" in apply_actions(env, "1", "fly").observation
    assert apply_actions(env, "1", "fly", "right").success


def test_forked_states_match_sequential_execution():
    env, rng = make(Walk, slip="0.3"), random.Random(0)
    states = [env.reset(task) for task in env.tasks()]
    for _ in range(200):
        states.append(
            env.step(rng.choice([state for state in states if not state.done]), rng.choice(["left", "right"]))
        )
    for state in states:
        walk = Walk(0.3)
        observations = [walk.reset(int(state.task)), *(walk.step(action)[0] for action in state.history)]
        assert observations[-1] == state.observation


def test_module_in_the_working_directory_is_importable_by_name(tmp_path, monkeypatch):
    (tmp_path / "custom_echo.py").write_text(
        "class Echo:\n"
        "    def __init__(self, data, loud=False): self.text = data.upper() if loud else data\n"
        "    def reset(self, seed=None): return f'{self.text} {seed}'\n"
        "    def step(self, action): return action, 0, False, {}\n"
    )
    (tmp_path / "custom_broken.py").write_text("\n1 / 0\n")
    monkeypatch.chdir(tmp_path)
    env = make("custom_echo:Echo", data="hello", loud="yes")
    assert (
        apply_actions(env, "7").observation == "HELLO 7"
        and apply_actions(env, "7", "anything").observation == "anything"
    )
    assert (
        str(tmp_path) not in str(env.describe()) and env.describe() != make("custom_echo:Echo", data="bye").describe()
    )
    with pytest.raises(DialError, match=r"ZeroDivisionError.*custom_broken\.py, line 2"):
        make("custom_broken:Env")
    with pytest.raises(DialError, match=r"Name a custom environment as package\.module:Name"):
        make("custom_echo.Echo")


def test_record_tasks_and_optional_info_keys():
    class Quiz:
        forms = (Form("answer[", "]"),)

        def __init__(self, answer="4"):
            self.tasks = [{"question": "2 + 2?", "answer": answer}]

        def reset(self, task):
            self.task = task
            return task["question"], {"actions": ["hint"]}

        def step(self, action):
            info = {"success": action == f"answer[{self.task['answer']}]", "signals": {"length": len(action)}}
            return "Thanks.", 0.5, True, info | {"evidence": 1, "metrics": {"tries": 1}}

        def is_finish(self, action):
            return action.startswith("answer")

        def group(self, task):
            return task["question"]

    env = make(Quiz)
    solved = apply_actions(env, "0", "answer[4]")
    assert solved.success and not apply_actions(env, "0", "answer[5]").success
    assert (solved.signals, solved.metrics, solved.evidence) == ({"length": 9}, {"tries": 1}, 1)
    assert env.is_finish("answer[4]") and not env.is_finish("hint") and env.group("0") == "2 + 2?"
    assert apply_actions(env, "0") == apply_actions(make(Quiz, answer="5"), "0")


@pytest.mark.parametrize("names", [None, ["stay", "go"], {"stay": 0, "go": 1}])
def test_wrapped_gymnasium_environment_is_adapted(names):
    gymnasium = pytest.importorskip("gymnasium")

    class Road(gymnasium.Env):
        observation_space, action_space, actions = gymnasium.spaces.Text(9), gymnasium.spaces.Discrete(2), names

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.distance = self.np_random.integers(1, 3)
            return f"left{self.distance}", {}

        def step(self, action):
            self.distance -= action
            return f"left{self.distance}", int(self.distance == 0), self.distance == 0, False, {}

    env = make(lambda: gymnasium.wrappers.TimeLimit(Road(), 3))
    stay, go = names or "01"
    initial_state = apply_actions(env, "5")
    assert (
        initial_state.actions == (stay, go)
        and apply_actions(env, "5", *[go] * int(initial_state.observation[-1])).success
    )
    truncated = apply_actions(env, "5", stay, stay, stay)
    assert truncated.done and not truncated.success


def test_unseeded_randomness_is_reported_with_an_example():
    class UnseededWalk(Walk):
        shared_rng = random.Random(0)

        def reset(self, task):
            observation = super().reset(task)
            self.rng = self.shared_rng
            return observation

    with pytest.raises(DialError, match=r"on task '\d', after \['\w+'.*the observation was first 'At .*and then 'At"):
        make(UnseededWalk, slip=0.1)


def test_difference_in_a_long_observation_is_shown_and_the_environment_is_closed():
    clock, close_calls = iter(range(100)), []
    verbose_walk = make_walk_subclass(
        reset=lambda self, task: Walk.reset(self, task) * 100 + f"Tick {next(clock)}",
        close=lambda _: close_calls.append(1),
    )
    with pytest.raises(DialError, match=r"at the start.*Tick 2.*Tick 3") as caught:
        make(verbose_walk)
    assert len(str(caught.value)) < 400 and close_calls


class Counter(Environment):
    def __init__(self, in_place=False):
        self.in_place = in_place

    def tasks(self):
        return ["a"]

    def start(self, task):
        return State("0", ("add",), memory=[])

    def advance(self, state, action):
        actions = state.memory if self.in_place else list(state.memory)
        actions.append(action)
        return State(str(len(actions)), ("add",), memory=actions)


def test_subclass_is_not_wrapped_and_must_not_mutate_states():
    assert isinstance(make(Counter), Counter)
    with pytest.raises(DialError, match="never change it in place"):
        make(Counter, in_place=True)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (Walk(), "not a class or a function"),
        (lambda: 3, "Give it the methods reset and step"),
        (make_walk_subclass(reset=lambda self: "Start"), "take a task or a seed"),
        (make_walk_subclass(reset=lambda self, task: [0, 1]), "Return text"),
        (make_walk_subclass(step=lambda self, action: "Moved"), r"Return \(observation, reward, done\)"),
        (make_walk_subclass(step=lambda self, action: ("Moved", None, False)), "finite number"),
        (make_walk_subclass(step=lambda self, action: ("Moved", float("nan"), False)), "finite number"),
        (
            make_walk_subclass(step=lambda self, action: {}[action]),
            r"step\('\w+'\) raised KeyError.*test_custom_environment\.py, line",
        ),
        (make_walk_subclass(tasks=()), "at least one"),
        (make_walk_subclass(tasks=10), "tasks must be a list"),
        (make_walk_subclass(tasks=(1, 2, 1)), "'1' twice"),
        (make_walk_subclass(actions="left"), "actions must be a list"),
    ],
)
def test_invalid_environment_raises_a_one_line_error(factory, message):
    with pytest.raises(DialError, match=message) as caught:
        make(factory)
    assert "\n" not in str(caught.value)
