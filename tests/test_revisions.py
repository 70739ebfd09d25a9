"""Models in an offline Hugging Face cache that gets new commits, and in local directories that get new weights."""

import json
import os
import shutil
from functools import partial

import huggingface_hub.constants
import pandas as pd
import pytest
import tokenizers
import torch
import transformers
from conftest import execute_test_study
from fake_server import FakeServer

from dial_nb import DialError, load_run, plan_study
from dial_nb.core.supervisor import run_blocking
from dial_nb.llm.local.model import TransformersModel
from dial_nb.study.execution import execute_study
from dial_nb.study.settings import read_settings

pytestmark = pytest.mark.slow
SETTINGS = {"env": "dial_nb.envs.corridor:Corridor", "methods": "base_only", "episodes": 2, "max_steps": 2}
SETTINGS |= {"device": "cpu", "precision": "float32", "rollouts": 2, "horizon": 2}
OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40


def save_model(directory, seed):
    "Save a tiny model whose weights and chat template depend on `seed`."
    vocabulary = {token: index for index, token in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    template = str(seed) + "{% for message in messages %}{{ message.content }}~{% endfor %}"
    transformers.TokenizersBackend(tokenizer_object=tokenizer, chat_template=template).save_pretrained(directory)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, initializer_range=0.5, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(directory)


def commit_model(hub_directory, name, commit):
    repository = hub_directory / f"models--{name.replace('/', '--')}"
    save_model(repository / "snapshots" / commit, seed=int(commit != OLD_COMMIT))
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(commit)


@pytest.fixture
def hub_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


run_corridor_study = partial(execute_test_study, **SETTINGS)


@pytest.fixture
def loaded_revisions(monkeypatch):
    "The (name, commit) of each model whose weights are loaded."
    loaded, load_model = set(), transformers.AutoModelForCausalLM.from_pretrained

    def record_load(name, **options):
        loaded.add((name, options["revision"]))
        return load_model(name, **options)

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", record_load)
    return loaded


@pytest.mark.parametrize("has_revisions_file", [True, False])  # Older runs have none
def test_a_resumed_run_loads_the_recorded_backbone_and_larger_model(has_revisions_file, hub_directory, tmp_path):
    settings = {"model": "lab/small", "larger_model": "lab/large", "larger_token_price": 2, "optimizer": "escalate"}
    settings |= {"methods": "always_trigger"}
    for name in ("lab/small", "lab/large"):
        commit_model(hub_directory, name, OLD_COMMIT)
    expected = run_corridor_study(tmp_path / "expected", **settings)
    run_corridor_study(tmp_path / "resumed", **settings | {"episodes": 1})
    if not has_revisions_file:
        (tmp_path / "resumed" / "revisions.json").unlink()
    for name in ("lab/small", "lab/large"):
        commit_model(hub_directory, name, NEW_COMMIT)
    assert plan_study(tmp_path / "resumed", **SETTINGS | settings).cells.episodes.tolist() == [1]
    pd.testing.assert_frame_equal(run_corridor_study(tmp_path / "resumed", **settings).steps, expected.steps, atol=1e-4)
    latest = run_corridor_study(tmp_path / "latest", cache=tmp_path / "expected" / "cache", **settings)
    assert latest.cells[0]["backend"]["revision"] == NEW_COMMIT
    assert latest.steps.token_entropy[0] != pytest.approx(expected.steps.token_entropy[0], abs=1e-3)


def test_a_resumed_run_loads_the_recorded_feature_model(hub_directory, loaded_revisions, tmp_path):
    settings = {"model": "uniform", "feature_model": "lab/features", "explore": 12, "max_steps": 4}
    commit_model(hub_directory, "lab/features", OLD_COMMIT)
    run_corridor_study(tmp_path / "run", **settings)
    commit_model(hub_directory, "lab/features", NEW_COMMIT)
    run_corridor_study(tmp_path / "run", methods="dial", **settings)
    assert loaded_revisions == {("lab/features", OLD_COMMIT)}


def test_hidden_states_come_from_the_recorded_commit_of_the_served_weights(hub_directory, loaded_revisions, tmp_path):
    for name in ("lab/served", "lab/alias"):
        commit_model(hub_directory, name, OLD_COMMIT)
    with FakeServer("vllm", name="lab/alias", root="lab/served") as server:
        settings = {"base_url": server.url, "methods": "dial@probe", "explore": 8}
        run_corridor_study(tmp_path / "run", budget_tokens=1, **settings)
        commit_model(hub_directory, "lab/served", NEW_COMMIT)
        run_corridor_study(tmp_path / "run", **settings)
    assert loaded_revisions == {("lab/served", OLD_COMMIT)}


def test_an_unavailable_or_corrupt_revision_is_named(hub_directory, tmp_path):
    commit_model(hub_directory, "lab/small", OLD_COMMIT)
    run_corridor_study(tmp_path / "run", model="lab/small")
    commit_model(hub_directory, "lab/small", NEW_COMMIT)
    shutil.rmtree(hub_directory / "models--lab--small" / "snapshots" / OLD_COMMIT)
    with pytest.raises(DialError, match=f"at revision {OLD_COMMIT}"):
        run_corridor_study(tmp_path / "run", model="lab/small")
    (tmp_path / "run" / "revisions.json").write_text(json.dumps({"format": "dial-revisions", "version": 1}))
    with pytest.raises(DialError, match=r"revisions\.json is corrupt"):
        run_corridor_study(tmp_path / "run", model="lab/small")


def test_new_weights_with_the_same_size_and_modification_time_get_no_old_replies(tmp_path):
    entropies = []
    for seed in (0, 1):
        save_model(tmp_path / "model", seed)
        for path in (tmp_path / "model").iterdir():
            os.utime(path, (0, 0))
        run = run_corridor_study(tmp_path / str(seed), model=tmp_path / "model", cache=tmp_path / "shared")
        entropies.append(run.steps.token_entropy[0])
    assert entropies[0] != pytest.approx(entropies[1], abs=1e-3)
    assert (
        run_corridor_study(tmp_path / "again", model=tmp_path / "model", cache=tmp_path / "shared").computed_tokens == 0
    )


def test_weights_that_change_before_they_are_loaded_raise_dial_error(tmp_path):
    save_model(tmp_path, 0)
    model = TransformersModel(str(tmp_path))
    save_model(tmp_path, 1)

    async def request_state():
        return await model.compute_hidden_state((1, 2))

    with pytest.raises(DialError, match="changed after the run started"):
        run_blocking(request_state())


def test_a_token_budget_stops_the_embedded_model_and_it_resumes(tmp_path):
    save_model(tmp_path / "model", 0)
    settings = SETTINGS | {"model": tmp_path / "model"}
    remaining = [
        run_blocking(execute_study(read_settings(budget_tokens=1, **settings), tmp_path / "resumed", True))
        for _ in range(8)
    ]
    assert remaining[:3] == [2] * 3 and remaining[-1] == 0
    expected = run_corridor_study(tmp_path / "expected", **settings)
    pd.testing.assert_frame_equal(load_run(tmp_path / "resumed").steps, expected.steps, atol=1e-4)
