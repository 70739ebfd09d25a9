"""The HotpotQA environment and its F1 score."""

import json
import random

import pytest
from benchmark_data import (
    SAMPLES_DIRECTORY,
    collect_agent_inputs,
    needs_samples,
    serve_directory,
    write_json,
    write_json_lines,
    write_parquet,
)
from conftest import apply_actions

from dial_nb.core.errors import DialError
from dial_nb.envs import make
from dial_nb.envs.retrieval import hotpotqa
from dial_nb.envs.retrieval.hotpotqa import compute_f1_score

QUESTION = {
    "_id": "q1",
    "question": "Which river runs through the town where Ida Marsh was born?",
    "answer": "River Lune",
    "type": "bridge",
    "supporting_facts": [["Ida Marsh", 1], ["Kelby (town)", 6], ["Kelby (town)", 902]],
    "context": [
        ["Kelby (town)", [*(f" The town has {count} inns." for count in range(6)), " It is on the River Lune."]],
        ["Ida Marsh", ["Ida Marsh is a potter.", " She was born in Kelby.", " "]],
        ["Salt &amp; Marsh [live]", ["It is a record."]],
        ["Orton", ["Orton has a church."]],
    ],
}
ACTIONS = ["search[Ida Marsh]", "search[nowhere]", "search[Kelby]", "lookup[river]", "sing", "finish[River Lune]"]


def get_result_text(state):
    text, question_line = state.observation.split("\n")
    assert question_line == f"Question: {QUESTION['question']}"
    return text


def convert_to_hub_row(record):
    titles, sentences = zip(*record["context"], strict=True)
    gold_titles, sentence_indices = zip(*record["supporting_facts"], strict=True)
    columns = {
        "context": {"title": titles, "sentences": sentences},
        "supporting_facts": {"title": gold_titles, "sent_id": sentence_indices},
    }
    return {"id": record["_id"], "question": record["question"], "answer": record["answer"], **columns}


@pytest.fixture
def make_hotpotqa(tmp_path):
    return lambda *records, name="hotpotqa": make(name, data=write_json(tmp_path / "dev.json", records))


@pytest.mark.parametrize(
    ("answer", "gold", "expected"),
    [
        ("The U.S.", "US", 1),
        ("New York New York", "New York", 2 / 3),
        ("Lune", "the upper River Lune", 0.5),
        ("well-known", "well known", 0),
        ("yes sir", "yes", 0),
        ("no", "no man", 0),
        ("", "Lune", 0),
    ],
)
def test_f1_follows_the_official_rules(answer, gold, expected):
    assert compute_f1_score(answer, gold) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answer", "success", "f1", "exact"),
    [
        ("the river Lune.", True, 1, 1),
        ("River Wyre", True, 0.5, 0),
        ("big River Wyre", False, 0.4, 0),
        ("", False, 0, 0),
    ],
)
def test_success_requires_f1_of_at_least_one_half(make_hotpotqa, answer, success, f1, exact):
    state = apply_actions(make_hotpotqa(QUESTION), "q1", f"finish[{answer}]")
    assert (state.done, state.success, state.reward) == (True, success, f1)
    assert state.metrics == {"f1": f1, "exact_match": exact}


@pytest.mark.parametrize("name", ["hotpotqa", "hotpotqa@infopoor"])
def test_gold_data_and_paragraph_order_do_not_change_agent_inputs(make_hotpotqa, name):
    gold = {"answer": "Orton", "type": "comparison", "supporting_facts": [["Orton", 0]]}
    changed = QUESTION | gold | {"context": QUESTION["context"][::-1]}
    assert collect_agent_inputs(make_hotpotqa(QUESTION, name=name), "q1", ACTIONS) == collect_agent_inputs(
        make_hotpotqa(changed, name=name), "q1", ACTIONS
    )


def test_inforich_shows_the_supporting_sentences_but_not_the_answer_field(make_hotpotqa):
    env, other = (make_hotpotqa(QUESTION | {"answer": answer}, name="hotpotqa@inforich") for answer in ("Lune", "Wyre"))
    initial_state = env.reset("q1")
    assert initial_state.observation.startswith(
        "Ida Marsh: She was born in Kelby.\nKelby (town): It is on the River Lune.\nQ"
    )
    assert initial_state.evidence == 2
    assert collect_agent_inputs(env, "q1", ACTIONS) == collect_agent_inputs(other, "q1", ACTIONS)


def test_infopoor_cannot_open_the_omitted_pages(make_hotpotqa):
    env = make_hotpotqa(QUESTION, name="hotpotqa@infopoor")
    titles = ["Ida Marsh", "Kelby (town)", "Salt & Marsh [live]"]
    assert env.reset("q1").actions == tuple(f"search[{title}]" for title in titles)
    assert apply_actions(env, "q1", "search[Orton]").observation.startswith("No such page.")


