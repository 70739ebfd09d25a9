"""Fixtures and helpers that the test modules share."""

import functools

import pytest

from dial_nb import load_run
from dial_nb.core.supervisor import run_blocking
from dial_nb.study.execution import execute_study
from dial_nb.study.settings import read_settings


@pytest.fixture
def data_cache(tmp_path, monkeypatch):
    "An empty directory for downloads and indexes, in place of the user's."
    monkeypatch.setenv("DIAL_DATA_CACHE", str(tmp_path / "data-cache"))
    return tmp_path / "data-cache"


def apply_actions(env, task, *actions):
    "Return the state of `env` after `actions` on `task`."
    return functools.reduce(env.step, actions, env.reset(task))


def execute_test_study(output_directory, **settings):
    "Run a study, by default on `two_source`, without writing result files. Return the stored run."
    run_blocking(execute_study(read_settings(**{"env": "two_source"} | settings), output_directory, quiet=True))
    return load_run(output_directory)
