"""User code that never returns."""

import asyncio
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
from conftest import execute_test_study
from jupyter_client.manager import start_new_kernel
from processes import count_stored_episodes, start_run, wait_until

from dial_nb import DialError, load_run, run_study
from dial_nb.core import supervisor
from dial_nb.core.cancellation import get_supervisor
from dial_nb.methods import Method

pytestmark = pytest.mark.slow
SETTINGS = {"model": "uniform", "methods": "always_trigger", "episodes": 4, "rollouts": 1, "concurrency": 1}
TESTS_DIRECTORY = str(Path(__file__).parent)


def hang_if_requested(hook):
    "Hang in `hook` while the file `hang` exists, once the run has the episode count in that file."
    requested_hook, kind, episode_count = (Path("hang").read_text() if Path("hang").exists() else "- - 0").split()
    if hook != requested_hook or count_stored_episodes(Path("run")) < int(episode_count):
        return
    Path("hanging").touch()
    if get_supervisor().deadline < float("inf"):
        get_supervisor().deadline = 0  # Expire the budget now, so that no test depends on the machine's speed.
    if kind == "native":
        threading.Event().wait()
    while Path("hang").exists():
        with suppress(BaseException if kind == "catching" else ()):
            while Path("hang").exists():
                time.sleep(0.01)
        if kind == "catching":
            return


class Game:
    actions, max_steps = ("left", "right"), 2

    def __init__(self, blocking=False):
        self.blocking = blocking
        self.database = sqlite3.connect(":memory:", check_same_thread=not blocking)

    def reset(self, seed):
        hang_if_requested("reset")
        return f"Level {seed}."

    def step(self, action):
        hang_if_requested("step")
        return action, self.database.execute("SELECT ? = 'left'", [action]).fetchone()[0], False

    def close(self):
        self.database.close()
        Path("closed").touch()


class AsyncMethod(Method):
    async def decide(self, step):
        await asyncio.sleep(0)
        hang_if_requested("decide")
        return True


def score_state(state):
    hang_if_requested("scorer")
    return state.reward


def compute_features(text):
    hang_if_requested("features")
    return {}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", TESTS_DIRECTORY)
    monkeypatch.setattr(supervisor, "GRACE_SECONDS", 0.3)


@pytest.mark.parametrize(
    ("hook", "kind", "blocking"),
    [
        ("step", "python", False),
        ("step", "catching", False),
        ("step", "native", False),
        ("step", "native", True),
        ("reset", "python", False),
        ("decide", "native", False),
        ("scorer", "python", False),
        ("features", "native", False),
    ],
)
def test_the_time_budget_stops_a_hang_and_the_run_resumes(hook, kind, blocking, capsys):
    settings = SETTINGS | {"env": Game, "methods": [AsyncMethod], "scorer": score_state, "features": compute_features}
    settings |= {"options": {"blocking": blocking}}
    Path("hang").write_text(f"{hook} {kind} 2")
    results = run_study("run", budget_hours=1, **settings)
    assert (len(results.run.episodes), results.remaining_episode_count) == (2, 2)
    assert "was still running when `budget_hours` expired" in capsys.readouterr().err
    assert kind == "native" or Path("closed").exists()
    Path("hang").unlink()
    assert len(execute_test_study(Path("run"), **settings).episodes) == 4


def test_a_hang_while_the_environment_is_checked_is_named():
    Path("hang").write_text("step native 0")
    with pytest.raises(DialError, match=r"Game.step\('\w+'\) was still running .* before the first episode"):
        run_study("run", env=Game, budget_hours=1, **SETTINGS)


RELEASED = threading.Event()


def score_after_release(state):
    if count_stored_episodes(Path("run")) == 2 and get_supervisor().deadline < float("inf"):
        get_supervisor().deadline = 0
        RELEASED.wait()
    return state.reward


def test_an_abandoned_call_that_returns_later_writes_nothing():
    settings = SETTINGS | {"env": Game, "scorer": score_after_release, "quiet": True}
    earlier_threads = set(threading.enumerate())
    run_study("run", budget_hours=1, **settings)
    (thread,) = (thread for thread in set(threading.enumerate()) - earlier_threads if "resolve_future" in thread.name)
    run_study("run", **settings)
    expected = {path: path.read_bytes() for path in Path("run").rglob("*.json*")}
    RELEASED.set()
    thread.join()
    assert {path: path.read_bytes() for path in Path("run").rglob("*.json*")} == expected


@pytest.mark.parametrize("blocking", [False, True])
def test_the_first_interrupt_ends_the_process(blocking):
    Path("hang").write_text("step native 2")
    with start_run("run", SETTINGS | {"env": "test_hangs:Game", "option": f"blocking={blocking}"}) as process:
        try:
            wait_until(Path("hanging").exists)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    assert len(load_run("run").episodes) == 2


def test_a_notebook_interrupt_stops_a_hang_and_the_kernel_resumes_the_run():
    Path("hang").write_text("step native 2")
    manager, client = start_new_kernel(cwd=Path.cwd())
    try:
        code = "import dial_nb, test_hangs\nclass Game(test_hangs.Game): pass\n"
        code += f"dial_nb.run_study('run', env=Game, **{SETTINGS})"
        client.execute(code)
        wait_until(Path("hanging").exists)
        manager.interrupt_kernel()
        assert wait_until(lambda: client.get_shell_msg(timeout=60)["content"].get("ename")) == "KeyboardInterrupt"
        Path("hang").unlink()
        wait_until(lambda: client.execute(code, reply=True, timeout=60)["content"]["status"] != "aborted")
        assert count_stored_episodes(Path("run")) == 4
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_failure_during_an_interrupt_is_not_logged():
    program = """
import asyncio, os, signal
from dial_nb.core.supervisor import run_blocking

async def fail_when_cancelled():
    try:
        await asyncio.sleep(0.2)
        os.kill(os.getpid(), signal.SIGINT)
        await asyncio.sleep(60)
    finally:
        raise RuntimeError("The simulator has exited.")

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    run_blocking(fail_when_cancelled())
except KeyboardInterrupt:
    print("interrupted")
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (process.stdout, process.stderr) == ("interrupted\n", "")
