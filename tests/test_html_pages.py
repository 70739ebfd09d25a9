"""The standalone pages share one base template, and the slider's gates come from the price sweep."""

import re
from pathlib import Path

import pytest

from dial_nb import DialError, diagnose, price_slider, view_episodes
from dial_nb.report.outputs import write_page
from dial_nb.stats.simulate import simulate_log

DEMO_RUN = Path(__file__).parents[1] / "data/demo"


@pytest.mark.slow
@pytest.mark.parametrize("make_view", [diagnose, view_episodes, lambda run: price_slider(run, stops=2)])
def test_page_contains_the_notebook_fragment_and_can_be_replaced(make_view, tmp_path):
    view = make_view(DEMO_RUN)
    page, fragment = view.to_html(), view._repr_html_()
    for heading, title in re.findall(r"(<h2>(.*?)</h2>)", fragment):  # The page has the title as its own heading
        assert f"<h1>{title}</h1>" in page
        fragment = fragment.replace(heading, "")
    assert page.startswith("<!doctype html>\n") and fragment in page and "<html" not in fragment
    write_page(tmp_path / "page.html", page)
    write_page(tmp_path / "page.html", page.replace("<h1>", "<h1>Second "))
    assert "<h1>Second " in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_slider_gain_of_always_triggering_is_the_mean_label():
    log = simulate_log(30, 0.6, seed=5)
    points = price_slider(log, stops=1).frontier.table.set_index("method")
    assert points.gain["always"] == pytest.approx(log.utility.mean())


@pytest.mark.parametrize(("episode_count", "stops", "message"), [(30, 0, "stops=0"), (1, 3, "only one task")])
def test_slider_rejects_invalid_input(episode_count, stops, message):
    with pytest.raises(DialError, match=message):
        price_slider(simulate_log(episode_count, 0.6), stops=stops)
