"""A study on a Ray cluster on loopback."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
from fake_server import FakeServer
from processes import assert_runs_equal

from dial_nb import load_results, load_trees, record_trees, run_study

pytest.importorskip("ray")
pytestmark = pytest.mark.slow
BIN_DIRECTORY = Path(sys.executable).parent
STUDY = {
    "env": "two_source,test_cluster:make_crashing_corridor",
    "model": "uniform",
    "methods": "base_only,random,dial",
    "seeds": "0,1",
    "explore": 12,
    "episodes": 8,
    "concurrency": 2,
}


def make_crashing_corridor():
    "Return a corridor that kills its Ray worker once, when seed 0 has stored 18 episodes."
    from dial_nb.envs.corridor import Corridor

    class CrashingCorridor(Corridor):
        def start(self, task):
            directory = Path(os.environ.get("CRASH_RUN_DIRECTORY", "/nowhere"))
            episode_counts = [
                path.read_bytes().count(b"\n") for path in directory.glob("cells/test*/seed-0/episodes.jsonl")
            ]
            if max(episode_counts, default=0) >= 18 and not (directory / ".killed").exists():
                (directory / ".killed").write_text(str(episode_counts[0]))
                os.kill(os.getpid(), signal.SIGKILL)
            return super().start(task)

    return CrashingCorridor()


@pytest.fixture(scope="module")
def crash_directory(tmp_path_factory):
    "The output directory of the run whose worker is killed."
    return tmp_path_factory.mktemp("crash") / "ray"


@pytest.fixture(scope="module")
def cluster(crash_directory, tmp_path_factory):
    "Start a cluster. Yield its address, and the environment variables that restrict Ray to loopback."
    home = tmp_path_factory.mktemp("h")
    # Without this file Ray queries cloud metadata endpoints, even with usage reports disabled.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    ray_variables = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    ray_variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    ray_variables |= {"RAY_USAGE_STATS_REPORT_URL": ""}  # Otherwise Ray reports that reporting is disabled
    environment = os.environ | ray_variables | {"PYTHONPATH": str(Path(__file__).parent)}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = ["--head", "--block", f"--port={port}", "--num-cpus=1", "--include-dashboard=false", "--no-monitor"]
    options += ["--object-store-memory=100000000"]
    command, log = [BIN_DIRECTORY / "ray", "start", *options], home / "log"
    head_environment = environment | {"CRASH_RUN_DIRECTORY": str(crash_directory), "PYTHONUNBUFFERED": "1"}
    with log.open("w") as output, subprocess.Popen(command, env=head_environment, stdout=output, stderr=output) as head:
        try:
            while "Ray runtime started" not in log.read_text():
                assert head.poll() is None, log.read_text()
                time.sleep(0.1)
            yield f"127.0.0.1:{port}", environment
        finally:
            head.terminate()


def test_ray_matches_a_single_process_after_a_worker_is_killed(cluster, crash_directory, tmp_path):
    address, environment = cluster
    options = [f"--{name}={value}" for name, value in STUDY.items()]
    subprocess.run(
        [BIN_DIRECTORY / "dial", "run", f"--ray={address}", "--out=ray", *options],
        cwd=crash_directory.parent,
        env=environment,
        check=True,
    )
    assert 18 <= int((crash_directory / ".killed").read_text()) < 36

    distributed, single = load_results(crash_directory), run_study(tmp_path / "one", quiet=True, **STUDY)
    pd.testing.assert_frame_equal(distributed.table, single.table)
    assert_runs_equal(distributed.run, single.run)
    assert distributed.gates == single.gates and len(distributed.run.episodes) == 4 * 36


def test_ray_records_the_trees_of_a_single_process(cluster, tmp_path):
    address, environment = cluster
    study = STUDY | {"env": "dial_nb.envs.corridor:Corridor", "methods": "catts", "explore": 2, "episodes": 2}
    study["optimizer"] = "per_action,vote@2"
    options = [f"--{name}={value}" for name, value in study.items()]
    command = [BIN_DIRECTORY / "dial", "record", f"--ray={address}", "--out=ray", *options]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    distributed, single = load_trees(tmp_path / "ray"), record_trees(tmp_path / "one", quiet=True, **study)
    pd.testing.assert_frame_equal(distributed.nodes, single.nodes)
    pd.testing.assert_frame_equal(distributed.branches, single.branches)


def test_ray_tasks_share_one_token_budget(cluster, tmp_path):
    address, environment = cluster
    options = ["--env=dial_nb.envs.corridor:Corridor", "--methods=always_trigger", "--seeds=0,1", "--episodes=20"]
    with FakeServer() as server:
        options += [f"--base-url={server.url}", "--budget-tokens=3000", f"--ray={address}", "--out=ray"]
        subprocess.run([BIN_DIRECTORY / "dial", "run", *options], cwd=tmp_path, env=environment, check=True)
    assert 3000 <= sum(server.token_counts) < 3000 + max(server.token_counts)