def test_search_and_lookup(make_hotpotqa):
    env = make_hotpotqa(QUESTION)
    assert (
        get_result_text(apply_actions(env, "q1", "search[Salt & Marsh [live]]"))
        == "Salt & Marsh [live]: It is a record."
    )
    assert apply_actions(env, "q1", "lookup[river]").observation.startswith("No page is open")
    page = apply_actions(env, "q1", "Search[ kelby ]")
    assert get_result_text(page).endswith("4 inns. (2 more to look up)") and page.evidence == 5
    assert "search[Kelby (town)]" not in page.actions
    lookup_state = env.step(env.step(page, "search[nowhere]"), "lookup[RIVER]")
    assert (get_result_text(lookup_state), lookup_state.evidence) == ("(Result 1 / 1) It is on the River Lune.", 6)
    assert get_result_text(env.step(lookup_state, "lookup[river]")) == "No more results."
    assert get_result_text(env.step(lookup_state, "lookup[inns]")) == "(Result 1 / 6) The town has 0 inns."


def test_last_step_offers_only_finish_and_the_step_limit_scores_zero(make_hotpotqa):
    env = make_hotpotqa(QUESTION)
    last_state = apply_actions(env, "q1", *["search[Orton]"] * 9)
    assert last_state.actions == () and [form.prefix for form in last_state.forms] == ["finish["]
    final_state = env.step(last_state, "search[Orton]")
    assert (final_state.done, final_state.success, final_state.metrics) == (True, False, {"f1": 0, "exact_match": 0})
    assert env.is_finish("Finish[x]") and not env.is_finish("search[finish]")


def test_every_layout_gives_the_same_episode(tmp_path, make_hotpotqa):
    expected = collect_agent_inputs(make_hotpotqa(QUESTION, name="hotpotqa@inforich"), "q1", ACTIONS)
    other = QUESTION | {"_id": "other"}
    write_json(tmp_path / "official/hotpot_dev_distractor_v1.json", [QUESTION])
    write_json(tmp_path / "official/hotpot_dev_fullwiki_v1.json", [other])
    write_json(tmp_path / "official/hotpot_train_v1.1.json", [other])
    write_parquet(tmp_path / "hub/distractor/validation-00000-of-00001.parquet", [convert_to_hub_row(QUESTION)])
    write_parquet(tmp_path / "hub/distractor/train-00000-of-00002.parquet", [convert_to_hub_row(other)])
    write_parquet(tmp_path / "hub/fullwiki/validation-00000-of-00001.parquet", [convert_to_hub_row(other)])
    write_json_lines(tmp_path / "export/part.jsonl", [convert_to_hub_row(QUESTION)])
    for directory in ("official", "hub", "hub/distractor", "export"):
        env = make("hotpotqa@inforich", data=tmp_path / directory)
        assert env.tasks() == ["q1"] and collect_agent_inputs(env, "q1", ACTIONS) == expected
        assert tmp_path.name not in json.dumps(env.describe())
    for directory in ("official", "hub"):
        assert make("hotpotqa", data=tmp_path / directory, split="train").tasks() == ["other"]


def test_without_data_the_files_are_downloaded(tmp_path, monkeypatch, data_cache):
    write_parquet(tmp_path / "validation-00000-of-00001.parquet", [convert_to_hub_row(QUESTION)])
    with serve_directory(tmp_path) as (url, _):
        monkeypatch.setattr(hotpotqa, "DOWNLOAD_URL", url)
        assert make("hotpotqa").tasks() == ["q1"]


def test_unusable_questions_are_counted_and_corrupt_records_are_located(make_hotpotqa):
    unanswered = {key: QUESTION[key] for key in ("question", "context")} | {"_id": "q2"}
    env = make_hotpotqa(QUESTION, QUESTION, unanswered, QUESTION | {"_id": "q3", "context": []})
    assert env.tasks() == ["q1"] and len(env.notes()) == 3
    assert "Skipped questions without an answer: 1 (the first is q2)." in env.notes()
    with pytest.raises(DialError, match=r"no usable HotpotQA question.*without an answer"):
        make_hotpotqa(unanswered)
    for corrupt_fields in ({"context": [["Kelby", "not a list"]]}, {"question": None}, {"context": [["Kelby"]]}):
        with pytest.raises(DialError, match=r"dev\.json, record 2 is not a HotpotQA question"):
            make_hotpotqa(QUESTION, QUESTION | corrupt_fields)
    with pytest.raises(DialError, match="Did you mean 'inforich'"):
        make_hotpotqa(QUESTION, name="hotpotqa@info_rich")


@needs_samples
@pytest.mark.slow
def test_sample_gold_answers_succeed_and_do_not_leak(make_hotpotqa):
    records = json.loads((SAMPLES_DIRECTORY / "hotpotqa/hotpot_dev_distractor_sample.json").read_text())
    env, rng = make("hotpotqa", data=SAMPLES_DIRECTORY / "hotpotqa"), random.Random(0)
    unlabeled_env = make_hotpotqa(*(record | {"answer": "?x", "supporting_facts": []} for record in records))
    assert env.tasks() == [record["_id"] for record in records]
    for record in records:
        task = record["_id"]
        assert apply_actions(env, task, f"finish[{record['answer']}]").metrics["exact_match"] == 1
        assert not apply_actions(env, task, "finish[xyzzy]").success
        searches = rng.sample(env.reset(task).actions, 2)
        assert all(apply_actions(env, task, search).evidence for search in searches)
        assert collect_agent_inputs(env, task, searches) == collect_agent_inputs(unlabeled_env, task, searches)
