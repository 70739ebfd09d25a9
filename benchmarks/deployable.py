"""Compare the optimizers that need no oracle with the paper's, on a real model.

    python benchmarks/deployable.py --data DIRECTORY --out DIRECTORY [--env fever twexpress]

Run it again to resume. Each model's token price is its parameter count in billions.
"""

import argparse
from pathlib import Path

from dial_nb import run_study
from dial_nb.report.result_tables import format_intervals

LARGER_MODEL_SETTINGS = {
    "larger_model": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "token_price": 0.36,
    "larger_token_price": 1.7,
}
OPTIMIZER_SETTINGS = {
    "The paper's, oracle": {},
    "`vote`": {"optimizer": "vote"},
    "`escalate` to 1.7B": {"optimizer": "escalate"} | LARGER_MODEL_SETTINGS,
    "`racing`, judged by the backbone": {"optimizer": "racing", "scorer": "judge"},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a directory with a subdirectory for each benchmark")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--env", nargs="+", default=["twexpress", "fever"])
    parser.add_argument("--episodes", type=int, default=40)
    args = parser.parse_args()
    common_settings = {"model": "HuggingFaceTB/SmolLM2-360M-Instruct", "methods": "base_only,always_trigger"}
    common_settings |= {"episodes": args.episodes, "cache": args.out / "cache", "measure_gain": "none", "quiet": True}
    print("| Environment | Optimizer | Success | Points over `base_only` | Cost ×base |\n" + "|---" * 5 + "|")
    for env in args.env:
        data = None if env == "twexpress" else args.data / env
        for index, (name, settings) in enumerate(OPTIMIZER_SETTINGS.items()):
            results = run_study(args.out / f"{env}-{index}", "cpu", env=env, data=data, **common_settings, **settings)
            row, difference = (
                table.query("method == 'always_trigger'") for table in (results.table, results.differences())
            )
            difference = 100 * difference.filter(like="success_diff")
            intervals = format_intervals(row, "success", ".0%") + format_intervals(difference, "success_diff", "+.0f")
            print(f"| {env} | {name} | {' | '.join(intervals)} | {row.cost.item():.1f} |", flush=True)
