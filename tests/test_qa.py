"""The qa environment: question files, answer extraction and graders."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dial_nb import DialError
from dial_nb.envs import check_replay, make
from dial_nb.envs.qa.extraction import extract_choice, extract_expression, extract_number, extract_text
from dial_nb.envs.qa.graders import MathGrader, NumericGrader
from dial_nb.envs.qa.math_checker import MathChecker

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
WRITERS = {
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "json": lambda table, path: table.to_json(path, orient="records"),
    "csv": lambda table, path: table.to_csv(path, index=False),
    "tsv": lambda table, path: table.to_csv(path, sep="\t", encoding="utf-16", lineterminator="\r\n"),
    "parquet": lambda table, path: table.to_parquet(path),
}


@pytest.fixture
def make_qa(tmp_path):
    def write_and_open(columns, suffix="jsonl", **options):
        path = tmp_path / f"questions.{suffix}"
        WRITERS[suffix](pd.DataFrame(columns), path)
        return make("qa", data=path, **options)

    return write_and_open


def make_columns(answers, **other_columns):
    return {"question": [f"Question {index}?" for index in range(len(answers))], "answer": answers, **other_columns}


def grade_reply(env, task, reply):
    return env.step(env.reset(task), reply).reward


def list_answers(env):
    return [question.answers for question in env.questions.values()]


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_keeps_text_as_written(make_qa, suffix):
    questions = ['Say "hi", twice;\nthen stop.', "Código?", "NA", "Null?", "Boolean?"]
    answers = ["007", "NA", "null", "None", "TRUE"]
    env = make_qa({"Problem": questions, "Final Answer": answers}, suffix)
    assert [env.reset(task).observation for task in env.tasks()] == questions
    assert list_answers(env) == [(answer,) for answer in answers]
    assert env.describe() == make_qa({"question": questions, "answer": answers}).describe()
    assert [grade_reply(env, "1", reply) for reply in ("Answer: 007", "Answer: 7")] == [1, 0]
    check_replay(env)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_incomplete_and_repeated_rows_are_skipped_and_counted(make_qa, suffix):
    env = make_qa({"question": ["A?", "B?", None, "A?", "C?"], "answer": [18, None, None, 18, 0]}, suffix)
    assert [grade_reply(env, task, reply) for task, reply in zip(env.tasks(), ["18", "0"], strict=True)] == [1, 1]
    assert "without a question or an answer: 1" in env.notes()[1] and "repeated questions: 1" in env.notes()[2]


CHOICES = [["cat", "l'eau", "3"], ["x, y", "dog", "1"], ["2", "1", "fish"]]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("answers", [list("BAC"), list("bac"), [1, 0, 2], [2, 1, 3], ["l'eau", "x, y", "fish"]])
@pytest.mark.parametrize(
    "choice_columns",
    [
        {"choices": CHOICES},
        {"options": list(map(np.array, CHOICES))},
        dict(zip("ABC", zip(*CHOICES, strict=True), strict=True)),
        dict(zip(["Option 1", "Option 2", "Option 3"], zip(*CHOICES, strict=True), strict=True)),
    ],
)
def test_every_layout_of_choices_gives_the_same_questions(make_qa, suffix, answers, choice_columns):
    env = make_qa(make_columns(answers, **choice_columns), suffix)
    assert list_answers(env) == [("B",), ("A",), ("C",)]
    assert env.reset("2").observation == "Question 1?\nA. x, y\nB. dog\nC. 1"


def test_choices_may_have_their_own_labels(make_qa):
    choices = [{"text": ["x", "y"], "label": ["1", "2"]}, {"text": ["x", "y"], "label": ["A", "B"]}]
    env = make_qa({"question": ["P?", "Q?"], "choices": choices, "answerKey": ["2", "A"]})
    assert list_answers(env) == [("B",), ("A",)]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_any_listed_answer_is_correct(make_qa, suffix):
    env = make_qa(make_columns([["NYC", "New York"], ["Paris"]], context=["It is big.", None]), suffix)
    assert [grade_reply(env, "1", reply) for reply in ("new york.", "Answer: NYC", "York")] == [1, 1, 0]
    assert [env.reset(task).observation for task in env.tasks()] == ["It is big.\n\nQuestion 0?", "Question 1?"]


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["So 3 * 4 = 12.\n#### 1,200", "-3", "$2.50", "1/3", "15%"], "numeric"),
        ([0.1 + 0.2, 1e-7, 3.0], "numeric"),
        (["Paris", "1969", "C++", "NA", "007"], "exact"),
        (["007", "042", "NA"], "exact"),
        ([True, False], "exact"),
        (["A", "D", "B"], "choice"),
        ([r"Hence $\boxed{2\sqrt{3}}$.", "4", "p - q", r"\text{east}"], "math"),
    ],
)
def test_the_grader_is_inferred_from_the_answers(make_qa, answers, expected):
    assert make_qa(make_columns(answers)).describe()["grader"] == expected


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (make_columns(["007", "12"]), {}, "'007' in record 1 has a leading zero"),
        (make_columns(["3", "2,5", "4"]), {}, "'2,5' in record 2 is not a plain number"),
        (make_columns(["3", "12 apples", "4 km"]), {}, "'12 apples' in record 2 is not a plain number"),
        (make_columns(["Because the sky scatters blue light more.", "Yes"]), {}, "is a sentence"),
        (make_columns(["3", "many"]), {"grader": "numeric"}, "cannot read the answer 'many' in record 2"),
        (make_columns(["3", "4"]), {"grader": "numerical"}, "Did you mean 'numeric'?"),
        (make_columns([1, 1], choices=[["x", "y"]] * 2), {}, "indices from 0 or indices from 1"),
        (make_columns(["A", "E"], choices=[["x", "y"]] * 2), {}, "'E' in record 2 is not one of its choices"),
        (make_columns(["A", "B"], choices=["x or y"] * 2), {}, "Expected 2 to 26 choices in record 1"),
        ({"instruction": ["Add."], "input": ["1, 2"], "output": ["3"]}, {}, "Both 'instruction' and 'input'"),
        ({"Frage": ["Q?"], "answer": ["3"]}, {}, "no question column"),
        (make_columns(["3"]), {"answer_column": "gold"}, "no column 'gold'"),
        (make_columns(["3"]), {"context_column": "answer"}, "no column 'answer'"),
        ({"input": [[{"role": "user", "content": "Q?"}]] * 2, "ideal": ["3", "4"]}, {}, "Expected text in record 1"),
        (make_columns([None, None]), {}, "No row has both"),
    ],
)
def test_an_ambiguous_or_invalid_file_is_rejected_in_one_line(make_qa, columns, options, message):
    with pytest.raises(DialError) as error:
        make_qa(columns, **options)
    (line,) = str(error.value).splitlines()
    assert message in line and "questions.jsonl" in line


def test_unicode_forms_give_the_same_prompt(make_qa):
    assert (
        make_qa({"question": ["Cafe\u0301\xa0au lait?"], "answer": ["yes"]}).reset("1").observation == "Café au lait?"
    )


def test_columns_can_be_named(make_qa):
    columns = {"Frage": ["Q?"], "Lösung": ["ja"], "erste": ["nein"], "zweite": ["ja"]}
    env = make_qa(columns, "csv", question_column="Frage", answer_column="lösung", choices_column="erste, zweite")
    assert (env.reset("1").observation, list_answers(env)) == ("Q?\nA. nein\nB. ja", [("B",)])


def test_states_differ_with_the_reference_only_in_their_outcome(make_qa):
    first, second = (make_qa(make_columns([answer], solution=[f"It is {answer}."])) for answer in ("41", "42"))
    assert (first.instructions, first.reset("1")) == (second.instructions, second.reset("1"))
    wrong, correct = (env.step(env.reset("1"), "42") for env in (first, second))
    assert (wrong.observation, wrong.signals, wrong.memory) == (correct.observation, correct.signals, correct.memory)
    assert (wrong.success, correct.success) == (False, True)


@pytest.mark.parametrize(
    ("extract", "reply", "expected"),
    [
        (extract_number, "2 + 3 = 5.\n**Final Answer:** $1,250.00 for 2 days", "1250"),
        (extract_number, "The answer is 3 + 4 = 7.", "7"),
        (extract_number, "Answer: 5\nThis answer is based on step 2.", "5"),
        (extract_number, "#### Step 1\nAdd 2 and 3.\n#### Step 2\nThat gives 5.", "5"),
        (extract_number, r"\boxed{\$12{,}000} in 3 years", "12000"),
        (extract_number, r"\boxed{1\frac{4}{5}}", "1.8"),
        (extract_number, "Answer: 2 1/2 cups", "2.5"),
        (extract_number, "Answer: 2/6", "1/3"),
        (extract_number, r"\boxed{104\sqrt{3}}", None),
        (extract_number, "It takes days 10-15", "15"),
        (extract_number, "The change is −$4.", "-4"),
        (extract_number, "The area is 24 cm^2.", "24"),
        (extract_number, "I cannot say.", None),
        (extract_number, "Answer: \N{EN DASH}5", "-5"),
        (extract_number, "Answer: \N{NON-BREAKING HYPHEN}5", "-5"),
        (extract_number, "It takes days 10\N{EN DASH}15", "15"),
        (extract_number, "### Final Answer\n\n**18** eggs in 3 days", "18"),
        (extract_number, "<answer>18</answer> in 3 days", "18"),
        (extract_number, '{"answer": 18, "confidence": 0.9}', "18"),
        (extract_number, "Answer: 18 (with 1 dozen = 12)", "18"),
        (extract_number, r"Answer: 18 dollars (9 \times 2).", "18"),
        (extract_number, "The answer is 2 * (3 + 4) = 14 (dollars)", "14"),
        (extract_number, r"Answer: $3.5 \times 10^{-2}$", "0.035"),
        (extract_number, "Answer: 3 × 10⁴", "30000"),
        (extract_number, "Answer: 2⁵", None),
        (extract_number, "Answer: 2½", "2.5"),
        (extract_number, r"Answer: \(\frac12\)", "0.5"),
        (extract_choice, r"\boxed{\mathbf{B}}", "B"),
        (extract_choice, r"Answer: \(B\)", "B"),
        (extract_choice, r"Answer: $\text{B}$", "B"),
        (extract_choice, 'Answer: "B"', "B"),
        (extract_choice, "A. is wrong.\nThe correct choice is **B**.", "B"),
        (extract_choice, "A. no\nB. yes\n\n**Final Answer**\nB", "B"),
        (extract_choice, "Answer: B or C", "b or c"),
        (extract_text, "Answer: $\\text{Jean\N{NON-BREAKING HYPHEN}Paul}$", "jean-paul"),
        (extract_expression, "\\boxed{\N{EN DASH}x}", "-x"),
        (extract_choice, "A tiger is a cat.\n\n**Answer: B**", "B"),
        (extract_choice, r"\boxed{\text{(C)}\ 9.54}", "C"),
        (extract_choice, "The correct answer is option D because it is even.", "D"),
        (extract_choice, "The answer is I think unknown", "i think unknown"),
        (extract_choice, "A. no\nB. yes", "a. no b. yes"),
        (extract_text, "Answer:\n\n“São  Paulo”.", "são paulo"),
        (extract_text, "  ", None),
        (extract_expression, r"First \boxed{1}, but really \boxed{\{x \mid x > 0\}}.", r"\{x\mid x>0\}"),
        (extract_expression, r"\boxed{\text{East}}", r"\text{east}"),
    ],
)
def test_the_final_answer_is_extracted(extract, reply, expected):
    assert extract(reply) == expected


def test_a_choices_text_is_not_read_as_the_letter_a(make_qa):
    env = make_qa(make_columns(["B", "A", "A"], choices=[["A shark", "A whale"]] * 2 + [["B", "A"]]))
    assert [grade_reply(env, task, "Answer: A whale") for task in "12"] == [1, 0]
    assert [grade_reply(env, "3", f"Answer: {letter}") for letter in "AB"] == [1, 0]


def test_every_spelling_of_a_number_has_its_value():
    generator = random.Random(0)
    for _ in range(200):
        cents = generator.randint(-(10**9), 10**9)
        number = generator.choice(["{:.2f}", "{:,.2f}", "{:.4f}", "{:.10e}"]).format(cents / 100)
        reply = generator.choice(["Step 1 gives {}.", "Answer: **{}** in 2 steps", "\\boxed{{{}}}", "#### {}"])
        assert Fraction(extract_number(reply.format(number))) == Fraction(cents, 100)


def test_degenerate_replies_raise_no_error():
    for unit in ("9", "9,999", "1/", "\\boxed{", "\\frac{1}{0}", "1 1/0 ", "1e999999 ", "Answer:", "$", "\ud800"):
        for extract in (extract_number, extract_text, extract_choice, extract_expression):
            assert isinstance(extract(unit * 5_000), str | None)


def test_only_a_non_integer_has_a_tolerance(make_qa):
    env = make_qa(make_columns([1 / 3, 10**9]), "parquet")
    assert [grade_reply(env, "1", reply) for reply in ("1/3", "0.33")] == [1, 0]
    assert [grade_reply(env, "2", reply) for reply in ("1e9", "1,000,000,001", "")] == [1, 0, 0]


def grade_by_overlap(reply, answer):
    return len(set(reply.split()) & set(answer.split())) / len(answer.split()) if reply != "fail" else "yes"


def test_a_custom_grader_may_give_partial_credit_and_is_checked(make_qa):
    env = make_qa(make_columns(["red green"]), grader="test_qa:grade_by_overlap")
    states = [env.step(env.reset("1"), reply) for reply in ("green red", "red")]
    assert [(state.reward, state.success) for state in states] == [(1, True), (0.5, False)]
    with pytest.raises(DialError, match="returned 'yes'"):
        grade_reply(env, "1", "fail")


@pytest.mark.slow
def test_the_math_grader_works_in_a_thread_runs_no_code_and_times_out(make_qa, tmp_path):
    marker = tmp_path / "executed"
    program = f"__import__('pathlib').Path('{marker}').touch()"
    replies = [r"\boxed{\frac{1}{\sqrt2}}", r"\boxed{\sqrt2}", f"Answer: {program}"]
    replies += [rf"\boxed{{{template % program}}}" for template in ("%s", r"\text{%s}", r"\operatorname{%s}(1)")]
    with make_qa(make_columns([r"\frac{\sqrt{2}}{2}"])) as env, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda reply: grade_reply(env, "1", reply), replies)) == [1, 0, 0, 0, 0, 0]
        assert not marker.exists()
        env.grader.close()
        env.grader.checker = MathChecker(timeout=0.2)
        state = env.step(env.reset("1"), r"\boxed{9^{9^{9^{9}}}}")
        assert (state.success, state.metrics["grader_timeout"]) == (False, 1)


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED_DATA / "recorded").exists(), reason="needs the recorded replies")
def test_extraction_agrees_with_the_labels_of_real_replies():
    lines = (SHARED_DATA / "gsm8k/test_sample.jsonl").read_text().splitlines()
    references = {record["question"]: record["answer"] for record in map(json.loads, lines)}
    table = pd.read_csv(SHARED_DATA / "recorded/routellm/gsm8k_responses.csv")
    for model, expected_counts in zip(table.columns[1:3], [(5, 3), (37, 0)], strict=True):
        pairs = zip(table[f"{model}_response"], table.prompt.map(references), strict=True)
        is_correct = np.array([NumericGrader().grade_reply(str(reply), answer, None) for reply, answer in pairs])
        # RouteLLM's labels compare the last run of digits, so they reject 7.00 for 7 and accept 0.5 for 5.
        assert ((is_correct & ~table[model]).sum(), (~is_correct & table[model]).sum()) == expected_counts
    table = pd.read_parquet(SHARED_DATA / "recorded/boinf.parquet", filters=[("dataset", "==", "math500")])
    grader = MathGrader()
    assert all(grader.grade_reply(rf"\boxed{{{answer}}}", answer, None) for answer in table.gold.unique())


@pytest.mark.model
def test_default_instructions_do_not_make_a_small_model_skip_its_reasoning():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    question = "Ann has 12 pens and gives a third of them away. How many are left?"
    messages = [{"role": "system", "content": NumericGrader.instructions}, {"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    probabilities = model(**inputs).logits[0, -1].softmax(-1)
    assert probabilities[tokenizer.encode("Answer")[0]] < 0.01
