"""Which edits change a fingerprint of user code, and how a run handles them on resume."""

import json
import os
import subprocess
import sys
from types import ModuleType

import pytest

from dial_nb import DialError, load_run, run_study
from dial_nb.core.fingerprints.core import compute_fingerprint, list_changes
from dial_nb.methods import make_method
from dial_nb.methods.legacy_hashes import compute_legacy_hash

HELPER_SOURCE = """
SCALE = 2
UNUSED = 1
def scale(value): return SCALE * value
def shift(value): return value + 10
"""
LAZY_MODULE_SOURCE = "def get_offset(): return 11\n"
GAME_SOURCE = """
import collections, dataclasses, enum, functools, logging, random, re, threading
import numpy as np
import pandas as pd
import fp_helpers
from fp_helpers import shift
from dial_nb.methods import Method

BONUS, UNRELATED = 0.5, 7
REWARDS = {"left": 1.0, "right": 0.0}
WORDS = {"alpha", "beta", "gamma", "delta"}
WEIGHTS, PATTERN, TABLE = np.array([3, 4]), re.compile("l+"), pd.DataFrame({"text": ["row"]})
API_KEY = "secret-value"
CACHE, ALIASED, LOG, CALLS, COUNTS = {}, {}, [], 0, collections.defaultdict(int)
LOCK, GENERATOR, SENTINEL, LOGGER = threading.Lock(), random.Random(), object(), logging.getLogger("game")

class Level(enum.Enum):
    EASY = 21

@dataclasses.dataclass
class Config:
    penalty: float = 0.25
    uses: int = 0
    def record(self): self.uses += 1
CONFIG = Config(penalty=0.75)

def make_multiplier(factor):
    count = 0
    def multiply(value):
        nonlocal count
        count += 1
        return factor * value
    return multiply
multiply = make_multiplier(31)
add_offset = functools.partial(lambda value, offset: value + offset, offset=41)

@functools.cache
def get_length(text): return len(text) + 51

def get_reward(action, weight=61, memo={}):
    "A docstring."
    global CALLS
    from fp_lazy import get_offset
    CALLS += 1
    memo[action] = CACHE[action] = COUNTS[action]
    LOG.append((GENERATOR.random(), SENTINEL, LOGGER, LOCK, WORDS, WEIGHTS, PATTERN, TABLE, API_KEY, Level.EASY))
    CONFIG.record()
    extra = multiply(1) + add_offset(1) + get_length(action) + get_offset() + fp_helpers.scale(shift(weight))
    return REWARDS[action] + BONUS + CONFIG.penalty + extra

class Base:
    max_steps = 2
    reset_count, seen = 0, []
    def reset(self, seed):
        type(self).reset_count += 1
        self.seen.append(seed)
        return "Start."

class Game(Base):
    actions = ("left", "right")
    def step(self, action):
        return action, get_reward(action), False  # A comment

class Rule(Method):
    def decide(self, step):
        alias = ALIASED
        alias[len(alias)] = 1
        return step.index < 71

def score(state): return 81
def features(text): return {"size": 91}
"""


