import copy
import json
import random
import re
from importlib.resources import files

import pytest

from dial_nb.core.errors import DialError
from dial_nb.envs import make
from dial_nb.envs.plancraft.crafting import GRID_SLOTS, SLOT_NAMES, CraftingTable, Stack
from dial_nb.envs.plancraft.environment import DEMONSTRATION, IMPOSSIBLE_ACTION

package = pytest.importorskip("plancraft.environment")
RECORDS = json.loads((files("plancraft") / "data" / "val.small.json").read_text())


@pytest.fixture(scope="module")
def env():
    return make("plancraft", split="val.small")


@pytest.fixture(scope="module")
def table():
    return CraftingTable()


def parse_inventory(record):
    return {int(slot): dict(stack) for slot, stack in record["slotted_inventory"].items()}


def write_tasks(directory, records):
    path = directory / "test.json"
    path.write_text(json.dumps(records))
    return path


def find_listed_action(action, state, planner_state):
    "Return the action in `state` that equals the planner's `action` in `planner_state`, up to storage slots."
    verb, source, target, quantity = re.fullmatch(r"(\w+): from (\S+) to (\S+) with quantity (\d+)", action).groups()
    if source.startswith("[I"):
        item = planner_state.memory.inventory[SLOT_NAMES.index(source)].item
        stacks = state.memory.inventory.items()
        source = SLOT_NAMES[max((stack.quantity, slot) for slot, stack in stacks if slot > 9 and stack.item == item)[1]]
    target = r"\[I\d+\]" if target.startswith("[I") else re.escape(target)
    pattern = rf"{verb}: from {re.escape(source)} to {target} with quantity {quantity}"
    return next(candidate for candidate in state.actions if re.fullmatch(pattern, candidate))


def test_planner_solutions_succeed_with_only_listed_actions(env):
    from plancraft.environment.planner import get_subplans

    for record in [record for record in RECORDS if not record["impossible"]][::3]:
        planner_state = state = env.reset(record["id"])
        for subplan in get_subplans({"inventory": parse_inventory(record), "target": record["target"]})[0]:
            for action in subplan:
                state = env.step(state, find_listed_action(action, state, planner_state))
                planner_state = env.step(planner_state, action)
        assert planner_state.success and planner_state.done and planner_state.reward == 1
        assert state.success


def test_impossible_action_succeeds_on_exactly_the_impossible_tasks(env):
    for record in RECORDS:
        state = env.step(env.reset(record["id"]), IMPOSSIBLE_ACTION)
        assert state.done and state.success == record["impossible"] == state.reward
    assert env.is_finish("impossible: no wood") and not env.is_finish("think: impossible: no")


@pytest.mark.slow
def test_random_actions_match_the_package_simulator(env):
    rng = random.Random(0)
    simulator = package.PlancraftEnvironment(resolution="low")
    output_count = 0
    for record in RECORDS[:15]:
        state = env.reset(record["id"])
        simulator.reset(parse_inventory(record))
        while True:
            moves = [action for action in state.actions if action.startswith(("move", "smelt"))]
            occupied_slots = [SLOT_NAMES[slot] for slot in state.memory.inventory]
            arbitrary_move = (
                f"{rng.choice(['move', 'smelt'])}: from {rng.choice(occupied_slots)} to {rng.choice(SLOT_NAMES[1:14])}"
            )
            is_listed = rng.random() < 0.6
            action = (
                rng.choice([moves[0], rng.choice(moves)])
                if is_listed
                else f"{arbitrary_move} with quantity {rng.randint(1, 3)}"
            )
            state = env.step(state, action)
            if state.done:
                break
            handler = package.MoveActionHandler() if action.startswith("move") else package.SmeltActionHandler()
            if not isinstance(command := handler.match(action), str):
                simulator.step(command)
            assert state.memory.inventory == {slot: Stack(*stack.values()) for slot, stack in simulator.state.items()}
            assert not (is_listed and state.observation == "Nothing changes.")
            output_count += state.signals["has_output"]
    assert output_count > 5


def test_every_recipe_works_as_described(table):
    rng = random.Random(0)
    for item in table.recipes:
        for line in table.describe_recipes(item).splitlines():
            verb, _, description = line.partition(": ")[2].partition(" ")
            if verb == "smelt":
                inventory = {10: Stack(rng.choice(description.split(" or ")), 1)}
                assert table.apply_action(inventory, "smelt: from [I1] to [I2] with quantity 1")[11].item == item
                continue
            placements = [placement.split(" in ") for placement in description.split("; ")]
            cells = [
                (cell, rng.choice(items.split(" or ")))
                for items, slot_names in placements
                for cell in slot_names.split()
            ]
            inventory = {SLOT_NAMES.index(cell): Stack(name, 1) for cell, name in cells[1:]} | {
                10: Stack(cells[0][1], 1)
            }
            assert table.apply_action(inventory, f"move: from [I1] to {cells[0][0]} with quantity 1")[0].item == item


