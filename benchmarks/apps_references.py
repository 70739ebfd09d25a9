"""Grade the reference solutions of APPS in the sandbox with both checkers, and list the failures.

Usage: python benchmarks/apps_references.py DATA... [--solutions N]
"""

import argparse
import random
import statistics
import time
from collections import Counter, defaultdict

from dial_nb.envs.apps.environment import Apps
from dial_nb.envs.apps.judge import has_several_answers, parse_json
from dial_nb.envs.apps.problems import find_problem_files, get_public_tests
from dial_nb.envs.datasets.records import read_json, read_records


def read_reference_solutions(data):
    "Return the reference solutions at `data` by task. The environment never reads them."
    paths = find_problem_files(data, "test")
    if directories := [path.parent for path in paths if path.name == "question.txt"]:
        solution_paths = {str(int(directory.name)): directory / "solutions.json" for directory in directories}
        return {task: read_json(path) for task, path in solution_paths.items() if path.exists()}
    rows = (record.fields for record in read_records(*paths))
    return {str(row.get("problem_id", row.get("id"))): parse_json(row["solutions"] or "[]") for row in rows}


def grade_solution(strict_grader, official_grader, problem, program, label):
    "Print the first failure of `program` under `label`. Return which checks it passes, and the strict check's seconds."
    start_time = time.perf_counter()
    failures = strict_grader.find_failures(problem, program, problem.tests)
    seconds = time.perf_counter() - start_time
    passes = {
        "strict": not failures,
        "official": not failures or not official_grader.find_failures(problem, program, problem.tests),
        "examples": not strict_grader.find_failures(problem, program, get_public_tests(problem)),
    }
    if failures:
        case, result = failures[0]
        print(
            f"{label}: {len(failures)} of {len(problem.tests)} fail, official={passes['official']}; "
            f"expected {case.expected!r:.60}, got {result.error or result.output!r:.90}"
        )
    elif not passes["examples"]:
        print(f"{label}: passes the tests but not the question's examples")
    return passes, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--solutions", type=int, default=5, help="maximum number of solutions to sample per problem")
    options = parser.parse_args()
    counts_by_category, durations = defaultdict(Counter), []
    for data in options.data:
        env, official_grader = Apps(data), Apps(data, checker="official").grader
        for task, programs in read_reference_solutions(data).items():
            if not (problem := env.problems.get(task)):
                continue
            category = "several answers" if has_several_answers(problem.question) else "one answer"
            for index in random.Random(task).sample(range(len(programs)), min(options.solutions, len(programs))):
                label = f"task {task} ({category}), solution {index}"
                passes, seconds = grade_solution(env.grader, official_grader, problem, programs[index], label)
                durations.append(seconds)
                for name in ("all problems", category):
                    counts_by_category[name].update(solutions=1, **passes)
    for category, counts in counts_by_category.items():
        solution_count = counts.pop("solutions")
        rates = ", ".join(f"{check} {count} ({count / solution_count:.1%})" for check, count in counts.items())
        print(f"{category}: {solution_count} solutions; {rates}")
    print(f"median time to grade a solution: {statistics.median(durations) * 1000:.0f} ms")


if __name__ == "__main__":
    main()
