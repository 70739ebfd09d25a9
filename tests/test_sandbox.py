import contextlib
import os
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dial_nb.core.errors import DialError
from dial_nb.envs.apps.sandbox import MIB, TIMEOUT_MESSAGE, Limits, Sandbox

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("sandbox")]


@pytest.fixture(scope="module")
def sandbox():
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    return Sandbox(Limits(cpu_seconds=1, output_bytes=MIB))


def run_program(sandbox, program):
    return sandbox.run(program, [""])[0]


@pytest.mark.parametrize(
    "program",
    [
        "print(input())",
        "print(open(0).read())",
        "print(sys.stdin.buffer.read().decode())",
        "if __name__ == '__main__':\n    print(input())\n    exit()\n    print('never')",
        "import threading\nthreading.stack_size(2**27)\nthreading.Thread(target=lambda: print(input())).start()",
        "import atexit\natexit.register(print, input())",
        "stdout = open(1, 'w')\nstdout.write(input())",
        "print(np.array([input()])[0])",
        "print('noise', file=sys.stderr)\nprint(input())",
        "def read():\n    nonlocal word\n    word = input()\nword = ''\nread()\nprint(word)\nreturn",
    ],
)
def test_common_io_idioms_work(sandbox, program):
    assert [(result.output.strip(), result.error) for result in sandbox.run(program, ["é\n", "b"])] == [
        ("é", ""),
        ("b", ""),
    ]


def test_each_input_gets_a_new_process_with_the_same_seeds(sandbox):
    program = "math.runs = getattr(math, 'runs', 0) + 1\nprint(math.runs, random.random(), hash('a'))"
    results = sandbox.run(program, ["", ""]) + sandbox.run(program, [""])
    assert len(set(results)) == 1 and results[0].output.startswith("1 ")


def test_errors_have_a_line_number_and_no_path(sandbox):
    assert run_program(sandbox, "\nfractions.Fraction(1, 0)").error == "ZeroDivisionError: Fraction(1, 0) (line 2)"
    assert run_program(sandbox, "print(").error.startswith("SyntaxError")
    assert run_program(sandbox, "exit(3)").error == "Exit status 3"


def test_cpu_timeout_fails_the_remaining_inputs(sandbox):
    results = sandbox.run("if input() == 'loop':\n    while True: pass", ["fine", "loop", "fine"])
    assert [result.error for result in results] == ["", TIMEOUT_MESSAGE, TIMEOUT_MESSAGE]


@pytest.mark.parametrize("program", ["time.sleep(60)", "import os, signal\nos.kill(os.getppid(), signal.SIGSTOP)"])
def test_wall_clock_timeout_kills_a_blocked_program(program):
    assert (
        run_program(Sandbox(Limits(cpu_seconds=1, total_cpu_seconds=0, wall_time_factor=1)), program).error
        == TIMEOUT_MESSAGE
    )


def test_memory_limit_applies_and_cannot_be_raised(sandbox):
    assert run_program(sandbox, "print(len(bytes(2**28)))").output == f"{2**28}\n"
    assert "MemoryError" in run_program(sandbox, "bytes(2**30)").error
    assert (
        "not allowed" in run_program(sandbox, "import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))").error
    )


def test_process_count_is_limited_and_no_process_outlives_the_run(sandbox):
    program = """import ctypes, os
for count in range(50):
    try:
        if os.fork() == 0:
            os.setsid()
            ctypes.CDLL(None).prctl(15, b"%s")
            time.sleep(20)
            os._exit(0)
    except BlockingIOError:
        break
time.sleep(0.05)
print(count)"""
    process_name = f"dial-{os.getpid()}"
    assert 0 < int(run_program(sandbox, program % process_name).output) < sandbox.limits.process_count
    run_program(sandbox, "time.sleep(0.1)")
    process_names = set()
    for path in Path("/proc").glob("[0-9]*/comm"):
        with contextlib.suppress(OSError):
            process_names.add(path.read_text().strip())
    assert process_name not in process_names


def test_output_and_tmp_sizes_are_limited(sandbox):
    assert "too large" in run_program(sandbox, "for _ in range(10): print('x' * 2**20)").error
    program = "for name in range(10):\n    with open(str(name), 'w') as file:\n        file.write('x' * 2**19)"
    assert "No space left" in run_program(sandbox, program).error


def test_host_files_and_environment_variables_are_inaccessible(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("DIAL_TEST_SECRET", "secret")
    host_file = tmp_path / "gold.txt"
    host_file.write_text("42")
    program = "import os\nprint(os.path.exists(input()), 'DIAL_TEST_SECRET' in os.environ, os.getuid())"
    assert {result.output for result in sandbox.run(program, [str(host_file), __file__])} == {"False False 65534\n"}


def test_only_tmp_is_writable_and_it_is_discarded_after_the_run(sandbox):
    program = "import os\nprint(bool(os.statvfs(input()).f_flag & os.ST_RDONLY))"
    results = sandbox.run(program, ["/", "/usr/lib", f"{sys.base_prefix}/lib", "/tmp"])
    assert [result.output.strip() for result in results] == ["True", "True", "True", "False"]
    assert not run_program(sandbox, "open('note', 'w').close()").error
    assert "FileNotFoundError" in run_program(sandbox, "open('note')").error


def test_host_loopback_server_is_unreachable(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        program = f"import socket\nsocket.create_connection({server.getsockname()}, timeout=1)"
        assert "ConnectionRefusedError" in run_program(sandbox, program).error
        socket.create_connection(server.getsockname(), timeout=1).close()


def test_sandbox_is_thread_safe(sandbox):
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda number: run_program(sandbox, f"print({number})").output, range(8))
    assert list(results) == [f"{number}\n" for number in range(8)]


def test_missing_or_failing_bwrap_raises_with_install_instructions(tmp_path, monkeypatch):
    failing_bwrap = tmp_path / "bwrap"
    failing_bwrap.write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DialError, match=r"not on the PATH.*install-bubblewrap\.sh"):
        Sandbox()
    failing_bwrap.chmod(0o755)
    with pytest.raises(DialError, match=r"No permissions.*install-bubblewrap\.sh"):
        Sandbox()