def test_demonstration_matches_real_episodes(tmp_path):
    inventories = {
        "glass": {16: ("apple", 5), 34: ("sand", 1)},
        "andesite": {13: ("bone", 3), 18: ("cobblestone", 1), 27: ("diorite", 2)},
    }
    records = [
        {
            "id": target,
            "target": target,
            "impossible": False,
            "slotted_inventory": {slot: {"type": item, "quantity": count} for slot, (item, count) in stacks.items()},
        }
        for target, stacks in inventories.items()
    ]
    env, turns = make("plancraft", data=write_tasks(tmp_path, records)), iter(DEMONSTRATION)
    for task in env.tasks():
        state = env.reset(task)
        while not state.done:
            observation, action = next(turns)
            assert state.observation == observation and action in state.actions
            state = env.step(state, action)
        assert state.success
    assert not list(turns)


def test_search_lists_available_ingredients_and_only_the_target_gets_a_hint(tmp_path):
    task = {"id": "door", "target": "oak_door", "impossible": False}
    task["slotted_inventory"] = {"12": {"type": "oak_log", "quantity": 2}}
    env = make("plancraft", data=write_tasks(tmp_path, [task]))
    initial_state = env.reset("door")
    assert env.step(initial_state, "search: oak_door").observation.endswith("\nAvailable: none")
    assert env.step(initial_state, "search: oak_planks").observation.endswith("\nAvailable: oak_log from [I3]")
    assert env.step(initial_state, "search: warp_drive").observation == "There is no recipe by that name."
    planks = env.step(initial_state, "move: from [I3] to [A1] with quantity 1")
    assert planks.observation == "[0] 4 oak_planks\n[A1] 1 oak_log\n[I3] 1 oak_log"


def test_labels_and_plans_do_not_affect_observations(env, tmp_path):
    inverted_records = [
        {key: record[key] for key in ("id", "target", "slotted_inventory")} | {"impossible": not record["impossible"]}
        for record in RECORDS
    ]
    changed_env, rng = make("plancraft", data=write_tasks(tmp_path, inverted_records)), random.Random(1)
    for task in env.tasks():
        state, changed_state = env.reset(task), changed_env.reset(task)
        for _ in range(4):
            assert state == changed_state
            if not state.done:
                action = rng.choice([state.actions[0], rng.choice(state.actions[:-1])])
                state, changed_state = env.step(state, action), changed_env.step(changed_state, action)
        state, changed_state = (
            env.step(env.reset(task), IMPOSSIBLE_ACTION),
            changed_env.step(changed_env.reset(task), IMPOSSIBLE_ACTION),
        )
        assert state.observation == changed_state.observation and state.success != changed_state.success


@pytest.mark.parametrize(
    "action",
    ["", "dance", "move", "move: from [I99] to [A1] with quantity 1", "smelt: from [I1] to [0] with quantity 1"],
)
def test_invalid_action_only_uses_a_step(env, action):
    initial_state = env.reset(env.tasks()[0])
    state = env.step(initial_state, action)
    assert state.memory == initial_state.memory and "not a valid" in state.observation and not state.done


def test_step_does_not_mutate_the_previous_state(env):
    initial_state = env.reset(env.tasks()[0])
    snapshot = copy.deepcopy(initial_state)
    assert any(slot in GRID_SLOTS for slot in env.step(initial_state, initial_state.actions[1]).memory.inventory)
    assert initial_state == snapshot == env.reset(initial_state.task)


def test_splits_and_difficulties():
    assert len(make("plancraft").tasks()) == 580
    assert len(make("plancraft", difficulty="easy").tasks()) == 200
    with pytest.raises(DialError, match="Did you mean 'test'"):
        make("plancraft", split="tests")


def test_unusable_records_are_counted_and_errors_name_their_location(tmp_path):
    first, second = RECORDS[:2]
    env = make("plancraft", data=write_tasks(tmp_path, [first, first, second | {"target": "warp_drive"}]).parent)
    assert env.tasks() == [first["id"]] and len(env.notes()) == 2
    assert str(tmp_path) not in json.dumps(env.describe())
    for corrupt_fields in ({"slotted_inventory": {"77": {"type": "sand", "quantity": 1}}}, {"impossible": "false"}):
        with pytest.raises(DialError, match=r"test\.json, record 2 is not a Plancraft task"):
            make("plancraft", data=write_tasks(tmp_path, [first, second | corrupt_fields]))
