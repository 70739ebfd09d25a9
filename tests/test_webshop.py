import itertools
import json
import math
import random
from collections import Counter

import pytest
from benchmark_data import SAMPLES_DIRECTORY, collect_agent_inputs, needs_samples, write_json, write_parquet
from conftest import apply_actions

from dial_nb.core.errors import DialError
from dial_nb.envs import make
from dial_nb.envs.webshop import catalog
from dial_nb.envs.webshop.goals import GoalTemplate, compute_reward, compute_type_factor, make_goal
from dial_nb.envs.webshop.products import parse_product
from dial_nb.envs.webshop.search import SearchIndex, write_search_index

pytest.importorskip("bm25s")
pytestmark = pytest.mark.usefixtures("data_cache")


def make_record(asin, name, pricing="$24.00", **options):
    groups = {name: [{"value": value} for value in values] for name, values in options.items()}
    texts = {"full_description": "Boils fast.", "small_description": ["Holds a litre", "Limescale filter"]}
    hidden_fields = {"query": "Kettles ", "product_category": "Home › Kitchen › Kettles"}
    return {"asin": asin, "name": name, "pricing": pricing, "customization_options": groups, **texts, **hidden_fields}


KETTLE = make_record("K1", "Steel kettle", Color=["White", "Jet Black"], Size=["1/2 L [small]", "2 L"])
PRODUCTS = [KETTLE, *(make_record(f"P{index}", f"Plain kettle {index}", "$500") for index in range(12))]
ATTRIBUTES = {
    "K1": {"attributes": ["cordless"], "instruction": "Find a kettle", "instruction_attributes": ["cordless"]}
}
HUMAN_ENTRY = {
    "instruction": "a black kettle.",
    "instruction_attributes": ["cordless"],
    "instruction_options": ["black"],
}
OPEN_ITEM = ["search[steel kettle]", "click[k1]"]


@pytest.fixture
def make_env(tmp_path):
    def make_env(products=PRODUCTS, attributes=ATTRIBUTES, human_entries=(HUMAN_ENTRY,), **options):
        write_json(tmp_path / "shop/items_shuffle.json", products)
        write_json(tmp_path / "shop/items_ins_v2.json", attributes)
        write_json(tmp_path / "shop/items_human_ins.json", {"K1": human_entries})
        return make("webshop", data=tmp_path / "shop", **{"goals": "human", **options})

    return make_env


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        ([*OPEN_ITEM, "click[jet black]"], 1),
        ([*OPEN_ITEM, "click[white]", "Click[Jet Black]", "click[1 | 2 l [small]]"], 1),
        ([*OPEN_ITEM, "click[jet black]", "click[features]", "click[< prev]"], 1),
        ([*OPEN_ITEM, "click[jet black]", "click[< prev]", "click[k1]"], 2 / 3),
        ([*OPEN_ITEM, "click[jet black]", *OPEN_ITEM], 2 / 3),
        ([*OPEN_ITEM, "click[white]"], 2 / 3),
        (["search[plain]", "click[p0]"], 0),
    ],
)
def test_reward_is_the_fraction_of_satisfied_requirements(make_env, actions, expected):
    env = make_env()
    state = apply_actions(env, "0", *actions)
    final_state = env.step(state, "click[Buy Now]")
    assert (state.reward, state.metrics["purchased"], final_state.metrics["purchased"]) == (0, 0, 1)
    assert (final_state.done, final_state.reward, final_state.success) == (True, pytest.approx(expected), expected == 1)
    assert env.is_finish("click[Buy Now]") and not env.is_finish("search[buy now]")


@pytest.mark.parametrize("view", ["compact", "official"])
def test_hidden_fields_do_not_affect_observations(make_env, view):
    hidden_fields = {"query": "toasters", "product_category": "Garden"}
    human_entry = HUMAN_ENTRY | {"instruction_attributes": ["quiet"], "instruction_options": ["white"]}
    changed_env = make_env(
        [product | hidden_fields for product in PRODUCTS], {"K1": {"attributes": ["x"]}}, [human_entry], view=view
    )
    actions = ["search[<a> cordless]", "search[<q> toasters]", *OPEN_ITEM, "click[attributes]", "click[description]"]
    actions += ["click[< prev]", "click[jet black]", "click[buy now]"]
    assert collect_agent_inputs(make_env(view=view), "0", actions) == collect_agent_inputs(changed_env, "0", actions)
    assert not apply_actions(changed_env, "0", *actions).success


