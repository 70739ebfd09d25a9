import json
import shutil

import pytest
from benchmark_data import SAMPLES_DIRECTORY, needs_samples, write_json_lines, write_parquet
from conftest import apply_actions

from dial_nb.actions import parse_action
from dial_nb.core.errors import DialError
from dial_nb.envs import make
from dial_nb.envs.apps import environment
from dial_nb.envs.apps.judge import matches_officially, matches_strictly, matches_value, parse_tolerance
from dial_nb.envs.apps.problems import parse_call_examples, parse_stdio_examples
from dial_nb.envs.apps.sandbox import Sandbox

QUESTION = "Print the distance.\n\n-----Input-----\nTwo integers.\n\n-----Examples-----\nInput\n5 3\n\nOutput\n2\n"
TESTS = {"inputs": ["5 3\n", "1 9\n", "4 4\n", ["70 7"]], "outputs": ["2\n", "8\n", "0\n", ["63"]]}
READ_INPUT = "first, second = map(int, input().split())\n"
CORRECT, PASSES_EXAMPLE_ONLY, INCORRECT = (
    f"{READ_INPUT}print({value})" for value in ("abs(first - second)", "first - second", "0")
)


def make_row(problem_id=7, question=QUESTION, tests=TESTS, **fields):
    return {
        "id": problem_id,
        "question": question,
        "input_output": json.dumps(tests),
        "difficulty": "interview",
        **fields,
    }


@pytest.fixture(scope="module")
def sandbox():
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    return Sandbox()


@pytest.fixture
def load_env(tmp_path, monkeypatch, sandbox):
    monkeypatch.setattr(environment, "Sandbox", lambda: sandbox)  # Skips the constructor's test run.

    def load_env(*rows, data=None, **options):
        if rows:
            write_json_lines(tmp_path / "test.jsonl", rows)
        return make("apps", data=data or tmp_path, **options)

    return load_env


def submit_programs(env, *programs):
    return apply_actions(env, env.tasks()[0], *programs)


@pytest.mark.slow
def test_correct_program_succeeds_with_or_without_a_code_fence(load_env):
    env = load_env(make_row())
    decoded = parse_action(f"```python\n{CORRECT}\n```\nDone.", [], submit_programs(env).forms)
    for action in (
        CORRECT,
        decoded,
        f"Try:\n```py\n{CORRECT}\n```\nIt works.",
        f"```\n{CORRECT}```",
        f"```python\n{CORRECT}",
    ):
        state = submit_programs(env, action)
        assert state.done and state.success and state.reward == 1 == state.metrics["public_pass_rate"]
        assert env.is_finish(action)


@pytest.mark.slow
def test_demonstration_matches_a_real_episode(load_env):
    [(observation, action)] = environment.DEMONSTRATION
    env = load_env(make_row(question=observation.rpartition("\n\n")[0], tests={"inputs": ["2\n1 5"], "outputs": ["4"]}))
    assert submit_programs(env).observation == observation
    assert (
        submit_programs(env, action).observation == "Passed 1 of 1 examples." and submit_programs(env, action).success
    )


@pytest.mark.slow
def test_passing_only_the_examples_ends_the_episode_without_success(load_env):
    state = submit_programs(load_env(make_row()), PASSES_EXAMPLE_ONLY)
    assert state.done and not state.success and state.reward == 0.75


@pytest.mark.slow
def test_incorrect_program_gets_feedback_and_is_graded_at_the_step_limit(load_env):
    env = load_env(make_row(), max_steps=2)
    state = submit_programs(env, INCORRECT)
    assert not state.done and state.reward == 0 == state.metrics["public_pass_rate"]
    assert "Expected:\n2\nYour output:\n0" in state.observation
    assert env.score(submit_programs(env)) == 0 and env.score(state) == 0.25
    final_state = env.step(state, INCORRECT)
    assert final_state.done and not final_state.success and final_state.reward == 0.25
    assert env.step(state, CORRECT).success and env.step(state, "").reward == 0


@pytest.mark.slow
def test_exception_after_correct_output_fails(load_env):
    assert not submit_programs(load_env(make_row(), max_steps=1), f"{CORRECT}\nraise ValueError").success


