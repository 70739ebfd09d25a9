"""Stop `dial run` with signals and full disks, resume it, and compare its results with an uninterrupted run's.

    python benchmarks/crashes.py [--kills 50] [--model ID]

The model is the tests' deterministic server, except for the interrupts. docs/reliability.md has the results.
"""

import argparse
import os
import random
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from fake_server import FakeServer
from processes import (
    assert_runs_equal,
    build_run_command,
    count_stored_episodes,
    list_descendants,
    select_running,
    start_run,
    wait_until,
)

from dial_nb import load_run

STUDY = {"env": "dial_nb.envs.corridor:Corridor", "explore": 12, "episodes": 6, "max_steps": 3, "seeds": "0,1"}
STUDY |= {"methods": "base_only,always_trigger,random,dial,value_gate,seag,dial@online", "concurrency": 4}


def resume_and_compare(output_directory: Path, settings: dict, reference: Path) -> None:
    "Resume the run in `output_directory`. Its tables and gates must be those of `reference`."
    subprocess.run(build_run_command(output_directory, settings), check=True, stdout=subprocess.DEVNULL)
    assert_runs_equal(load_run(output_directory), load_run(reference))
    for path in (*reference.glob("*.csv"), *reference.glob("cells/*/*/gates/*.json")):
        assert path.read_bytes() == (output_directory / path.relative_to(reference)).read_bytes(), path.name


def check_kills(directory: Path, settings: dict, reference: Path, total: int, seconds: float) -> str:
    "Kill each process at a random time after its first write. A complete run is compared, and a new one starts."
    rng, run_count, kill_count = random.Random(0), 0, 0
    while kill_count < total:
        output_directory = directory / f"killed-{run_count}"
        (output_directory / ".lock").unlink(missing_ok=True)
        with start_run(output_directory, settings) as process:
            wait_until((output_directory / ".lock").exists)
            try:
                assert process.wait(rng.uniform(0, seconds / 2)) == 0, process.stderr.read()
            except subprocess.TimeoutExpired:
                process.kill()
                kill_count += 1
        if count_stored_episodes(output_directory) == count_stored_episodes(reference) or kill_count == total:
            resume_and_compare(output_directory, settings, reference)
            run_count += 1
    return f"{kill_count} kills over {run_count} runs: the same episodes, steps, traces, gates and CSV files"


def check_full_disks(directory: Path, settings: dict, reference: Path) -> str:
    "Run on a small tmpfs until it is full, then copy the run out of it and resume."
    mount_point, episode_counts = directory / "small", []
    mount_point.mkdir()
    run_bytes = sum(path.stat().st_size for path in reference.rglob("*") if path.is_file())
    for fraction in (0.05, 0.3, 0.5, 0.7, 0.95):
        output_directory = directory / f"full-{fraction}"
        copy_command = ["cp", "-r", str(mount_point / "run"), str(output_directory)]
        script = "; ".join(map(shlex.join, (build_run_command(mount_point / "run", settings), copy_command)))
        mount = ["bwrap", "--dev-bind", "/", "/", "--size", str(int(fraction * run_bytes)), "--tmpfs", mount_point]
        errors = subprocess.run([*mount, "sh", "-c", script], capture_output=True, text=True).stderr
        assert "Free disk space" in errors and "Traceback" not in errors, errors
        episode_counts.append(count_stored_episodes(output_directory))
        resume_and_compare(output_directory, settings, reference)
    return f"Five full disks, after {episode_counts} episodes: each reports the cause, and resumes to the same results"


def check_concurrent_starts(directory: Path, settings: dict, reference: Path) -> str:
    with (
        start_run(directory / "concurrent", settings) as first,
        start_run(directory / "concurrent", settings) as second,
    ):
        errors = first.stderr.read() + second.stderr.read()
    assert errors.count("Another process") == 1, errors
    resume_and_compare(directory / "concurrent", settings, reference)
    return "Two processes started at once: one exits with an error, and the other gives the same results"


def check_interrupts(directory: Path, model: str) -> str:
    "Send SIGINT to the process group of a run with an in-process model and the TWExpress simulator."
    rng, exit_seconds, output_directory = random.Random(0), [], directory / "interrupted"
    for _ in range(5):
        with start_run(output_directory, {"profile": "demo", "model": model}) as process:
            wait_until(partial(list_descendants, process.pid))
            time.sleep(rng.uniform(5, 20))
            children, signal_time = list_descendants(process.pid), time.monotonic()
            os.killpg(process.pid, signal.SIGINT)
            errors = process.stderr.read()
        exit_seconds.append(time.monotonic() - signal_time)
        assert process.returncode == 130 and "Traceback" not in errors and not select_running(children), errors
    return f"Five interrupts: exited after {min(exit_seconds):.1f} to {max(exit_seconds):.1f} s, with no process left"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, FakeServer() as server:
        directory, settings = Path(name), STUDY | {"base_url": server.url}
        with start_run(reference := directory / "reference", settings):
            wait_until((reference / ".lock").exists)
            start_time = time.monotonic()
        print(check_kills(directory, settings, reference, options.kills, time.monotonic() - start_time), flush=True)
        print(check_full_disks(directory, settings, reference), flush=True)
        print(check_concurrent_starts(directory, settings, reference), flush=True)
        print(check_interrupts(directory, options.model))


if __name__ == "__main__":
    main()
