"""`read_log` on each supported file format, and its errors on invalid files."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

from dial_nb import DialError, read_log

FRAME = pd.DataFrame(
    {
        "environment": "café",
        "episode": [1, 1, 2, 2, 3],
        "token_entropy": [0.25, 1.5, np.nan, -0.125, 2.0],
        "tokens": [822, 1284, 90, 15000, 7],
        "is_finish": [False, True, False, False, True],
        "note": ["ok", "slow, retried", 'a "word"', "two\nlines", "ok"],
        "utility": [1, 0, 0, 1, 0],
    }
)
CSV = FRAME.to_csv(index=False)
GERMAN = FRAME.to_csv(index=False, sep=";", decimal=",")
HEADER, BODY = CSV.split("\n", 1)
RECORDS = json.loads(FRAME.to_json(orient="records"))
TEXTS = {
    "plain.csv": CSV,
    "index.csv": FRAME.to_csv(),
    "tabs.tsv": FRAME.to_csv(index=False, sep="\t"),
    "german.csv": GERMAN.replace("1284", "1.284"),
    "thousands.csv": CSV.replace("1284", '"1,284"'),
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "title.csv": 'Agent log, "March\nsep=,\n\n' + CSV,
    "empty_rows.csv": f"{HEADER}\n\n,,,,,,\n{BODY}\n\n",
    "units.csv": f"{HEADER}\n,-,nats,-,,,-\n{BODY}",
    "fenced.csv": f"```csv\n{CSV}```\n",
    "totals.csv": CSV + "Total,9,3.625,17203,,,2\n\nExported on Monday\n",
    "title_case.csv": f"{HEADER.replace('_', ' ').title()}\n{BODY.replace('True', 'TRUE').replace('False', 'no')}",
    "accounts.csv": CSV.replace("-0.125", "(0.125)").replace("0.25", "25%").replace(",90,", ",$90,"),
    "errors.csv": CSV.replace("2,,", "2,#N/A,"),
    "escapes.csv": CSV.replace(",ok", ",\x1b[32mok\x1b[0m 肩捐缓翻"),
    "concatenated.csv": f"{HEADER}\n" + BODY.replace("café,3", f"{HEADER}\ncafé,3"),
    "array.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": 1, "steps": RECORDS}),
    "columns.json": FRAME.to_json(),
    "split.json": FRAME.to_json(orient="split"),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "trailing_comma.json": json.dumps(RECORDS)[:-1] + ",]",
    "concatenated.json": "".join(json.dumps(record, indent=2) for record in RECORDS),
    "lines.json": FRAME.to_json(orient="records", lines=True),
}
WRITERS = {
    "log.parquet": FRAME.assign(screenshot=b"\xff\xd8", embedding=[[0.5, 1.5]] * 5).to_parquet,
    "indexed.parquet": FRAME.set_index("episode").to_parquet,
    "log.xlsx": lambda path: FRAME.to_excel(path, startrow=3, startcol=1),
    "log.csv.gz": lambda path: path.write_bytes(gzip.compress(CSV.encode())),
    "unicode.txt": lambda path: path.write_bytes(TEXTS["tabs.tsv"].encode("utf-16")),
    "western.csv": lambda path: path.write_bytes(CSV.encode("cp1252")),
    **{name: lambda path, text=text: path.write_bytes(text.encode()) for name, text in TEXTS.items()},
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_file_format_gives_the_same_log(name, tmp_path):
    WRITERS[name](tmp_path / name)
    log = read_log(tmp_path / name)
    assert log.signals == ["token_entropy", "tokens", "is_finish"] and log.label == "utility"
    numbers = [*log.signals, "utility"]
    pd.testing.assert_frame_equal(log.steps[numbers], FRAME[numbers].astype(float))
    assert log.steps.episode.tolist() == [0, 0, 1, 1, 2] and set(log.steps.environment) == {"café"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("log.csv", "", "no steps"),
        ("log.csv", HEADER, "no steps"),
        ("log.csv", CSV.replace("1284", "about 1284").replace("\n", "\n\n", 1), "row 4, 'tokens' is 'about 1284'"),
        ("log.csv", CSV.replace('"slow, retried"', "slow, retried"), "Row 3 has more fields"),
        ("log.csv", CSV.replace("café,3", "café,"), "row 6, 'episode' is empty"),
        ("log.csv", CSV.replace("note", "Tokens"), "two columns named"),
        ("log.csv", CSV.replace("utility", "helped"), "columns={'utility': 'NAME'}"),
        ("log.csv", "episode;tokens;utility\n1;1,284;0\n2;822;1", "decimals or thousands"),
        ("log.csv", "episode,x,triggered,utility\n1,1,2,0", "must be 0 or 1"),
        ("log.csv", "episode,x,triggered,utility\n1,1,0,0", "No step that triggered"),
        ("log.csv", "episode,success,utility\n1,1,0", "no numeric signal: success is an outcome"),
        ("log.jsonl", '{"episode": 1}\n{"episode": ', "Line 2"),
        ("log.json", "[1, 2]", "must be an object"),
        ("log.parquet", CSV, "cannot be"),
        ("log.xlsx", CSV, "cannot be read as a .xlsx"),
    ],
)
def test_an_invalid_file_raises_a_one_line_error(name, text, message, tmp_path):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(DialError, match=message) as caught:
        read_log(tmp_path / name)
    assert "\n" not in str(caught.value) and name in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("name", ["é", "Größe", "ρ×€", "привет", "肩捐缓翻", "😀", "charset=latin1 é"])
def test_a_small_unicode_file_is_decoded_exactly(name, encoding, tmp_path):
    (path := tmp_path / "log.csv").write_text(f"environment,episode,x,utility\n{name},1,0.5,1\n", encoding=encoding)
    assert read_log(path).steps.environment.tolist() == [name]


def test_a_binary_file_is_rejected(tmp_path):
    (path := tmp_path / "log.csv").write_bytes(bytes(range(256)))
    with pytest.raises(DialError, match="not text in UTF-8"):
        read_log(path)


def test_a_missing_file_is_reported_with_its_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DialError) as caught:
        read_log("missing.csv")
    assert str(caught.value).startswith(f"{tmp_path / 'missing.csv'} does not exist")


def test_numeric_workbook_cells_do_not_determine_the_decimal_separator(tmp_path):
    path = tmp_path / "log.xlsx"
    pd.DataFrame({"episode": [1, 2], "tokens": ["1.284", 822], "utility": [0, 1]}).to_excel(path)
    with pytest.raises(DialError, match="decimals or thousands"):
        read_log(path)
    assert read_log(path, decimal=",").steps.tokens.tolist() == [1284, 822]


def test_names_keep_their_spelling_and_identifiers_and_outcomes_are_not_signals(tmp_path):
    excluded = ["requestId", "Unnamed: 0", "success", "final_reward", "answer_f1", "timestamp", "run", "total_steps"]
    signals = ["KL", "topMargin", "margin", "probability"]
    FRAME[["episode", "utility"]].assign(**dict.fromkeys(excluded + signals, 2.5)).to_csv(
        tmp_path / "a.csv", index=False
    )
    log = read_log(tmp_path / "a.csv")
    assert log.signals == signals and len(log.unused) == len(excluded)


def test_parameters_select_columns():
    frame = FRAME.rename(columns={"episode": "Chat", "utility": "helped"}).assign(prev_reward=1.0, step=0)
    roles = {"episode": "chat", "utility": "helped"}
    assert read_log(frame, roles, signals=["prev_reward", "step"]).signals == ["prev_reward", "step"]
    assert read_log(frame, roles, ignore="tokens").signals == ["token_entropy", "is_finish"]
    with pytest.raises(DialError, match="read as the utility"):
        read_log(frame, roles, signals="helped")


def test_a_step_that_did_not_trigger_has_no_label():
    log = read_log(FRAME.assign(triggered=[1, 0, 1, 1, 0], utility=[0.5, 0, -0.25, 0, 0]))
    assert log.label == "gain"
    assert log.steps[["utility", "gain"]].dropna().to_dict("list") == {"utility": [1, 0, 0], "gain": [0.5, -0.25, 0]}


def test_the_papers_log_format_is_read_unchanged(tmp_path):
    rng, records = np.random.default_rng(0), []
    for seed, episode, step in np.ndindex(2, 5, 3):
        proposed, margin = rng.random(), rng.choice([0, 0.04, 0.6])
        record = {"environment": "hotpotqa", "episode": episode, "step": step, "seed": seed, "utility": margin}
        record |= {"proposed_action": 1, "proposed_action_text": "search[x]", "proposed_value": proposed}
        record |= {"best_action": 2, "best_value": proposed + margin, "decision_changed": bool(margin)}
        record |= {"is_finish_best": False, "finish_shortcut": False, "num_actions_evaluated": 5}
        records.append(record | {"step_count": step, "token_entropy": rng.random(), "test_pass_rate": None})
    path = tmp_path / "phase1_signal_data.json"
    path.write_text(json.dumps(records, indent=2))
    log = read_log(path)
    assert log.signals == ["step_count", "token_entropy"] and log.labels == ["utility"]
    assert log.steps.utility.tolist() == [record["utility"] > 0 for record in records]
    assert log.steps.episode.nunique() == log.steps.group.nunique() == 10
    with pytest.raises(DialError, match="cannot be a signal"):
        read_log(path, signals="best_value")


@pytest.mark.parametrize("columns", [None, {"utility": "outcome"}, {"outcome": "outcome"}])
def test_a_trials_outcome_is_never_read_as_utility(columns):
    trial = FRAME.rename(columns={"utility": "outcome"}).assign(triggered=1, probability=0.5)
    trial["episode"] = range(len(trial))
    if columns == {"utility": "outcome"}:
        with pytest.raises(DialError, match="randomised trial"):
            read_log(trial, columns)
    else:
        assert read_log(trial, columns).labels == ["gain"]


def test_optimizers_are_not_pooled_by_default():
    default, variant = FRAME.assign(optimizer="per_action"), FRAME.head(2).assign(optimizer="per_action@h5")
    combined = pd.concat([default, variant, variant.assign(environment="other")])
    log = read_log(combined)
    assert [(len(steps), log.get_cell_metadata(cell)["optimizer"]) for cell, steps in log.iterate_cells()] == [
        (5, "per_action"),
        (2, "per_action@h5"),
    ]
    assert "2 steps of another optimizer (per_action@h5)" in repr(log)
    assert len(read_log(combined, optimizer="per_action@h5").steps) == 4
    two_optimizers = pd.concat([default, FRAME.assign(optimizer="vote")])
    with pytest.raises(DialError, match="several optimizers: per_action, vote"):
        read_log(two_optimizers)
    assert len(read_log(two_optimizers, ignore="optimizer").steps) == 10


def make_wide_log():
    rng, index = np.random.default_rng(0), np.arange(300)
    columns = {"episode": index // 3, "entropy": rng.random(300), "utility": rng.integers(0, 2, 300)}
    return pd.DataFrame(columns | {"tool": rng.choice(["search", "none", None], 300)})


def test_categories_are_kept_and_other_text_is_not(tmp_path):
    frame = make_wide_log()
    frame = frame.assign(
        reply=[f"Reply {index}" for index in frame.index],
        user_id=frame.episode.mod(25).map("user {}".format),
        day_of_run="2026-01-" + frame.episode.mod(20).add(10).astype(str),
        answer=[str(index) if index % 10 else "x+1" for index in frame.index * 7 % 299],
        approved=np.resize(["yes", "no"] * 5 + ["maybe"], 300),
    )
    frame.to_csv(tmp_path / "log.csv", index=False)
    log = read_log(tmp_path / "log.csv")
    assert (log.signals, log.categories, log.named_categories) == (["entropy"], ["tool", "approved"], [])
    pd.testing.assert_series_equal(log.steps.tool, frame.tool.astype("category"))
    assert log.unused == {
        "reply": "text",
        "user_id": "an identifier",
        "day_of_run": "a time",
        "answer": "numbers mixed with text, such as 'x+1'",
    }
    named = read_log(frame, signals="tool", ignore="approved")
    assert (named.signals, named.categories, named.named_categories) == ([], ["tool"], ["tool"])
    with pytest.raises(DialError, match="unlike its other numbers"):
        read_log(frame, signals="answer")


def test_required_columns_are_kept_without_becoming_signals():
    frame = make_wide_log().assign(prev_reward=0.5, empty=np.nan, model="qwen")
    log = read_log(frame, required=["prev_reward", "empty", "model", "absent"])
    assert log.signals == ["entropy"] and "absent" not in log.steps
    assert set(log.steps.prev_reward) == {0.5} and log.steps["empty"].isna().all() and set(log.steps.model) == {"qwen"}


@pytest.mark.parametrize("template", ["run-a - {}", "metrics.{}", "eval/{}", "brisk-sun-7 - train/{}"])
def test_a_trackers_names_are_recognised_and_accepted_in_every_option(template, tmp_path):
    plain = make_wide_log().assign(success=lambda frame: frame.episode % 2, _runtime=lambda frame: frame.entropy * 9)
    frame = plain.rename(columns=template.format)
    for name in map(template.format, ["episode", "entropy", "utility"]):
        frame[f"{name}__MIN"] = frame[f"{name}__MAX"] = frame[name]
    frame.to_csv(path := tmp_path / "log.csv", index=False)
    log = read_log(path)
    assert len(log.signals) == len(log.categories) == 1
    assert log.steps[[*log.signals, "utility"]].to_numpy() == pytest.approx(plain[["entropy", "utility"]].to_numpy())
    roles = {role: template.format(role) for role in ("episode", "utility")}
    explicit = read_log(path, roles, signals=template.format("entropy"), ignore=template.format("tool"))
    assert explicit.signals == log.signals == log.select_signals(template.format("entropy")) and not explicit.categories


def test_a_panel_of_several_runs_is_read_one_run_at_a_time():
    frame = pd.concat([make_wide_log().add_prefix(f"{run} - ") for run in ("a", "b")], axis=1)
    with pytest.raises(DialError, match=r"columns=\{'episode': 'NAME'\}"):
        read_log(frame)
    assert read_log(frame, {"episode": "b - episode"}).signals == ["b - entropy"]


def test_a_namespaced_signal_gets_no_role_in_a_plain_log():
    assert "tool/cost" in read_log(make_wide_log().assign(**{"tool/cost": 0.5})).signals