@pytest.mark.slow
def test_hidden_tests_and_solutions_do_not_affect_observations(load_env):
    env = load_env(make_row(solutions=json.dumps([CORRECT])))
    changed_env = load_env(
        make_row(tests={"inputs": ["5 3", "8 8"], "outputs": ["777", "888"]}, solutions=json.dumps([INCORRECT]))
    )
    for programs in ([], [INCORRECT], ["print(input())", "1 / 0"], [INCORRECT, CORRECT]):
        state, changed_state = submit_programs(env, *programs), submit_programs(changed_env, *programs)
        for name in ("observation", "actions", "forms", "done", "evidence", "signals", "metrics"):
            assert getattr(state, name) == getattr(changed_state, name)
    assert state.success and not changed_state.success


@pytest.mark.slow
def test_program_runs_once_per_test_set(load_env, sandbox, monkeypatch):
    env, calls = load_env(make_row()), []
    run = sandbox.run
    monkeypatch.setattr(sandbox, "run", lambda *arguments: calls.append(arguments) or run(*arguments))
    for action in (CORRECT, f"```python\n{CORRECT}\n```"):
        env.score(submit_programs(env, action))
    assert [len(inputs) for _, inputs, _ in calls] == [1, 4]


@pytest.mark.slow
def test_call_based_problems(load_env):
    tests = {"fn_name": "swap", "inputs": [[1, "a"], [[2], None]], "outputs": [["a", 1], [None, [2]]]}
    question = 'Swap them.\nInput: left = 1, right = "a"\nOutput: ["a", 1]'
    env = load_env(make_row(question=question, tests=tests, starter_code="class Solution:"))
    assert "swap" in submit_programs(env).observation and "class Solution:" in submit_programs(env).observation
    assert submit_programs(env, "def swap(left: List, right):\n    print('noise')\n    return right, left").success
    assert submit_programs(env, "class Solution:\n    def swap(self, left, right): return [right, left]").success
    returns_first_element = "def swap(left, right): return right"
    assert env.score(submit_programs(env, returns_first_element)) == 0
    assert submit_programs(load_env(checker="official"), returns_first_element).success


@pytest.mark.slow
def test_wrapped_results_integer_keys_and_long_integers(load_env):
    tests = '{"fn_name": "grow", "inputs": [[{"1": 1%s}]], "outputs": [[1%s]]}' % ("0" * 5000, "0" * 5001)  # noqa: UP031
    env = load_env(make_row(question="No example.") | {"input_output": tests})
    assert submit_programs(env, "def grow(table): return table[1] * 10").success
    state = submit_programs(env, "def grow(table): return table[1]")
    assert state.done and not state.success
    assert "without a readable example, where the first program is final: 1" in env.notes()[0]


@pytest.mark.parametrize(
    ("actual", "expected", "strict", "official"),
    [
        ("1  2 \r\n\n", "1 2", True, True),
        ("2.0", "2", True, True),
        ("0.3333333", "0.333333333", False, True),
        ("1000001", "1000000", False, True),
        ("1000000.4", "1000000", False, True),
        ("123456789.02", "123456789.01", False, True),
        ("2 1", "1 2", False, True),
        ("1 1 2", "1 2", False, True),
        ("NO\nYES", "YES\nNO", False, True),
        ("0.1234 1", "0.1231 1", False, True),
        ("011", "11", False, True),
        ("yes", "YES", False, False),
        ("1\n2", "1 2", False, False),
        ("", "0", False, False),
        ("nan", "1.5", False, False),
        ("1e999", "1.5", False, False),
    ],
)
def test_strict_and_official_output_comparison(actual, expected, strict, official):
    assert (matches_strictly(actual, expected), matches_officially(actual, expected)) == (strict, official)


def test_tolerance_applies_only_to_real_numbers():
    tolerance = parse_tolerance("Its absolute or relative error does not exceed 10^{ - 4}.")
    assert tolerance == 1e-4 and parse_tolerance("Print it modulo 10^9 + 7.") is None
    assert matches_strictly("1000.05", "1000.0", tolerance) and not matches_strictly("1000.2", "1000.0", tolerance)
    assert not matches_strictly("1000001", "1000000", tolerance)
    assert parse_tolerance("Print at least 6 digits after the point.") == 1e-6
    assert not matches_value("[" * 100_000, [], is_wrapped=True)


@pytest.mark.parametrize(
    "layout",
    [
        "-----Examples-----\nInput\n1\n\n2\n\nOutput\n3\n\n\n-----Note-----\nWhy.",
        "-----Sample Input-----\n1\n\n2\n\n-----Sample Output-----\n3\n\nWhy.",
        "-----Sample Input:-----\n1\n\n2\n\n-----Sample Output:-----\n3\n\n-----EXPLANATION:-----\nWhy.",
        "-----Examples-----\nSample Input 1:\n1\n\n2\nSample Output 1:\n3",
        "-----Example-----\nInput:\n1\n\n2\n\nOutput:\n3\nExplanation: why.",
    ],
)
def test_stdio_examples_are_parsed_in_each_site_format(layout):
    assert parse_stdio_examples(f"-----Input-----\nText.\n-----Output-----\nText.\n{layout}") == [("1\n\n2\n", "3")]


