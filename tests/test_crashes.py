"""Kills, interrupts, simulator crashes and a full disk. `benchmarks/crashes.py` repeats each more often."""

import json
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from conftest import execute_test_study
from fake_server import FakeServer
from jupyter_client.manager import start_new_kernel
from processes import assert_runs_equal, count_stored_episodes, list_descendants, select_running, start_run, wait_until

from dial_nb import DialError, load_run
from dial_nb.envs.apps.sandbox import Sandbox

pytestmark = pytest.mark.slow
CORRIDOR = {"env": "dial_nb.envs.corridor:Corridor", "explore": 8, "episodes": 8, "max_steps": 3}
CORRIDOR |= {"methods": "base_only,random,dial@no_llm", "concurrency": 2}
TWEXPRESS = {"env": "twexpress", "model": "uniform", "methods": "random", "episodes": 40, "max_steps": 3, "rollouts": 1}


def test_killed_runs_resume_without_lost_or_duplicate_episodes(tmp_path):
    directory = tmp_path / "killed"
    with FakeServer() as server:
        settings = CORRIDOR | {"base_url": server.url}
        expected, server.delay = execute_test_study(tmp_path / "expected", **settings), 0.01
        for signal_number, episode_count in [(signal.SIGKILL, 3), (signal.SIGINT, 9), (signal.SIGKILL, 16)]:
            with start_run(directory, settings) as process:
                wait_until(lambda episode_count=episode_count: count_stored_episodes(directory) >= episode_count)
                if episode_count == 3:
                    process.send_signal(signal.SIGSTOP)
                    with pytest.raises(DialError, match="Another process"):
                        execute_test_study(directory, **settings)
                process.send_signal(signal_number)
                assert "Traceback" not in process.stderr.read()
            assert process.returncode == (130 if signal_number == signal.SIGINT else -signal_number)
            assert episode_count <= len(load_run(directory).episodes) < len(expected.episodes)
        assert_runs_equal(execute_test_study(directory, **settings), expected)

        server.requests.clear()
        assert_runs_equal(execute_test_study(directory, **settings), expected)
        assert server.get_episode_requests() == []


def test_the_simulator_exits_with_the_run_and_its_crash_loses_no_episode(tmp_path):
    directory = tmp_path / "stopped"
    cases = [
        (lambda process, java: os.killpg(process.pid, signal.SIGINT), 130, "interrupted"),
        (lambda process, java: java.kill(), 2, "Java process failed"),
        (lambda process, java: process.kill(), -signal.SIGKILL, ""),
    ]
    for stop_process, status, message in cases:
        earlier_count = count_stored_episodes(directory)
        with start_run(directory, TWEXPRESS | {"concurrency": 1}) as process:
            wait_until(lambda earlier_count=earlier_count: count_stored_episodes(directory) > earlier_count)
            (java,) = list_descendants(process.pid)
            stop_process(process, java)
            errors = process.stderr.read()
        assert process.returncode == status and message in errors and "Traceback" not in errors
        wait_until(lambda java=java: not select_running([java]))
    assert_runs_equal(
        execute_test_study(directory, **TWEXPRESS), execute_test_study(tmp_path / "expected", **TWEXPRESS)
    )


def test_a_notebook_interrupt_ends_a_sandboxed_program_and_stores_no_episode(tmp_path):
    tests = json.dumps({"inputs": ["1\n"] * 40, "outputs": ["1\n"] * 40})
    rows = [
        {"id": number, "question": "Echo.", "input_output": tests, "difficulty": "interview"} for number in range(3)
    ]
    (tmp_path / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    manager, client = start_new_kernel(cwd=tmp_path)
    with FakeServer("loops") as server:
        try:
            settings = {
                "env": "apps",
                "data": "test.jsonl",
                "base_url": server.url,
                "methods": "base_only",
                "episodes": 1,
            }
            client.execute(f"import dial_nb; dial_nb.run_study('run', **{settings})")
            wait_until(server.get_episode_requests)
            kernel = psutil.Process(manager.provisioner.pid)
            sandboxed = wait_until(lambda: len(descendants := list_descendants(kernel.pid)) > 2 and descendants)
            kernel.send_signal(signal.SIGINT)  # To the kernel alone, so that it must end the sandbox itself
            assert wait_until(lambda: client.get_shell_msg(timeout=30)["content"].get("ename")) == "KeyboardInterrupt"
            wait_until(lambda: not select_running(sandboxed))
            assert count_stored_episodes(tmp_path / "run") == 0
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def test_an_externally_killed_sandbox_raises_dial_error():
    sandbox, current_process = Sandbox(), psutil.Process()
    earlier_children = set(current_process.children())
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(sandbox.run, "while True: pass", [""])
        (sandbox_process,) = wait_until(lambda: set(current_process.children()) - earlier_children)
        sandbox_process.kill()
        with pytest.raises(DialError, match="killed from outside"):
            future.result()


def test_a_partial_write_loses_no_episode(tmp_path):
    settings, directory = {"env": "two_source", "explore": 12, "episodes": 6}, tmp_path / "full"

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    with start_run(directory, settings, preexec_fn=limit_file_size) as process:
        assert (
            process.stderr.read()
            == f"dial: Cannot write to {directory}: File too large. Free disk space, and run again to resume.\n"
        )
    assert len(load_run(directory).episodes) > 0
    assert_runs_equal(execute_test_study(directory, **settings), execute_test_study(tmp_path / "expected", **settings))
