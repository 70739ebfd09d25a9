"""Commands replace their own output, and never delete or overwrite a user's file."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from dial_nb import DialError, Gate, load_results, load_run, make_report, plan_study, run_study
from dial_nb.cli.main import main
from dial_nb.envs.datasets.cache import get_cache_entry
from dial_nb.paper.report import FILE_NAMES, Report
from dial_nb.report import outputs
from dial_nb.report.legacy_outputs import find_legacy_report, find_legacy_results
from dial_nb.report.outputs import MANIFEST_NAME, OutputDirectory
from dial_nb.stats.simulate import simulate_log
from dial_nb.storage.shard import Shard

ROOT = Path(__file__).parents[1]
STORED_RUN, LEGACY_OUTPUTS = ROOT / "tests/stored/format-1/run", ROOT / "tests/stored/outputs-without-checksums"
SETTINGS = {"env": "two_source", "methods": "base_only,always_trigger", "max_steps": 2, "explore": 4, "episodes": 2}
LOG_COMMANDS = [("fit", "--no-check", "--out"), ("diagnose", "--html")]


def read_tree(directory):
    "Read the content of each file in `directory`, and the target of each symbolic link."
    return {
        str(path.relative_to(directory)): path.readlink() if path.is_symlink() else path.read_bytes()
        for path in directory.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def assert_refused(arguments, directory, names, capsys):
    expected_tree = read_tree(directory)
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 2
    error = capsys.readouterr().err
    assert error.count("\n") == 1 and "Refusing to overwrite" in error and all(name in error for name in names)
    assert read_tree(directory) == expected_tree


def fail_if_called(*args, **kwargs):
    pytest.fail("The conflict was not detected before the expensive work.")


@pytest.fixture
def log_path(tmp_path):
    simulate_log(30, 0.6, seed=3).to_csv(tmp_path / "log.csv", index=False)
    return tmp_path / "log.csv"


@pytest.fixture
def legacy_run(tmp_path):
    shutil.copytree(LEGACY_OUTPUTS / "results", tmp_path / "run")
    return shutil.copytree(STORED_RUN, tmp_path / "run", dirs_exist_ok=True)


def test_report_names_all_conflicts_before_computing(tmp_path, capsys, monkeypatch):
    names = ["figure03.pdf", "table03.tex", "tables.tex"]
    for name in names:
        (tmp_path / name).write_text("user content")
    monkeypatch.setattr(Report, "__getitem__", fail_if_called)
    assert_refused(["report", STORED_RUN, "--out", tmp_path], tmp_path, names, capsys)


@pytest.mark.slow
def test_report_replaces_earlier_reports_and_keeps_other_files(tmp_path, capsys):
    directory = shutil.copytree(ROOT / "figures/published", tmp_path / "paper")
    user_files = {"main.tex": b"a", "figure03.tex": b"b", "table03.pdf": b"c"}
    for name, content in user_files.items():
        (directory / name).write_bytes(content)
    report = make_report(STORED_RUN)
    report.save(directory)
    report.save(tmp_path / "empty")
    assert read_tree(directory) == read_tree(tmp_path / "empty") | user_files
    assert not (directory / "figure03.pdf").exists()

    shutil.copy(ROOT / "figures/published/figure03.pdf", directory)
    with (directory / "table10.tex").open("a") as file:
        file.write("% edited\n")
    assert_refused(["report", STORED_RUN, "--out", directory], directory, ["figure03.pdf", "table10.tex"], capsys)
    with pytest.raises(DialError, match=r"overwrite table10\.tex in"):
        report["table10"].save(directory)


@pytest.mark.parametrize("name", ["measured", "published"])
def test_committed_figures_match_their_manifest(name):
    directory = ROOT / "figures" / name
    assert {*OutputDirectory(directory).check(FILE_NAMES), MANIFEST_NAME} == set(read_tree(directory))


def test_legacy_report_is_migrated(tmp_path):
    directory = shutil.copytree(LEGACY_OUTPUTS / "report", tmp_path / "report")
    make_report(published=True)["table10"].save(directory)
    (backup_directory,) = directory.glob("dial-backup-*")
    assert read_tree(backup_directory.rename(tmp_path / "backup")) == read_tree(LEGACY_OUTPUTS / "report")
    assert {*OutputDirectory(directory).check(FILE_NAMES), MANIFEST_NAME} == set(read_tree(directory))
    assert "Published" in (directory / "table10.tex").read_text()


@pytest.mark.parametrize(
    ("source", "find_files", "name", "old", "new"),
    [
        ("report", find_legacy_report, "report.html", b"<section", b"<p>Note</p><section"),
        ("report", find_legacy_report, "table01.csv", b"\n", b",note\n"),
        ("results", find_legacy_results, "summary.csv", b"base_only", b"note"),
    ],
)
def test_edited_legacy_output_is_backed_up_once(source, find_files, name, old, new, tmp_path, capsys):
    directory = shutil.copytree(LEGACY_OUTPUTS / source, tmp_path / source)
    files = read_tree(directory)
    (directory / name).write_bytes(edited_content := files[name].replace(old, new))
    assert edited_content != files[name]
    for content in (b"first", b"second"):
        OutputDirectory(directory, find_files).write(files | {name: content})
    (backup_directory,) = directory.glob("dial-backup-*")
    assert read_tree(backup_directory) == {name: edited_content} and (directory / name).read_bytes() == b"second"
    assert capsys.readouterr().err.count(str(backup_directory)) == 1


def test_file_without_a_checksum_is_accepted_only_with_identical_content(tmp_path):
    (tmp_path / "a").write_bytes(b"1")
    with pytest.raises(DialError, match="Refusing to overwrite a "):
        OutputDirectory(tmp_path).write({"a": b"2"})
    for content in (b"1", b"2"):
        OutputDirectory(tmp_path).write({"a": content})
    assert read_tree(tmp_path).keys() == {"a", MANIFEST_NAME} and (tmp_path / "a").read_bytes() == b"2"


def test_legacy_table_without_a_report_is_migrated(tmp_path):
    for path in (LEGACY_OUTPUTS / "report").glob("table10.*"):
        shutil.copy(path, tmp_path)
    expected_tree = read_tree(tmp_path)
    make_report(published=True)["table10"].save(tmp_path)
    (backup_directory,) = tmp_path.glob("dial-backup-*")
    assert read_tree(backup_directory) == expected_tree and "Published" in (tmp_path / "table10.tex").read_text()


def test_user_files_in_a_legacy_report_are_not_migrated(tmp_path, capsys):
    directory = shutil.copytree(LEGACY_OUTPUTS / "report", tmp_path / "report")
    names = ["table10.tex", "table10.md", "table10.csv", "tables.tex", "figure07.pdf", "figure07.png", "figure03.pdf"]
    for name in names:
        if name.startswith("figure"):
            Figure().savefig(directory / name)
        else:
            (directory / name).write_bytes((directory / name).read_bytes() + b"% edited\n")
    assert set(read_tree(directory)) - {path.name for path in find_legacy_report(directory)} == set(names)
    assert_refused(["report", STORED_RUN, "--out", directory], directory, names, capsys)


@pytest.mark.parametrize("completed_count", range(4))
def test_interrupted_write_is_completed_by_the_next_one(completed_count, tmp_path, monkeypatch):
    directory, replace, calls = OutputDirectory(tmp_path), Path.replace, []
    directory.write({"a": b"1", "b": b"1", "c": b"1"})

    def replace_until_interrupted(path, target):
        if len(calls) == completed_count:
            raise KeyboardInterrupt
        calls.append(replace(path, target))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_until_interrupted)
        directory.write({"a": b"2", "b": None, "d": b"2", "c": None})
    directory.write({"a": b"3", "b": b"3", "c": None, "d": None})
    assert read_tree(tmp_path).keys() == {"a", "b", MANIFEST_NAME} and (tmp_path / "a").read_bytes() == b"3"


@pytest.mark.parametrize("name", ["a", MANIFEST_NAME])
@pytest.mark.parametrize("is_dangling", [False, True])
def test_symbolic_link_is_neither_replaced_nor_followed(name, is_dangling, tmp_path):
    directory = OutputDirectory(tmp_path / "out")
    directory.write({"a": b"1"})
    (directory.path / name).rename(tmp_path / "target")
    (directory.path / name).symlink_to(tmp_path / ("absent" if is_dangling else "target"))
    expected_tree = read_tree(tmp_path)
    with pytest.raises(DialError, match="symbolic link"):
        directory.write({"a": b"2"})
    assert read_tree(tmp_path) == expected_tree


def test_linked_directory_is_writable_and_hard_link_keeps_its_content(tmp_path):
    OutputDirectory(tmp_path / "out").write({"a": b"1"})
    (tmp_path / "link").symlink_to(tmp_path / "out")
    (tmp_path / "copy").hardlink_to(tmp_path / "out/a")
    (tmp_path / "out/a").chmod(0o600)
    OutputDirectory(tmp_path / "link").write({"a": b"2"})
    assert (tmp_path / "out/a").read_bytes() == b"2" and (tmp_path / "copy").read_bytes() == b"1"
    assert (tmp_path / "out/a").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("text", ["{", json.dumps({"format": outputs.MANIFEST_FORMAT, "version": 1, "sha256": [1]})])
def test_corrupt_manifest_is_named(text, tmp_path):
    (tmp_path / MANIFEST_NAME).write_text(text)
    with pytest.raises(DialError, match=MANIFEST_NAME):
        OutputDirectory(tmp_path).write({"a": b"1"})
    assert read_tree(tmp_path) == {MANIFEST_NAME: text.encode()}


@pytest.mark.parametrize("command", LOG_COMMANDS)
def test_log_command_replaces_its_output_and_an_empty_file(command, log_path, tmp_path):
    (path := tmp_path / "output").touch()
    arguments = [command[0], str(log_path), *command[1:], str(path)]
    assert main(arguments) == 0
    first_content = path.read_bytes()
    simulate_log(30, -0.6, seed=4).to_csv(log_path, index=False)
    assert main(arguments) == 0
    assert first_content != path.read_bytes() and read_tree(tmp_path).keys() == {"log.csv", "output"}


@pytest.mark.parametrize("command", LOG_COMMANDS)
@pytest.mark.parametrize("content", ['{"threshold": 1}', "<!doctype html>\n<p>Notes</p>", "<!doctype html>"])
def test_log_command_refuses_before_reading_the_log(command, content, log_path, tmp_path, capsys, monkeypatch):
    (path := tmp_path / "output").write_text(content)
    monkeypatch.setattr("dial_nb.logs.reader.read_log", fail_if_called)
    assert_refused([command[0], log_path, *command[1:], path], tmp_path, ["output"], capsys)


def test_legacy_page_is_replaced_and_edited_page_is_not(log_path, tmp_path, capsys):
    path = shutil.copy(LEGACY_OUTPUTS / "diagnosis.html", tmp_path / "page.html")
    arguments = ["diagnose", str(log_path), "--html", str(path)]
    assert main(arguments) == 0
    (backup,) = tmp_path.glob("dial-backup-*/page.html")
    assert backup.read_bytes() == (LEGACY_OUTPUTS / "diagnosis.html").read_bytes()
    path.write_bytes(path.read_bytes().replace(b"<h1>Diagnosis", b"<h1>Results"))
    assert_refused(arguments, tmp_path, ["page.html"], capsys)


def test_gate_does_not_replace_another_document(legacy_run):
    expected_tree = read_tree(legacy_run)
    for name in ("run.json", "summary.csv", "cells"):
        with pytest.raises(DialError, match=f"Refusing to overwrite {name}"):
            Gate({}, 0.0).save(legacy_run / name)
    assert read_tree(legacy_run) == expected_tree


@pytest.mark.slow
def test_legacy_run_resumes_and_its_edited_results_are_kept(legacy_run, capsys):
    results = run_study(legacy_run, quiet=True, **SETTINGS | {"episodes": 3})
    assert (legacy_run / "summary.csv").read_text() == results.table.to_csv(index=False)
    assert results.table.episodes.max() == 3
    (legacy_run / "summary.csv").write_text(results.table.round(1).to_csv(index=False))
    options = [f"--{name.replace('_', '-')}={value}" for name, value in (SETTINGS | {"episodes": 4}).items()]
    assert_refused(["run", *options, "--out", legacy_run], legacy_run, ["summary.csv"], capsys)
    with pytest.raises(DialError, match=r"summary\.csv"):
        plan_study(legacy_run, **SETTINGS)


def test_user_files_in_a_legacy_run_are_not_migrated(legacy_run, capsys):
    (legacy_run / "pareto.csv").write_text("method,note\ndial,best\n")
    Figure().savefig(legacy_run / "frontier.png", dpi=150)
    assert len(list(find_legacy_results(legacy_run))) == 5
    assert_refused(["demo", "--out", legacy_run], legacy_run, ["pareto.csv", "frontier.png"], capsys)


@pytest.mark.slow
def test_results_display_the_figure_of_their_table(legacy_run):
    expected_page = load_results(legacy_run)._repr_html_()
    Figure().savefig(legacy_run / "frontier.png")
    assert "<img" in expected_page and load_results(legacy_run)._repr_html_() == expected_page


def test_shard_does_not_truncate_a_user_file(legacy_run):
    shard = Shard(next(legacy_run.glob("cells/*/seed-0")))
    (shard.directory / "traces.jsonl").write_text("no trailing newline")
    expected_tree = read_tree(legacy_run)
    with pytest.raises(DialError, match=r"Refusing to overwrite traces\.jsonl"):
        shard.append_episode(next(shard.read_episodes()) | {"task": "new"}, [])
    assert read_tree(legacy_run) == expected_tree and len(load_run(legacy_run).episodes) > 0


def test_model_cache_does_not_modify_a_user_database(tmp_path, capsys):
    with closing(sqlite3.connect(tmp_path / "replies.sqlite")) as database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE replies (author TEXT, body TEXT)")
    arguments = ["run", "--env=two_source", "--cache", tmp_path, "--out", tmp_path / "run"]
    assert_refused(arguments, tmp_path, ["replies.sqlite"], capsys)


def test_data_cache_keeps_a_users_partial_download(data_cache):
    (data_cache / "pages.zip.partial").mkdir(parents=True)
    user_files = {"pages.zip.partial/chunk": b"a", "pages.zip.lock": b"b"}
    for name, content in user_files.items():
        (data_cache / name).write_bytes(content)
    assert get_cache_entry("pages.zip", lambda path: path.write_text("pages")).read_text() == "pages"
    assert user_files.items() <= read_tree(data_cache).items()