def test_official_view_matches_the_official_text(make_env):
    env = make_env(view="official")
    goal = env.reset("0").observation.split(" [SEP] ")[2]
    assert goal.startswith("a black kettle, and price lower than ")

    def get_page_text(*actions):
        text = apply_actions(env, "0", *actions).observation.replace(" [SEP] ", ";")
        return text.removeprefix(f"Instruction:;{goal};Back to Search;")

    assert (
        get_page_text() == get_page_text(*OPEN_ITEM, "click[back to search]") == f"WebShop;Instruction:;{goal};Search"
    )
    assert get_page_text("search[steel]") == "Page 1 (Total results: 1);Next >;K1;Steel kettle;$24.0"
    assert get_page_text("search[kettle]", "click[next >]").startswith("Page 2 (Total results: 13);< Prev;Next >;P10;")
    assert get_page_text("search[limescale]") == get_page_text("search[the]") == "Page 1 (Total results: 0);Next >"
    assert get_page_text(*OPEN_ITEM) == (
        "< Prev;color;white;jet black;size;1 | 2 l [small];2 l;Steel kettle;Price: $24.0;Rating: N.A.;"
        "Description;Features;Reviews;Buy Now"
    )
    assert get_page_text(*OPEN_ITEM, "click[features]") == "< Prev;Holds a litre;Limescale filter"
    for invalid in ("click[buy now]", "click[p0]", "click[< prev]", "search[]", "dance"):
        assert get_page_text("search[steel]", invalid) == get_page_text("search[steel]")


@pytest.mark.parametrize(
    ("title", "is_related", "expected"),
    [("sofa", True, 0), ("aa", True, 0.1), ("aa bb", True, 1), ("aa bb", False, 0.5), ("aa bb cc", False, 1)],
)
def test_type_factor(title, is_related, expected):
    target = parse_product(make_record("A", "aa bb cc dd ee ff gg hh ii jj jj"), [])
    purchase = target._replace(title=title, query="other", categories=target.categories[: 2 if is_related else 1])
    assert compute_type_factor(purchase, target) == expected


@pytest.mark.parametrize(
    ("goal_option", "selected_value", "is_match"),
    [("large", "x-large", True), ("8", "8.5", True), ("pack of 2", "pack of 3", True), ("red", "blue", False)],
)
def test_options_use_the_official_fuzzy_matching(goal_option, selected_value, is_match):
    product = parse_product(KETTLE, [])
    goal = make_goal(product, GoalTemplate("", ["limescale filter"], [goal_option]))
    assert (compute_reward(goal, product, [selected_value]) == 1) == is_match


def test_color_substring_makes_a_synthetic_goal_unachievable(make_env):
    env = make_env([make_record("K1", "Kettle", shape=["rectangular", "round", "oval"])], goals="synthetic")
    assert "cannot get the full official reward: 1 of the first 3" in env.notes()[0]
    product = parse_product(make_record("A", "Milk", flavor=["peppermint cookie"]), ["vegan"])
    goal = make_goal(product, GoalTemplate("Find me milk", ["vegan"], None))
    assert compute_reward(goal, product, ["peppermint cookie"]) == pytest.approx(2 / 3)


def test_only_the_compact_view_stops_listing_a_selected_option(make_env):
    compact, official = (
        apply_actions(make_env(view=view), "0", *OPEN_ITEM, "click[white]") for view in ("compact", "official")
    )
    assert set(official.actions) - set(compact.actions) == {"click[white]", "click[jet black]"}
    assert compact.observation.startswith("Chosen color: white.") and compact.observation.endswith("Choose the size.")


def test_prices_and_price_limits():
    assert parse_product(make_record("A", "x", None), []).price_text == "$100.0"
    ranged = parse_product(make_record("A", "x", "$1,012.50 - $1,020.00"), [])
    assert ranged.price_text == "$1012.5 to $1020.0" and 1012.5 < ranged.price < 1020
    assert make_goal(ranged, GoalTemplate("any.", ["x"], [])).text == "any"
    low_priced = parse_product(make_record("A", "x", "$20"), [])
    assert {make_goal(low_priced, GoalTemplate(str(index), ["x"], [])).price_limit for index in range(50)} == {
        40,
        50,
        60,
    }


def test_goal_ids_and_splits_match_the_official_ones(make_env):
    human_entries = [HUMAN_ENTRY | {"instruction": f"#{index}#"} for index in range(12_087)]
    human_entries.insert(5, HUMAN_ENTRY | {"instruction_attributes": []})
    env = make_env(human_entries=human_entries, goals="auto")
    assert [env.reset(task).observation.split("#")[1] for task in "012"] == ["8655", "10304", "6940"]
    assert len(env.tasks()) == 500 and env.describe()["goals"] == "human"
    assert env.notes() == ["Skipped instructions without attributes: 1 (the first is for K1)."]
    assert make_env(human_entries=human_entries, split="eval").tasks() == [str(goal_id) for goal_id in range(500, 1500)]


def test_synthetic_goals_cover_every_combination_in_the_official_order(make_env):
    env = make_env(goals="auto")
    pairs = list(itertools.product(["white", "jet black"], ["1 | 2 l [small]", "2 l"]))
    random.Random(233).shuffle(pairs)
    for task, (color, size) in zip(env.tasks(), pairs, strict=True):
        assert f"Find a kettle with color: {color}, and size: {size}, and price" in env.reset(task).observation
        assert apply_actions(env, task, *OPEN_ITEM, f"click[{color}]", f"click[{size}]", "click[buy now]").success
        assert env.group(task) == "K1"
    assert "options={'goals': 'human'}" in env.notes()[0]


