"""The FEVER environment and its Wikipedia corpus."""

import json
import unicodedata
import zipfile
from collections import defaultdict

import pytest
from benchmark_data import (
    SAMPLES_DIRECTORY,
    collect_agent_inputs,
    needs_samples,
    serve_directory,
    write_json_lines,
    write_parquet,
)
from conftest import apply_actions

from dial_nb.core.errors import DialError
from dial_nb.core.parameters import IS_COMMAND_LINE
from dial_nb.envs import make
from dial_nb.envs.retrieval import fever, wikipedia
from dial_nb.envs.retrieval.fever import LABELS

pytestmark = pytest.mark.usefixtures("data_cache")

PAGE_LINES = {
    "Kelby": "0\tKelby may refer to :\n1\t",
    "Kelby_-LRB-town-RRB-": "0\tKelby -LRB- pop. 900 -RRB- is inland .\tin\tIn\n1\t\nbroken\n2\tIt has a mill .",
    "The_Kelby_-LRB-1999_film-RRB-": "0\tThe Kelby is a film .",
    "Zoë_Marsh": "0\tZoë Marsh is a potter .",
    "Zoë": "0\tZoë is a name .",
    "There": "0\tThere is a word .",
    "Port": "0\tA port has ships .",
    "C": "0\tC is a letter .",
    "C++": "0\tC++ is a language .",
    "": "",
}
PAGES = [{"id": page, "text": "", "lines": lines} for page, lines in PAGE_LINES.items()]
NO_EVIDENCE = {"label": "NOT ENOUGH INFO", "verifiable": "NOT VERIFIABLE", "evidence": [[[1, None, None, None]]]}
CLAIMS = [
    {"id": 1, "claim": "Kelby is a port town.", "label": "REFUTES", "evidence": [[[1, 1, "Kelby_-LRB-town-RRB-", 0]]]},
    {"id": 2, "claim": "There is a Kelby film by Zoë Marsh.", **NO_EVIDENCE},
]
ACTIONS = ["search[Kelby]", "search[Kelby (town)]", "lookup[mill]", "finish[REFUTES]"]


@pytest.fixture
def make_fever(tmp_path):
    write_json_lines(tmp_path / "release/wiki-pages/wiki-001.jsonl", PAGES)
    return lambda *claims: make("fever", data=write_json_lines(tmp_path / "release/paper_dev.jsonl", claims))


def test_only_the_gold_label_succeeds(make_fever):
    env = make_fever(*CLAIMS)
    for task, gold_label in (("1", "REFUTES"), ("2", "NOT ENOUGH INFO")):
        for label in (*LABELS, "maybe", gold_label.lower()):
            state = apply_actions(env, task, f"finish[{label}]")
            assert state.done
            assert state.success == state.reward == state.metrics["label_accuracy"] == (label.upper() == gold_label)
    assert apply_actions(env, "2", *["search[Port]"] * 8).metrics == {"label_accuracy": 0}


@pytest.mark.parametrize("gold", [NO_EVIDENCE, {"label": "SUPPORTS", "evidence": [[[1, 1, "Port", 0]]]}])
def test_gold_data_changes_neither_agent_inputs_nor_the_group(make_fever, gold):
    env, changed_env = make_fever(CLAIMS[0]), make_fever(CLAIMS[0] | gold)
    assert collect_agent_inputs(env, "1", ACTIONS) == collect_agent_inputs(changed_env, "1", ACTIONS)
    assert env.group("1") == changed_env.group("1")


def test_claims_about_one_subject_share_a_group(make_fever):
    env = make_fever(*CLAIMS, *({"id": number, "claim": "Nobody knows.", **NO_EVIDENCE} for number in (3, 4)))
    assert env.group("1") == env.group("2")
    assert len({env.group(task) for task in "234"}) == 3


def test_initial_observation_offers_the_pages_that_the_claim_mentions(make_fever):
    env = make_fever(*CLAIMS)
    assert env.reset("1").observation.endswith("Pages: Kelby (town) | The Kelby (1999 film)")
    assert env.reset("2").observation.endswith("Pages: The Kelby (1999 film) | Zoë Marsh | Kelby (town)")


@pytest.mark.parametrize(
    ("query", "observation"),
    [
        ("kelby (TOWN)", "Kelby (town): Kelby (pop. 900) is inland. It has a mill."),
        (unicodedata.normalize("NFD", "Zoë Marsh"), "Zoë Marsh: Zoë Marsh is a potter."),
        ("C++", "C++: C++ is a language."),
        ("C", "C: C is a letter."),
        ("Kelby", "No such page. Pages: Kelby (town) | The Kelby (1999 film)"),
        ("where was zoë marsh born", "No such page. Pages: Zoë Marsh"),
        ("'; DROP TABLE pages; --", "No such page."),
        ("\ud800", "No such page."),
    ],
    ids=range(8),
)
def test_search_returns_the_page_or_suggestions(make_fever, query, observation):
    assert (
        apply_actions(make_fever(*CLAIMS), "1", f"search[{query}]").observation
        == f"{observation}\nClaim: Kelby is a port town."
    )


