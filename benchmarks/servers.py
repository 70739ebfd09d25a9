"""Run a small study on a real server, through a proxy that adds the behaviors and faults of other servers.

    python benchmarks/servers.py URL [--api chat]

Start the server yourself. docs/reliability.md has the results.
"""

import argparse
import sys
import tempfile
import threading
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from proxy import IntermittentFault, Proxy, make_error_response

from dial_nb import DialError, run_study
from dial_nb.storage.run import Run

SETTINGS = {"env": "twexpress", "options": {"game": "twc"}, "methods": "base_only,dial@no_llm", "quiet": True}
SETTINGS |= {"explore": 2, "episodes": 2, "max_steps": 2, "candidates": 3, "rollouts": 2, "horizon": 2}
SETTINGS |= {"measure_gain": "none"}
BEHAVIORS = [
    "ignores_n",
    "ignores_constraint",
    "reorders_choices",
    "unsorted_logprobs",
    "pads_logprobs",
    "null_logprobs",
    "no_usage",
]


def compare_runs(run: Run, reference: Run) -> str:
    keys = ["phase", "method", "task", "step"]
    turns = reference.traces.dropna(subset="action").merge(run.traces, how="left", on=keys)
    steps = reference.steps.query("step == 0").merge(run.steps, on=keys)
    max_difference = (steps.token_entropy_x - steps.token_entropy_y).abs().max()
    match_count, invalid_count = (turns.action_x == turns.action_y).sum(), run.episodes.invalid_replies.sum()
    entropy = f"{max_difference:.3f}" if run.steps.token_entropy.notna().any() else "missing"
    episodes = f"{len(run.episodes)} of {len(reference.episodes)}"
    return f"{episodes} | {match_count} of {len(turns)} | {invalid_count} | {entropy}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--api", default="auto")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:

        def run_on_server(name: str, url: str) -> Run:
            return run_study(Path(directory, name), base_url=url, api=options.api, **SETTINGS).run

        def print_row(name: str, proxy: Proxy) -> None:
            print(f"| {name} | {compare_runs(run_on_server(name, proxy.url), reference)} |", flush=True)

        reference = run_on_server("reference", options.url)
        print("| Fault | Episodes | Same actions | Invalid replies | Largest change in first entropy |")
        print("|---|---|---|---|---|")
        for behavior in ("none", *BEHAVIORS):
            with Proxy(options.url, behavior) as proxy:
                print_row(behavior, proxy)
        with Proxy(options.url) as proxy:
            proxy.fault = IntermittentFault()
            print_row("intermittent_failures", proxy)
        with Proxy(options.url) as proxy:
            stopped = threading.Event()
            proxy.fault = lambda request_number, body: (
                make_error_response("expired", 401) if request_number > 30 and not stopped.is_set() else None
            )
            try:
                run_on_server("stopped_and_resumed", proxy.url)
            except DialError:
                stopped.set()
            assert stopped.is_set()
            print_row("stopped_and_resumed", proxy)


if __name__ == "__main__":
    main()
