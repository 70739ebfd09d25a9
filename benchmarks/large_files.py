"""Measure time and memory on files as large as the official ones.

    python benchmarks/large_files.py --data DIRECTORY [--scale 1.0] [NAME ...]

The files are generated from the samples in the subdirectories of DIRECTORY: real records are repeated with new ids and
titles, and with random words so that the vocabulary grows. Each environment is then loaded twice in a new process,
first with an empty cache. At scale 1 this needs 15 GB of temporary disk space.
"""

import argparse
import itertools
import json
import os
import random
import resource
import shutil
import statistics
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from environments import COLUMNS, measure_environment, print_row

from dial_nb.envs.datasets.records import read_json, read_records

QUESTION_COUNT, PAGE_COUNT, PRODUCT_COUNT, HUMAN_GOAL_COUNT = 90_447, 5_416_537, 1_181_430, 12_087
PROBLEM_COUNT, PROBLEM_BYTES = 5_000, 258_000  # 1.29 GB in total
PRODUCT_BYTES = 4_640  # 5.48 GB in total. Padding replaces the unused fields, which the samples lack.


def repeat_records(pattern: str, directory: Path, count: float) -> Iterator[tuple[int, dict[str, Any]]]:
    records = [record.fields for record in read_records(*sorted(directory.glob(pattern)))]
    return enumerate(itertools.islice(itertools.cycle(records), round(count)))


def write_array(path: Path, elements: Iterable[str]) -> None:
    with path.open("w") as file:
        for index, element in enumerate(elements):
            file.write(("," if index else "[") + element)
        file.write("]")


def generate_hotpotqa(sample_directory: Path, directory: Path, scale: float) -> None:
    questions = repeat_records("*train*.json", sample_directory, QUESTION_COUNT * scale)
    write_array(directory / "train.json", (json.dumps(fields | {"_id": str(index)}) for index, fields in questions))


def generate_fever(sample_directory: Path, directory: Path, scale: float) -> None:
    for claims in sample_directory.glob("*.jsonl"):
        shutil.copy(claims, directory)
    shutil.copytree(sample_directory / "wiki-pages", directory / "wiki-pages", copy_function=shutil.copyfile)
    (directory / "wiki-pages").chmod(0o755)
    rng, pages = random.Random(0), repeat_records("wiki-pages/*.jsonl", sample_directory, PAGE_COUNT * scale)
    for shard, group in itertools.groupby(pages, lambda page: page[0] // 50_000):
        with (directory / "wiki-pages" / f"wiki-{shard:03}.jsonl").open("w") as file:
            for _, page in group:
                # The samples' pages are longer than most of the dump's.
                title, lines = f"{page['id']}_{rng.getrandbits(32):x}", "\n".join(page["lines"].split("\n")[:5])
                print(json.dumps({"id": title, "text": page["text"][:600], "lines": lines}), file=file)


def generate_webshop(sample_directory: Path, directory: Path, scale: float) -> None:
    rng, entries, attributes = random.Random(0), read_json(sample_directory / "items_ins_v2.json"), {}
    instructions = itertools.cycle(read_json(sample_directory / "items_human_ins.json").values())

    def generate_products() -> Iterator[str]:
        for index, product in repeat_records("items_shuffle.json", sample_directory, PRODUCT_COUNT * scale):
            asin = f"B{index:09}"
            attributes[asin] = entries[product["asin"]]
            name = f"{product['name']} {rng.getrandbits(32):x} {rng.getrandbits(20):x}"
            text = json.dumps(product | {"asin": asin, "name": name})
            yield f'{text[:-1]}, "padding": "{"x" * (PRODUCT_BYTES - len(text))}"}}'

    write_array(directory / "items_shuffle.json", generate_products())
    (directory / "items_ins_v2.json").write_text(json.dumps(attributes))
    human_goals = {
        asin: next(instructions) for asin in rng.sample(list(attributes), min(HUMAN_GOAL_COUNT, len(attributes)))
    }
    (directory / "items_human_ins.json").write_text(json.dumps(human_goals))


def generate_apps(sample_directory: Path, directory: Path, scale: float) -> None:
    problems = list(repeat_records("test*.jsonl", sample_directory, PROBLEM_COUNT * scale))
    copy_count = round(PROBLEM_BYTES / statistics.mean(len(json.dumps(row["input_output"])) for _, row in problems))
    with (directory / "test.jsonl").open("w") as file:
        for index, row in problems:
            tests = json.loads(row["input_output"])
            tests |= {key: tests[key] * copy_count for key in ("inputs", "outputs")}
            print(json.dumps(row | {"id": index, "input_output": json.dumps(tests)}), file=file)


GENERATORS = {
    "hotpotqa": generate_hotpotqa,
    "fever": generate_fever,
    "webshop": generate_webshop,
    "apps": generate_apps,
}


def measure_with_memory(name: str, directory: Path) -> list[str]:
    measurements = measure_environment(name, directory)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux reports KiB.
    return [*measurements, f"{peak_bytes / 1e9:.2f}"]


def format_directory_size(directory: str) -> str:
    return f"{sum(file.stat().st_size for file in Path(directory).rglob('*')) / 1e9:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(GENERATORS), metavar="NAME")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--scale", type=float, default=1.0, help="the fraction of the official size")
    options = parser.parse_args()
    print_row("Environment", "Files (GB)", "Index (GB)", "Cache", *COLUMNS, "Peak memory (GB)", is_header=True)
    for name in options.names:
        with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as cache:
            os.environ["DIAL_DATA_CACHE"] = cache
            # A child process inherits its parent's peak memory, so all work runs in child executor.
            with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor:
                executor.submit(GENERATORS[name], options.data / name, Path(data), options.scale).result()
                for cache_state in ("cold", "warm"):
                    measurements = executor.submit(measure_with_memory, name, Path(data)).result()
                    print_row(
                        name, format_directory_size(data), format_directory_size(cache), cache_state, *measurements
                    )


if __name__ == "__main__":
    main()