@pytest.fixture
def load_game(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    sources = {"fp_game": GAME_SOURCE, "fp_helpers": HELPER_SOURCE, "fp_lazy": LAZY_MODULE_SOURCE}

    def load_game(old="", new=""):
        assert any(old in source for source in sources.values())
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
            sys.modules.pop(name, None)
        return __import__("fp_game")

    yield load_game
    for name in sources:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("0.5, 7", "0.6, 7", "fp_game.BONUS was 0.5, now 0.6"),
        ("+ BONUS +", "- BONUS +", "fp_game.get_reward changed"),
        ("weight=61", "weight=62", "fp_game.get_reward changed"),
        ('"right": 0.0', '"right": 0.1', "fp_game.REWARDS changed"),
        ('"delta"', '"omega"', "fp_game.WORDS changed"),
        ("[3, 4]", "[3, 5]", "fp_game.WEIGHTS changed"),
        ('"l+"', '"r+"', "fp_game.PATTERN changed"),
        ('["row"]', '["other"]', "fp_game.TABLE changed"),
        ("EASY = 21", "EASY = 22", "fp_game.Level.EASY changed"),
        ("penalty=0.75", "penalty=0.8", "fp_game.CONFIG changed"),
        ("(31)", "(32)", "fp_game.multiply changed"),
        ("offset=41", "offset=42", "fp_game.add_offset changed"),
        ("+ 51", "+ 52", "fp_game.get_length changed"),
        ("max_steps = 2", "max_steps = 3", "fp_game.Base.max_steps was 2, now 3"),
        ('"Start."', '"Begin."', "fp_game.Base.reset changed"),
        ("SCALE = 2", "SCALE = 3", "fp_helpers.SCALE was 2, now 3"),
        ("+ 10", "+ 12", "fp_game.shift changed"),
        ("return 11", "return 12", "fp_lazy.get_offset changed"),
        ("0.5, 7", "0.5, 8", None),
        ("UNUSED = 1", "UNUSED = 2", None),
        ("A docstring.", "Another docstring.", None),
        ("class Base:", "\n\n# A comment\ndef unused(): pass\nclass Base:", None),
        ("return factor * value", "return (\n factor\n * value\n)", None),
        ("return 81", "return 82", None),
    ],
)
def test_an_edit_is_reported_if_the_code_uses_it(load_game, old, new, expected):
    before = compute_fingerprint(load_game().Game)
    assert list_changes(before, compute_fingerprint(load_game(old, new).Game)) == ([expected] if expected else [])


def test_running_the_code_does_not_change_its_fingerprint(load_game):
    game = load_game().Game
    before = compute_fingerprint(game)
    game().reset(0)
    game().step("left")
    assert list_changes(before, compute_fingerprint(game)) == []


@pytest.mark.slow
def test_a_fingerprint_is_the_same_in_another_process(load_game, tmp_path):
    expected = compute_fingerprint(load_game().Game)
    program = "import fp_game, json; from dial_nb.core.fingerprints.core import *; "
    program += "print(json.dumps(compute_fingerprint(fp_game.Game)))"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    assert (
        json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)) == expected
    )
    assert all(name.startswith("fp_") for name in expected) and "secret" not in str(expected)


def test_a_notebook_cell_can_be_run_again(load_game, monkeypatch):
    load_game()
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    fingerprints = []
    for index, source in enumerate([GAME_SOURCE, "\n\n" + GAME_SOURCE, GAME_SOURCE.replace("0.5, 7", "0.6, 7")]):
        exec(compile(source, f"<cell {index}>", "exec"), vars(notebook))
        fingerprints.append(compute_fingerprint(notebook.Game))
    assert fingerprints[0] == fingerprints[1]
    assert list_changes(*fingerprints[1:]) == ["BONUS was 0.5, now 0.6"]


SETTINGS = {"env": "fp_game:Game", "methods": "fp_game:Rule", "scorer": "fp_game:score", "features": "fp_game:features"}
SETTINGS |= {"model": "uniform", "episodes": 1, "rollouts": 1, "horizon": 1, "quiet": True}


@pytest.mark.slow
def test_a_run_rejects_edited_code_and_resumes_otherwise(load_game, tmp_path):
    load_game()
    run_study(tmp_path / "run", **SETTINGS)
    extended = SETTINGS | {"methods": "fp_game:Rule,random@0.01"}
    for old, new, message in [
        ("SCALE = 2", "SCALE = 3", "environment fp_game:Game has changed .*: fp_helpers.SCALE was 2, now 3"),
        ("< 71", "< 72", "method fp_game:Rule has changed .*: fp_game.Rule.decide changed"),
        ("return 81", "return 82", "scorer fp_game:score has changed"),
        (": 91", ": 92", "feature function fp_game:features has changed"),
    ]:
        load_game(old, new)
        with pytest.raises(DialError, match=message):
            run_study(tmp_path / "run", **extended)
    assert len(load_run(tmp_path / "run").episodes) == 1
    load_game("# A comment", "# Another comment")
    run_study(tmp_path / "run", **extended)
    assert len(run_study(tmp_path / "run", **extended | {"episodes": 2}).run.episodes) == 4


