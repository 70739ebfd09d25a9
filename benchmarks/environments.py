"""Time each environment's steps under a random policy.

    python benchmarks/environments.py --data DIRECTORY [NAME ...]

DIRECTORY has a subdirectory for each benchmark that needs files. The times exclude program execution, so the sandbox
of APPS is mocked. Tasks are sampled without replacement, and free text is sampled from the observation, so few steps
hit an environment's cache.
"""

import argparse
import random
import re
import statistics
import time
from pathlib import Path
from unittest.mock import patch

from dial_nb.envs import ENVIRONMENTS, Environment, State, make
from dial_nb.envs.apps.sandbox import ProgramResult, Sandbox

FILE_BASED_ENVIRONMENTS = ("hotpotqa", "fever", "webshop", "apps")
COLUMNS = ("Load (s)", "Steps", "Median step (ms)", "99th percentile (ms)")


def draw_action(state: State, rng: random.Random) -> str:
    "Draw a listed action of `state`, or a form that is filled with consecutive words of the observation."
    choice = rng.choice([*state.actions, *state.forms])
    if isinstance(choice, str):
        return choice
    words = re.findall(r"\w+", state.observation) or ["nothing"]
    start = rng.randrange(len(words))
    return choice.prefix + " ".join(words[start : start + rng.randint(1, 8)]) + choice.suffix


def measure_step_times(env: Environment, episode_count: int, seed: int) -> list[float]:
    "Run `episode_count` random episodes of `env`, and return the duration of each step in milliseconds."
    rng, tasks, durations = random.Random(seed), list(env.tasks()), []
    for task in rng.sample(tasks, min(episode_count, len(tasks))):
        state = env.reset(task)
        while not state.done:
            action = draw_action(state, rng)
            start_time = time.perf_counter()
            state = env.step(state, action)
            durations.append(1000 * (time.perf_counter() - start_time))
    return durations


def measure_environment(name: str, data: Path | None, episode_count: int = 100, seed: int = 0) -> list[str]:
    "Load the environment `name` from `data`, run it, and return the formatted values of `COLUMNS`."
    start_time = time.perf_counter()
    with make(name, data=data) as env:
        env.notes()
        load_seconds = time.perf_counter() - start_time
        with patch.object(Sandbox, "run", lambda _, program, inputs, function: [ProgramResult("0\n")] * len(inputs)):
            durations = measure_step_times(env, episode_count, seed)
    median, percentile_99 = statistics.median(durations), statistics.quantiles(durations, n=100, method="inclusive")[-1]
    return [f"{load_seconds:.1f}", f"{len(durations):,}", f"{median:.3f}", f"{percentile_99:.2f}"]


def print_row(*cells: str, is_header: bool = False) -> None:
    print(f"| {' | '.join(cells)} |" + (f"\n{'|---' * len(cells)}|" if is_header else ""), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(ENVIRONMENTS), metavar="NAME")
    parser.add_argument("--data", type=Path, help="without it, environments that need files are skipped")
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print_row("Environment", *COLUMNS, is_header=True)
    for name in options.names:
        if name in FILE_BASED_ENVIRONMENTS and not options.data:
            print_row(name, "skipped: it needs --data")
        else:
            data = options.data / name if name in FILE_BASED_ENVIRONMENTS else None
            print_row(name, *measure_environment(name, data, options.episodes, options.seed))


if __name__ == "__main__":
    main()
