"""A cache serves only its own model's replies, on any file system and to several processes."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from conftest import execute_test_study
from fake_server import FakeServer
from proxy import Proxy

from dial_nb import DialError
from dial_nb.envs.datasets.indexes import Index
from dial_nb.llm import reply_store
from dial_nb.llm.cache import Cache

pytestmark = pytest.mark.slow

SETTINGS = {"env": "dial_nb.envs.corridor:Corridor", "methods": "base_only", "episodes": 3, "max_steps": 3}


def run_episodes(output_directory, url, **settings):
    return execute_test_study(output_directory, base_url=url, **SETTINGS | settings).episodes


@pytest.mark.parametrize(
    ("behaviors", "roots", "api"),
    [
        ((), (None, None), "auto"),
        (("llamacpp",), (None, None), "auto"),
        (("vllm",), ("alice/model", "bob/model"), "auto"),
        (("vllm",), ("alice/model", "bob/model"), "chat"),
        (("vllm",), ("/checkpoints/a/final", "/checkpoints/b/final"), "auto"),
        (("vllm",), ("/model", "/model"), "auto"),
    ],
)
@pytest.mark.parametrize("cache", ["shared", "first/cache"])
def test_servers_with_one_model_name_do_not_share_replies(behaviors, roots, api, cache, tmp_path):
    with (
        FakeServer(*behaviors, root=roots[0], fixed_action="right") as first,
        FakeServer(*behaviors, root=roots[1], fixed_action="left") as second,
    ):
        first_cache = tmp_path / cache if cache == "shared" else None
        assert run_episodes(tmp_path / "first", first.url, api=api, cache=first_cache).success.all()
        assert not run_episodes(tmp_path / "second", second.url, api=api, cache=tmp_path / cache).success.any()
        first.requests.clear()
        assert run_episodes(tmp_path / "third", first.url, api=api, cache=tmp_path / cache).success.all()
        assert first.get_episode_requests() == []


@pytest.mark.parametrize("name", ["alias", "someone/fake"])
def test_servers_that_report_one_repository_share_replies(name, tmp_path):
    with FakeServer("vllm", name=name) as first, FakeServer("vllm", name=name) as second:
        run_episodes(tmp_path / "first", first.url, cache=tmp_path / "shared")
        run_episodes(tmp_path / "second", second.url, cache=tmp_path / "shared")
    assert first.get_episode_requests() and second.get_episode_requests() == []


def test_a_served_directory_with_new_weights_gets_no_old_replies(tmp_path):
    (directory := tmp_path / "model").mkdir()
    with FakeServer("vllm", root=str(directory)) as server:
        for action in ("right", "left"):
            (directory / "model.safetensors").write_text(action)
            server.fixed_action = action
            episodes = run_episodes(tmp_path / action, server.url, cache=tmp_path / "shared")
            assert set(episodes.success) == {action == "right"}


def test_private_cache_survives_a_change_of_url(tmp_path):
    with FakeServer() as first, FakeServer() as second:
        run_episodes(tmp_path, first.url)
        assert len(run_episodes(tmp_path, second.url, methods="random@0")) == 6
    assert first.get_episode_requests() and second.get_episode_requests() == []


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_larger_model_with_the_backbones_name_gets_its_own_replies(is_shared, tmp_path):
    settings = {"methods": "base_only,always_trigger", "optimizer": "escalate", "larger_model": "fake"}
    settings |= {"larger_token_price": 2, "cache": tmp_path / "shared" if is_shared else None}
    with FakeServer(fixed_action="left") as small, FakeServer(fixed_action="right") as large:
        episodes = run_episodes(tmp_path / "run", small.url, larger_url=large.url, **settings)
    assert episodes.groupby("method").success.mean().to_dict() == {"base_only": 0, "always_trigger": 1}


def test_feature_model_with_the_same_name_on_another_server_is_called(tmp_path):
    settings = {"methods": "dial", "explore": 12, "rollouts": 2, "cache": tmp_path / "shared"}
    with FakeServer() as backbone, FakeServer("invalid_replies") as first, FakeServer("invalid_replies") as second:
        for name, server in {"first": first, "second": second}.items():
            run_episodes(tmp_path / name, backbone.url, feature_url=server.url, **settings)
    assert len(second.get_episode_requests()) == len(first.get_episode_requests()) > 0


def test_replicas_of_different_repositories_are_rejected(tmp_path):
    with FakeServer("vllm", root="alice/model") as first, FakeServer("vllm", root="bob/model") as second:
        urls = [first.url, second.url]
        with pytest.raises(DialError, match="different weights"):
            run_episodes(tmp_path, urls)


def test_a_shared_cache_stores_no_address_and_survives_a_new_password(tmp_path):
    with FakeServer() as server, Proxy(server.url) as proxy:
        for password in ("secret-one", "secret-two"):
            server.requests.clear()
            run_episodes(tmp_path / password, proxy.url.replace("//", f"//ada:{password}@"), cache=tmp_path / "shared")
    content = (tmp_path / "shared" / "replies.sqlite").read_bytes()
    assert server.get_episode_requests() == [] and b"secret" not in content and b"127.0.0.1" not in content


def write_value(directory, key):
    with closing(Cache(directory)) as cache:
        cache.put_value(key, 7)


def test_a_wal_cache_is_converted_without_shared_memory_and_keeps_its_log(tmp_path):
    write_value(tmp_path / "live", b"old")
    (directory := tmp_path / "crashed").mkdir()
    with closing(sqlite3.connect(tmp_path / "live" / "replies.sqlite")) as database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE only_in_log (value)")
        for name in ("replies.sqlite", "replies.sqlite-wal"):
            (tmp_path / "live" / name).copy(directory / name)
    (directory / "replies.sqlite-shm").mkdir()  # Any attempt to map shared memory now fails
    with closing(Cache(directory)) as cache:
        assert cache.get_value(b"old") == 7
        write_value(directory, b"new")
    with closing(sqlite3.connect(directory / "replies.sqlite")) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == ("delete",)
        assert database.execute("SELECT * FROM only_in_log").fetchall() == []


def test_flushed_values_survive_a_process_that_never_commits(tmp_path, monkeypatch):
    monkeypatch.setattr(reply_store, "COMMIT_INTERVAL_SECONDS", 3600)
    with closing(Cache(tmp_path / "live")) as cache:
        for key in (b"complete", b"truncated"):
            cache.put_value(key, [12, "two words\n"] if key == b"complete" else 12345)
            cache.flush()
        (tmp_path / "live").copy(tmp_path / "killed")
    log_path = tmp_path / "killed" / "replies.pending"
    log_path.write_bytes(log_path.read_bytes()[:-2])
    with closing(Cache(tmp_path / "killed")) as cache:
        assert (cache.get_value(b"complete"), cache.get_value(b"truncated")) == ([12, "two words\n"], None)
    assert not list(tmp_path.glob("*/replies.pending"))


WRITER_SCRIPT = """
import pathlib, sys
from dial_nb.llm import reply_store
from dial_nb.llm.cache import Cache
reply_store.COMMIT_INTERVAL_SECONDS = 0.02
cache, process_index = Cache(pathlib.Path(sys.argv[1])), int(sys.argv[2])
print(cache.set_default(b"owner", process_index))
for index in range(200):
    assert cache.get_value(bytes([process_index, index])) is None
    cache.put_value(bytes([process_index, index]), index)
    cache.flush()
cache.close()
"""


def test_concurrent_processes_lose_no_value_and_agree_on_a_default(tmp_path):
    commands = [[sys.executable, "-c", WRITER_SCRIPT, tmp_path, str(index)] for index in range(4)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    owners = {process.communicate()[0] for process in processes}
    with closing(Cache(tmp_path)) as cache:
        values = [cache.get_value(bytes([process, index])) for process in range(4) for index in range(200)]
    assert len(owners) == 1 and values == [*range(200)] * 4


@pytest.mark.parametrize("owner", ["cache", "index"])
def test_an_unclosed_database_is_closed_when_its_owner_is_collected(tmp_path, data_cache, owner):
    if owner == "cache":
        cache = Cache(tmp_path)
        assert cache.get_value(b"missing") is None
        connection = cache._store.connection
        del cache
    else:
        (source := tmp_path / "source.txt").write_text("text")
        connection = Index("test", [source], lambda database, directory: [])._database
    with pytest.raises(sqlite3.ProgrammingError, match="closed database"):
        connection.execute("SELECT 1")