@pytest.mark.slow
def test_a_run_without_fingerprints_is_checked_by_its_hashes(load_game, tmp_path):
    load_game()
    run_study(directory := tmp_path / "run", **SETTINGS)
    (directory / "user_code.json").unlink()
    (cell_path,) = directory.glob("cells/*/cell.json")
    cell = json.loads(cell_path.read_text())
    del cell["facts"]["task_fingerprint"]
    cell_path.write_text(json.dumps(cell))
    hashes = {"fp_game:Rule": compute_legacy_hash(type(make_method("fp_game:Rule")))}
    (directory / "own_methods.json").write_text(
        json.dumps({"format": "dial-methods", "version": 1, "fingerprints": hashes})
    )
    for old, new, message in [("< 71", "< 72", "Rule has changed"), ("), False", "), True", "fingerprint was")]:
        load_game(old, new)
        with pytest.raises(DialError, match=message):
            run_study(directory, **SETTINGS)
    load_game()
    assert len(run_study(directory, **SETTINGS | {"episodes": 2}).run.episodes) == 2


ENVIRONMENT_TEMPLATE = """
import argparse, dataclasses, datetime, logging, operator, os, pathlib, queue, random, sqlite3, string, tempfile
import threading, time, types, uuid
import httpx, numpy as np, pandas as pd
{header}
class Game:
    actions, max_steps = ("left", "right"), 1
    def reset(self, seed):
        {statement}
        return "Start."
    def step(self, action):
        return "End.", float({reward}), True
"""
DATACLASS = "@dataclasses.dataclass\nclass Config:\n    bonus: float\n    seed: int = -1\nCONFIG = Config(VALUE)"
DICTIONARY = "CONFIG = {'bonus': VALUE, 'count': 0}"
EDITED_CASES = [
    ("@np.vectorize\ndef get_bonus(x): return VALUE", "pass", "get_bonus(1)"),
    ("ARGS = argparse.Namespace(bonus=VALUE)", "ARGS.seed = seed", "ARGS.bonus"),
    ("TEMPLATE = string.Template('VALUE')", "pass", "TEMPLATE.substitute()"),
    ("POLYNOMIAL = np.poly1d([VALUE])", "pass", "POLYNOMIAL(1)"),
    ("GETTER = operator.itemgetter(int(VALUE * 10))", "pass", "GETTER(range(10))"),
    ("SERIES = pd.Series([VALUE])", "pass", "SERIES.add(1).iloc[0]"),
    (DICTIONARY, "CONFIG.setdefault('verbose', False)", "sum(CONFIG.values())"),
    (DICTIONARY, "CONFIG['count'] += 1", "sum(CONFIG.values())"),
    (DICTIONARY, "CONFIG[f'seed{seed}'] = 1", "CONFIG['bonus']"),
    (DICTIONARY, "CONFIG.setdefault(f'seed{seed}', 1)", "CONFIG.get('bonus')"),
    (DICTIONARY, "CONFIG.update(verbose=True)", "CONFIG['bonus'] + CONFIG['verbose']"),
    ("CONFIG = {'game': {'bonus': VALUE}}", "CONFIG['game']['seed'] = seed", "CONFIG['game']['bonus']"),
    (DATACLASS, "state = Config(0); state.bonus += CONFIG.bonus; CONFIG.seed = seed", "CONFIG.bonus"),
    (DATACLASS, "self.bonus = CONFIG.bonus", "self.bonus"),
    (DATACLASS, "self.state = types.SimpleNamespace(); self.state.bonus = CONFIG.bonus", "self.state.bonus"),
    ("np.random.seed(int(VALUE * 10))\nBONUS = np.random.rand()", "pass", "BONUS"),
    ("BONUS = VALUE\nCONFIG = {'bonus': BONUS, 'start': time.time()}", "pass", "CONFIG['bonus']"),
]