def test_non_literal_call_example_is_skipped():
    assert parse_call_examples("Input: a tree\nOutput: 1\nInput: {1, 2}\nOutput: 1\nInput: (1, 2)\nOutput: null") == [
        ([[1, 2]], None)
    ]


def write_problem_directory(directory):
    directory.mkdir(parents=True)
    (directory / "question.txt").write_text(QUESTION.replace("\n", "\r\n"), encoding="utf-8-sig")
    (directory / "input_output.json").write_text(json.dumps(TESTS))
    (directory / "metadata.json").write_text('{"difficulty": "interview"}')


@pytest.mark.slow
def test_every_data_format_gives_the_same_problem(load_env, tmp_path):
    expected = load_env(make_row()).problems
    release_directory = tmp_path / "release"
    write_problem_directory(release_directory / "APPS" / "test" / "0007")
    write_parquet(
        tmp_path / "hub.parquet", [{key.replace("id", "problem_id"): value for key, value in make_row().items()}]
    )
    directories = [release_directory / name for name in ("", "APPS", "APPS/test", "APPS/test/0007")]
    for data in [*directories, tmp_path / "hub.parquet"]:
        env = load_env(data=data)
        assert env.problems == expected and str(tmp_path) not in json.dumps(env.describe())


@pytest.mark.slow
def test_split_file_is_downloaded_without_data(load_env, tmp_path, monkeypatch):
    load_env(make_row())
    requested_urls = []
    monkeypatch.setattr(
        environment, "download_file", lambda url, _: requested_urls.append(url) or tmp_path / "test.jsonl"
    )
    assert make("apps", split="train").tasks() == ["7"] and requested_urls[0].endswith("/train.jsonl")


@pytest.mark.slow
def test_unusable_problems_are_skipped_and_counted(load_env):
    mismatched_tests, blank_tests = {"inputs": ["1", "2"], "outputs": ["1"]}, {"inputs": ["1"], "outputs": [""]}
    env = load_env(
        make_row(),
        make_row(1) | {"input_output": ""},
        make_row(2, tests={}),
        make_row(3, tests=mismatched_tests),
        make_row(4, ""),
        make_row(5, tests=blank_tests),
        make_row(),
    )
    assert env.tasks() == ["7"] and len(env.notes()) == 3
    assert "without usable tests: 4 (the first is 1)" in env.notes()[0]
    with pytest.raises(DialError, match="no problem with tests and difficulty 'competition'"):
        load_env(difficulty="competition")


@pytest.mark.slow
def test_corrupt_data_error_names_its_location(load_env, tmp_path):
    with pytest.raises(DialError, match=r"test\.jsonl, line 2 is not an APPS problem: its input_output is not valid"):
        load_env(make_row(), make_row(8) | {"input_output": '{"inputs": ['})
    with pytest.raises(DialError, match=r"line 1 is not an APPS problem: it has no field 'question'"):
        load_env({"id": 1, "claim": "Wrong benchmark."})
    write_problem_directory(directory := tmp_path / "problems" / "0007")
    (directory / "question.txt").write_bytes(b"\xff\xfe")
    with pytest.raises(DialError, match=r"0007/question\.txt is not UTF-8"):
        load_env(data=directory.parent)


def test_missing_sandbox_raises_dial_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DialError, match=r"only in a sandbox.*install-bubblewrap\.sh"):
        make("apps", data=write_json_lines(tmp_path / "test.jsonl", [make_row()]))


@needs_samples
@pytest.mark.slow
def test_sample_problems_load_and_their_reference_solutions_succeed(load_env):
    samples = SAMPLES_DIRECTORY / "apps"
    assert len(load_env(data=samples).tasks()) == 119 and len(load_env(data=samples / "test").tasks()) == 5
    env = load_env(data=samples, split="train", max_steps=1)
    rows = [json.loads(line) for line in (samples / "train_sample.jsonl").read_text().splitlines()]
    for record in [record for record in rows if record["problem_id"] in (0, 2012, 2404)]:
        start = env.reset(str(record["problem_id"]))
        assert env.step(start, json.loads(record["solutions"])[0]).success
        assert not env.step(start, "print('no')").success