def test_search_matches_a_reference_bm25(tmp_path):
    rng, vocabulary = random.Random(0), [f"w{index}" for index in range(200)]
    documents = [rng.choices(vocabulary, range(200, 0, -1), k=rng.randint(1, 12)) for _ in range(4000)]
    write_search_index(map(" ".join, documents), tmp_path)
    index, mean_length = SearchIndex(tmp_path), sum(map(len, documents)) / len(documents)
    document_frequency = Counter(word for document in documents for word in set(document))

    def compute_bm25(document, query):
        length_penalty = 0.9 * (0.6 + 0.4 * len(document) / mean_length)
        idf = {
            word: math.log(1 + (4000 - document_frequency[word] + 0.5) / (document_frequency[word] + 0.5))
            for word in query
        }
        return sum(idf[word] * document.count(word) / (document.count(word) + length_penalty) for word in query)

    for query in (["w199"], ["w0"], rng.sample(vocabulary, 3), vocabulary[:20]):
        scores = [compute_bm25(document, query) for document in documents]
        top_scores = sorted(filter(None, scores), reverse=True)[:50]
        assert [scores[document_id] for document_id in index.search(" ".join(query))] == pytest.approx(
            top_scores, rel=1e-5
        )


def test_catalog_is_reindexed_only_when_its_files_change(tmp_path, make_env, monkeypatch):
    env = make_env()
    assert "Copper" in apply_actions(make_env([KETTLE | {"name": "Copper kettle"}]), "0", "search[copper]").observation
    monkeypatch.setattr(catalog, "_build_index", lambda *_: pytest.fail("The cached index was rebuilt."))
    assert make_env().describe() == env.describe() and tmp_path.name not in json.dumps(env.describe())


def test_alternative_file_layouts_give_the_same_observations(tmp_path, make_env):
    expected = collect_agent_inputs(make_env(), "0", OPEN_ITEM)
    for suffix, products in (("_1000", "small/data/items_shuffle_1000.json"), ("", "rows/items_shuffle.parquet")):
        path = tmp_path / products
        (write_json if suffix else write_parquet)(path, PRODUCTS)
        write_json(path.parent / f"items_ins_v2{suffix}.json", ATTRIBUTES)
        write_json(path.parent / "items_human_ins.json", {"K1": [HUMAN_ENTRY]})
        for data in (path, tmp_path / products.split("/")[0]):
            assert collect_agent_inputs(make("webshop", data=data, goals="human"), "0", OPEN_ITEM) == expected


def test_unusable_products_are_counted_and_errors_name_their_location(make_env):
    env = make_env([KETTLE, KETTLE, {"asin": "nan"}, {"asin": "B" * 11}])
    assert env.notes() == ["Skipped products with an invalid or repeated ASIN: 3 (the first is 'K1')."]
    for arguments, message in (
        ({"products": [KETTLE, make_record("X", "x", "free")]}, r"items_shuffle\.json, record 2 .*'free'"),
        ({"products": []}, "no usable product"),
        ({"attributes": []}, r"items_ins_v2\.json is not a JSON object"),
        ({"attributes": {"K1": {"attributes": "x"}}}, r"items_ins_v2\.json, product K1"),
        ({"human_entries": [{"instruction": "x"}]}, r"items_human_ins\.json, product K1 .* 'instruction_options'"),
        ({"split": "eval"}, "The eval split is empty"),
        ({"view": "offical"}, "Did you mean 'official'"),
    ):
        with pytest.raises(DialError, match=message):
            make_env(**arguments)
    with pytest.raises(DialError, match="princeton-nlp/WebShop"):
        make("webshop")


@pytest.mark.slow
@needs_samples
def test_target_product_succeeds_and_an_unrelated_one_fails_on_the_samples():
    human_entries = json.loads((SAMPLES_DIRECTORY / "webshop/items_human_ins.json").read_text())
    titles = {
        item["asin"]: item["name"]
        for item in json.loads((SAMPLES_DIRECTORY / "webshop/items_shuffle.json").read_text())
    }
    env = make("webshop", data=SAMPLES_DIRECTORY / "webshop", goals="human")
    assert len(env.tasks()) == 8
    for task in env.tasks():
        asin = env.group(task)
        options = [f"click[{option}]" for option in human_entries[asin][0]["instruction_options"]]
        assert apply_actions(env, task, f"search[{titles[asin]}]", f"click[{asin}]", *options, "click[buy now]").success
        results = apply_actions(env, task, "search[chocolate cookies]")
        final_state = env.step(env.step(results, results.actions[2]), "click[buy now]")
        assert final_state.done and not final_state.success