@pytest.fixture
def load_environment(load_game):
    def load_environment(header, statement, reward="1", value="0.1"):
        source = ENVIRONMENT_TEMPLATE.format(header=header.replace("VALUE", value), statement=statement, reward=reward)
        return load_game(GAME_SOURCE, source).Game

    return load_environment


@pytest.mark.parametrize("case", EDITED_CASES)
def test_a_constant_is_compared_whatever_its_type_and_adjacent_state(load_environment, case):
    before = compute_fingerprint(game_class := load_environment(*case))
    (game := game_class()).reset(0)
    game.step("left")
    assert list_changes(before, compute_fingerprint(game_class)) == []
    assert list_changes(before, compute_fingerprint(load_environment(*case))) == []
    assert list_changes(before, compute_fingerprint(load_environment(*case, value="0.9")))


@pytest.mark.parametrize(
    "header",
    [
        "RESOURCE = time.time()",
        "RESOURCE = f'{datetime.datetime.now()}-{os.getpid()}'",
        "RESOURCE = random.random(), np.random.rand()",
        "GENERATOR = np.random.default_rng()\nRESOURCE = GENERATOR.random()",
        "from uuid import uuid4 as make_id\nRESOURCE = make_id().hex",
        "def make_id(): return uuid.uuid4()\nRESOURCE = make_id()",
        "ROOT = tempfile.mkdtemp(dir=os.path.dirname(__file__))\nRESOURCE = os.path.join(ROOT, 'log')",
        "RESOURCE = {}\nRESOURCE['start'] = time.time()",
        "class RESOURCE: start = time.time()",
        "class Timer:\n    def __init__(self): self.start = time.time()\nRESOURCE = Timer()",
        "RESOURCE = httpx.Client(headers={'Authorization': 'secret-VALUE'})",
        "RESOURCE = logging.getLogger('VALUE'), threading.Lock(), queue.Queue(), threading.Event()",
        "RESOURCE = random.Random(VALUE), np.random.default_rng(int(VALUE * 10))",
        "RESOURCE = sqlite3.connect(':memory:', timeout=VALUE)\nRESOURCE.close()",
    ],
)
def test_volatile_values_and_handles_do_not_change_a_fingerprint(load_environment, header):
    before = compute_fingerprint(load_environment(header, "self.resource = RESOURCE"))
    assert compute_fingerprint(load_environment(header, "self.resource = RESOURCE", value="0.9")) == before


def test_a_volatile_variable_is_found_in_another_module_and_in_a_notebook(load_game, monkeypatch):
    load_game("SCALE = 2", "import time\nSCALE = time.time()")
    source = "import time\nfrom fp_helpers import SCALE\nSTART = time.time()\ndef score(state): return START + SCALE"
    fingerprints = []
    for run_count in (1, 2):
        sys.modules.pop("fp_helpers")
        exec(source, namespace := {"__name__": "__main__", "_ih": ["invalid syntax", *[source] * run_count]})
        fingerprints.append(compute_fingerprint(namespace["score"]))
    assert fingerprints[0] == fingerprints[1]


@pytest.mark.slow
def test_a_write_through_an_alias_excludes_only_its_key(load_environment, tmp_path):
    header = "START = time.time()\nCONFIG = {'bonus': VALUE, 'secret-key': 'secret-value', 'seed': -1}"
    case = header, "alias = CONFIG; alias['seed'] = seed, START, CONFIG['secret-key']", "CONFIG['bonus']"
    settings = {"env": "fp_game:Game", "methods": "base_only", "model": "uniform", "quiet": True}
    for episode_count in (1, 2):
        load_environment(*case)
        assert len(run_study(tmp_path / "run", **settings, episodes=episode_count).run.episodes) == episode_count
    load_environment(*case, value="0.9")
    with pytest.raises(DialError, match=r": fp_game.CONFIG changed\. Restore it"):
        run_study(tmp_path / "run", **settings, episodes=3)
    assert "secret" not in (tmp_path / "run/user_code.json").read_text()
