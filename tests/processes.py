"""Start `dial run` as a shell would, and monitor its process."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil


def build_run_command(output_directory, settings):
    options = (f"--{name.replace('_', '-')}={value}" for name, value in settings.items())
    return [str(Path(sys.executable).with_name("dial")), "run", "--quiet", f"--out={output_directory}", *options]


def start_run(output_directory, settings, **options):
    "Start `dial run` in a new process group. SIGINT is restored, because a background job inherits it as ignored."
    options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        build_run_command(output_directory, settings), text=True, process_group=0, **streams, **options
    )


def count_stored_episodes(output_directory):
    return sum(path.read_bytes().count(b"\n") for path in output_directory.glob("cells/*/*/episodes.jsonl"))


def wait_until(condition, timeout=120):
    "Poll `condition` for up to `timeout` seconds, and return its first truthy result."
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def list_descendants(pid):
    "List the descendants of process `pid`, except Python's resource tracker."
    with suppress(psutil.NoSuchProcess):
        return [child for child in psutil.Process(pid).children(True) if "resource_tracker" not in str(child.cmdline())]
    return []


def select_running(processes):
    def is_running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_running, processes))


def assert_runs_equal(first, second):
    for table in ("episodes", "steps", "traces"):
        pd.testing.assert_frame_equal(getattr(first, table), getattr(second, table))
