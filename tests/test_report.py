"""`dial report`, the episode viewer and the price slider: correct numbers, reproducible files and escaped names."""

import csv
import json
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import pandas as pd
import pytest
from scipy.stats import spearmanr

from dial_nb import DialError, fit_gate, load_run, make_report, price_slider, view_episodes
from dial_nb.cli.main import main
from dial_nb.paper.claims import audit_claims

ROOT = Path(__file__).parents[1]
DEMO_RUN, SYNTHETIC_RUN = ROOT / "data" / "demo", ROOT / "tests" / "stored" / "format-1" / "run"
SCRIPT = "<script>alert(1)</script>"
ENVIRONMENT_WITH_MARKUP = f"=1+1 a_b 5% $x {SCRIPT} \\input{{y}} é"


def parse_tags(page):
    "Return the name and attributes of each start tag in `page`."
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    return tags


@pytest.fixture(scope="module")
def run_with_markup(tmp_path_factory):
    "A copy of the demo run, with markup in its environment name and its observations."
    run_directory = shutil.copytree(DEMO_RUN, tmp_path_factory.mktemp("markup") / "run")
    cell_path, traces_path = next(run_directory.rglob("cell.json")), next(run_directory.rglob("traces.jsonl"))
    cell_path.write_text(json.dumps(json.loads(cell_path.read_text()) | {"environment": ENVIRONMENT_WITH_MARKUP}))
    traces_path.write_text(traces_path.read_text().replace('"observation":"', f'"observation":"{SCRIPT}'))
    return run_directory


@pytest.fixture(scope="module")
def report_directory(run_with_markup):
    output_directory = run_with_markup.with_name("report")
    assert main(["report", str(run_with_markup), "--out", str(output_directory)]) == 0
    return output_directory


@pytest.mark.slow
def test_page_is_self_contained_and_has_no_script(report_directory):
    tags = parse_tags(page := (report_directory / "report.html").read_text(encoding="utf-8"))
    links = [value for _, attributes in tags for name, value in attributes.items() if name in ("src", "href")]
    assert links and all(link.startswith(("#", "data:image/png")) for link in links)
    assert "script" not in dict(tags) and "&lt;script&gt;" in page
    assert "<script" not in (report_directory / "table01.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_csv_fields_are_not_formulas(report_directory):
    paths = report_directory.glob("*.csv")
    fields = {field for path in paths for row in csv.reader(path.open(encoding="utf-8")) for field in row}
    assert not any(field.startswith("=") for field in fields) and any(field.startswith("'=1+1") for field in fields)


@pytest.mark.slow
def test_latex_escapes_names(report_directory):
    assert r"=1+1 a\_b 5\% \$x \textless{}script" in (report_directory / "table01.tex").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_tables_compile(report_directory, tmp_path):
    for directory in (report_directory, *ROOT.glob("figures/*/")):
        options = ["-interaction=nonstopmode", "-halt-on-error", f"-output-directory={tmp_path}"]
        log = subprocess.run(["pdflatex", *options, "tables.tex"], cwd=directory, capture_output=True).stdout
        assert b"Output written" in log and b"Overfull" not in log, log.decode(errors="replace")[-1500:]


@pytest.mark.slow
def test_files_do_not_depend_on_run_path_or_matplotlib_style(run_with_markup, report_directory, tmp_path):
    report = make_report(shutil.copytree(run_with_markup, tmp_path / "moved"))
    with matplotlib.rc_context({"font.size": 30, "savefig.facecolor": "red"}):
        for name in ("figure01", "figure07", "table15"):
            for file_name, content in report[name].files.items():
                assert content == (report_directory / file_name).read_bytes()


@pytest.mark.slow
def test_artifact_without_data_gives_a_command_and_deletes_stale_files(report_directory, tmp_path):
    make_report(published=True)["table03"].save(tmp_path)
    empty_artifact = make_report(DEMO_RUN)["table03"]
    empty_artifact.save(tmp_path)
    assert "dial@reversed" in empty_artifact.caption and not list(tmp_path.iterdir())
    assert empty_artifact.caption in (report_directory / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_csv_numbers_match_a_direct_computation(report_directory):
    run = load_run(DEMO_RUN)
    steps = run.steps.query("method in ['explore', 'random'] and triggered")
    expected_rho = spearmanr(steps.token_entropy, steps.utility).statistic
    assert pd.read_csv(report_directory / "table01.csv").spearman_rho.item() == pytest.approx(expected_rho, abs=1e-5)

    table = pd.read_csv(report_directory / "table10.csv", index_col="method")
    means = run.episodes.groupby("method")[["success", "billed_tokens"]].mean().loc[table.index]
    assert table.sr_pct.tolist() == pytest.approx((100 * means.success).tolist(), rel=1e-4)
    expected_costs = means.billed_tokens / means.billed_tokens["base_only"]
    assert table.cost_x_base.tolist() == pytest.approx(expected_costs.tolist(), rel=1e-4)


def test_sources_are_labeled_and_published_numbers_are_not_mixed():
    report = make_report(DEMO_RUN, SYNTHETIC_RUN)
    assert "Synthetic: two_source" in report.source and "Measured" in report.source
    assert set(report["table01"].data.source) == {"Synthetic", "Measured with the oracle scorer"}
    assert all(artifact.data.source.str.startswith("Published").all() for artifact in make_report(published=True))
    with pytest.raises(DialError, match=r"published=True.*never mixed"):
        make_report(DEMO_RUN, published=True)


def test_two_runs_of_one_cell_get_distinct_names(tmp_path):
    run = load_run(DEMO_RUN, DEMO_RUN, shutil.copytree(DEMO_RUN, tmp_path / "copy"))
    assert run.episodes.environment.value_counts().to_dict() == {"twexpress@demo": 146, "twexpress@copy": 146}


def test_audit_reproduces_the_count_that_the_paper_states():
    claims = audit_claims(make_report(published=True)).set_index("claim")
    assert claims.loc["DIAL outperforms every baseline in 16 of 18 cells", "count"] == "16 of 18"
    assert "untested" not in set(claims.verdict)


def test_viewer_shows_each_trigger_and_escapes_text(run_with_markup):
    run = load_run(run_with_markup)
    page = view_episodes(run, limit=24, method="dial").to_html()
    assert page.count("<b>Triggered</b>") == run.episodes.triggers[run.episodes.method == "dial"].sum()
    assert "script" not in dict(parse_tags(page)) and "&lt;script&gt;" in page and "P(useful)" in page
    with pytest.raises(DialError, match="No episode matches method='dail'"):
        view_episodes(run, method="dail")


@pytest.mark.slow
def test_slider_gates_match_fit_gate_and_cost_less_at_higher_prices(run_with_markup):
    slider = price_slider(run_with_markup, stops=4)
    price = list(slider.gates)[2]
    assert slider.gates[price] == fit_gate(run_with_markup, price=price)
    assert slider.table.cost_share.iloc[0] > slider.table.cost_share.iloc[-1]
    assert "script" not in dict(parse_tags(slider.to_html()))