def test_hub_format_gives_the_same_episode(tmp_path, make_fever):
    rows = [
        {"id": claim["id"], "claim": claim["claim"], "label": claim["label"], "evidence_wiki_url": page}
        for claim, page in ((CLAIMS[0], "Absent"), (CLAIMS[0], "Port"), (CLAIMS[1], ""))
    ]
    claims = write_parquet(tmp_path / "hub/v1.0/paper_dev/0000.parquet", rows)
    write_parquet(tmp_path / "hub/wiki_pages/wikipedia_pages/0000.parquet", PAGES)
    official = make_fever(*CLAIMS)
    for data in (tmp_path / "hub", claims.parent, claims):
        env = make("fever", data=data)
        assert (env.tasks(), env.notes()) == (official.tasks(), official.notes())
        assert collect_agent_inputs(env, "1", ACTIONS) == collect_agent_inputs(official, "1", ACTIONS)


def test_without_data_the_files_are_downloaded_and_indexed_once(tmp_path, monkeypatch):
    write_json_lines(tmp_path / "paper_dev.jsonl", CLAIMS)
    with zipfile.ZipFile(tmp_path / "wiki-pages.zip", "w") as archive:
        archive.write(write_json_lines(tmp_path / "pages", PAGES), "wiki-pages/wiki-001.jsonl")
    with serve_directory(tmp_path) as (url, served_paths):
        monkeypatch.setattr(fever, "DOWNLOAD_URL", url)
        first = make("fever")
        monkeypatch.delattr(wikipedia, "_build_index")
        second = make("fever")
    assert len(served_paths) == 2
    assert first.notes() == second.notes() == ["Skipped pages without a title or text: 2 (the first is page 1)."]
    assert apply_actions(second, "1", *ACTIONS).success and tmp_path.name not in json.dumps(second.describe())


def test_unusable_claims_are_counted_and_corrupt_records_are_located(tmp_path, make_fever):
    claim_without_pages = CLAIMS[0] | {"id": 4, "evidence": [[[1, 1, "Absent", 0]]]}
    env = make_fever(*CLAIMS, {"id": 3, "claim": "Unlabelled."}, CLAIMS[0] | {"label": "SUPPORTS"}, claim_without_pages)
    assert env.tasks() == ["1", "2", "4"]
    for note in ("without text or a label: 1", "repeat an id: 1", "all missing: 1"):
        assert note in " ".join(env.notes())
    with pytest.raises(DialError, match=r"paper_dev\.jsonl, line 2 is not a FEVER claim: its label 'TRUE'"):
        make_fever(CLAIMS[0], CLAIMS[1] | {"label": "true"})
    write_json_lines(tmp_path / "release/wiki-pages/wiki-002.jsonl", [PAGES[0], {"id": "Orton"}])
    with pytest.raises(DialError, match=r"wiki-002\.jsonl, line 2 .* no field 'lines'"):
        make_fever(*CLAIMS)


def test_wiki_option_locates_pages_in_another_directory(tmp_path):
    claims = write_json_lines(tmp_path / "a/b/c/claims.jsonl", CLAIMS)
    with IS_COMMAND_LINE.set(True), pytest.raises(DialError, match="--option wiki=PATH"):
        make("fever", data=claims)
    assert apply_actions(
        make("fever", data=claims, wiki=write_json_lines(tmp_path / "pages.jsonl", PAGES)), "1", *ACTIONS
    ).success


@needs_samples
@pytest.mark.slow
def test_sample_gold_labels_succeed_and_do_not_leak(tmp_path):
    claims = [
        json.loads(line) for line in (SAMPLES_DIRECTORY / "fever/claims_dev_sample.jsonl").read_text().splitlines()
    ]
    env, labels = make("fever", data=SAMPLES_DIRECTORY / "fever"), defaultdict(list)
    unlabeled_path = write_json_lines(tmp_path / "unlabelled.jsonl", [claim | NO_EVIDENCE for claim in claims])
    unlabeled_env = make("fever", data=unlabeled_path, wiki=SAMPLES_DIRECTORY / "fever")
    for claim in claims:
        task, initial_state = str(claim["id"]), env.reset(str(claim["id"]))
        assert [label for label in LABELS if env.step(initial_state, f"finish[{label}]").success] == [claim["label"]]
        assert env.step(initial_state, initial_state.actions[0]).evidence
        assert collect_agent_inputs(env, task, initial_state.actions[:1]) == collect_agent_inputs(
            unlabeled_env, task, initial_state.actions[:1]
        )
        assert env.group(task) == unlabeled_env.group(task)
        labels[env.group(task)].append(claim["label"])
    # The sample was drawn from 46 subjects, each with claims of both kinds.
    large_groups = [set(group) for group in labels.values() if len(group) > 5]
    assert len(large_groups) == 46 and all("NOT ENOUGH INFO" in group and len(group) > 1 for group in large_groups)
