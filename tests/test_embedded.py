"""The packed forward pass, compared with that of transformers, and a short run on a real backbone."""

import asyncio
import random

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode

from dial_nb import DialError, run_study
from dial_nb.actions import Form
from dial_nb.core.seeds import draw_uniform
from dial_nb.llm.cache import Cache
from dial_nb.llm.core import Message, Prompt, to_chat_messages
from dial_nb.llm.decoder import TokenBackend
from dial_nb.llm.local import batching, cuda, drafts, forward
from dial_nb.llm.local.batching import Scheduler
from dial_nb.llm.local.forward import HalfWeightLinear, PackedLinear, TreeRunner, pack_float32_linear, replace_linears
from dial_nb.llm.local.loading import ARCHITECTURES
from dial_nb.llm.local.model import TransformersModel
from dial_nb.llm.local.prefixes import PrefixTree, TokenSequence
from dial_nb.llm.local.queries import GenerationQuery, HiddenStateQuery, LogitsQuery, OutputHead, TopLogitsQuery

pytestmark = pytest.mark.slow

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def make_tiny_model(architecture, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64, "head_dim": 16}
    heads = {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(architecture, initializer_range=0.2, **sizes, **heads, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def generate_sequences(count, max_length, seed=0):
    "Generate `count` token sequences that extend, truncate or repeat one another."
    rng, sequences = random.Random(seed), [()]
    for _ in range(count):
        prefix = rng.choice(sequences)[: rng.randrange(max_length)]
        sequences.append((*prefix, *(rng.randrange(64) for _ in range(rng.randrange(not prefix, 25))))[:max_length])
    return sequences[1:]


def make_scheduler(model, memory_bytes=10**7, context=200):
    return Scheduler(TreeRunner(model, memory_bytes, context), OutputHead(model.lm_head, model.lm_head.weight))


def run_queries(scheduler, queries):
    async def submit_queries():
        return await asyncio.gather(*map(scheduler.submit_query, queries))

    return asyncio.run(submit_queries())


def compute_states(scheduler, sequences):
    queries = [HiddenStateQuery(TokenSequence(tokens), 64) for tokens in sequences]
    return torch.tensor(run_queries(scheduler, queries), device=scheduler.runner.device)


@pytest.mark.parametrize(
    ("architecture", "options"), [*((name, {}) for name in ARCHITECTURES), ("mistral", {"sliding_window": 7})]
)
@pytest.mark.parametrize("memory_bytes", [0, 10**7])
@pytest.mark.parametrize("device", DEVICES)
def test_logits_match_transformers(architecture, options, memory_bytes, device):
    model, sequences = make_tiny_model(architecture, **options).to(device), generate_sequences(40, 60)
    expected = torch.cat([model(torch.tensor([tokens], device=device)).logits[:, -1] for tokens in sequences])
    scheduler = make_scheduler(model, memory_bytes, context=60)
    hidden = torch.cat([compute_states(scheduler, sequences[start : start + 16]) for start in range(0, 40, 16)])
    runner = scheduler.runner
    torch.testing.assert_close(model.get_output_embeddings()(hidden), expected, atol=2e-4, rtol=1e-4)
    distinct_count = len({tokens[:end] for tokens in sequences for end in range(1, len(tokens) + 1)})
    assert runner.computed_tokens == distinct_count if memory_bytes else runner.computed_tokens > distinct_count


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_error_is_comparable_to_that_of_transformers(device):
    model, sequences = make_tiny_model("qwen3").to(device), generate_sequences(40, 200)

    def compute_reference():
        rows = (torch.tensor([tokens], device=device) for tokens in sequences)
        return torch.cat([model.base_model(row).last_hidden_state[:, -1] for row in rows]).float()

    expected = compute_reference()
    model = model.bfloat16()
    reference_error = (compute_reference() - expected).abs().mean()
    states = compute_states(make_scheduler(model), sequences)
    assert (states - expected).abs().mean() < 1.5 * reference_error


def test_bfloat16_results_on_a_cpu_do_not_depend_on_the_batch():
    model, sequences = make_tiny_model("llama").bfloat16(), generate_sequences(12, 100)
    scheduler = make_scheduler(model)
    batched = compute_states(scheduler, sequences)
    scheduler.runner.tree.clear()
    assert torch.equal(
        batched, torch.cat([compute_states(scheduler, [tokens]) for tokens in reversed(sequences)]).flip(0)
    )


def attend_to_listed_blocks(queries, keys, values, block_mask, scale, kernel_options):
    "Compute FlexAttention densely. Like its kernel, read only the blocks that `block_mask` lists."
    rows, slots = torch.arange(queries.shape[2])[:, None], torch.arange(keys.shape[2])
    assert block_mask.seq_lengths == (len(rows), len(slots))
    is_listed = block_mask.kv_indices[0, 0].argsort(1) < block_mask.kv_num_blocks[0, 0, :, None]
    is_listed = is_listed[rows // cuda.BLOCK_SIZE, slots // cuda.BLOCK_SIZE]
    mask = is_listed & block_mask.mask_mod(0, 0, rows, slots)
    return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)


class GraphCaptureCheck(TorchDispatchMode):
    "Fail at an operator that copies between the host and the device, which a CUDA graph cannot record."

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        host_operators = "_local_scalar_dense", "is_nonzero", "item", "nonzero", "lift_fresh"
        assert operator.overloadpacket.__name__ not in host_operators
        return operator(*arguments, **options or {})


class CpuGraphRecorder:
    def capture_graph(self, function):
        with GraphCaptureCheck():
            function()
        return function


LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [9.0] * 8, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("architecture", "options", "memory_bytes"),
    [
        *((name, {}, 10**6) for name in ARCHITECTURES),
        ("mistral", {"sliding_window": 7}, 0),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 100}, 0),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
def test_the_graph_runner_matches_transformers(monkeypatch, architecture, options, memory_bytes, device):
    monkeypatch.setattr(forward, "supports_graphs", lambda device, dtype: True)
    monkeypatch.setattr(cuda, "CUDA_TOKENS_PER_PASS", 128)
    if device == "cpu":
        monkeypatch.setattr(cuda, "GraphRecorder", lambda device: CpuGraphRecorder())
        monkeypatch.setattr(cuda, "compile_flex_attention", lambda: attend_to_listed_blocks)
    model, sequences = make_tiny_model(architecture, **options).to(device), generate_sequences(40, 60)
    rows = (torch.tensor([tokens], device=device) for tokens in sequences)
    expected = torch.cat([model.base_model(row).last_hidden_state[:, -1] for row in rows])
    scheduler = make_scheduler(model, memory_bytes, context=100)
    scheduler.limits = scheduler.limits._replace(token_count=200, in_flight_count=2)
    monkeypatch.setattr(batching, "MIN_OVERLAPPED_QUERIES", 2)
    torch.testing.assert_close(compute_states(scheduler, sequences), expected, atol=2e-4, rtol=1e-4)


def generate_reference(model, tokens, temperature, seed, token_count):
    "Sample with one plain forward pass per token, and return pairs of (token, log-probability)."
    samples = []
    for index in range(token_count):
        logits = model(torch.tensor([tokens], device=model.device)).logits[0, -1].double()
        cumulative = (logits / (temperature or 1e-9)).softmax(0).cumsum(0)
        tokens += (token := int((cumulative < draw_uniform(seed, "blank", index)).sum()),)
        samples.append((token, pytest.approx(logits.log_softmax(0)[token].item(), abs=1e-3)))
    return samples


def make_generation(prompt, temperature, seed, token_count, samples):
    def add_token(token, logprob):
        samples.append((token, logprob))
        return len(samples) == token_count

    return GenerationQuery(TokenSequence((), prompt), temperature, seed, add_token)


@pytest.mark.parametrize("memory_bytes", [0, 10**7])
@pytest.mark.parametrize("device", DEVICES)
def test_a_mixed_batch_matches_transformers(memory_bytes, device):
    model, prompts = make_tiny_model("llama").to(device), generate_sequences(4, 12, seed=3)
    temperatures = dict(enumerate((0, 0.7, 2)))
    cases = [(tokens, temperature, seed, 14 + seed) for tokens in prompts for seed, temperature in temperatures.items()]
    expected = [generate_reference(model, *case) for case in cases]
    logits = model(torch.tensor(prompts[:1], device=device)).logits[0, -1]

    samples, sequences = [[] for _ in cases], {tokens: TokenSequence(tokens) for tokens in prompts}
    queries = [LogitsQuery(sequences[prompts[0]], (9, 3)), TopLogitsQuery(sequences[prompts[0]], 5)]
    queries += [make_generation(sequences[case[0]], *case[1:], row) for case, row in zip(cases, samples, strict=True)]
    branch_logits, top_logits, *_ = run_queries(make_scheduler(model, memory_bytes, context=30), queries)
    assert samples == expected
    assert branch_logits == pytest.approx(logits[[9, 3]].tolist(), abs=1e-3)
    assert top_logits == pytest.approx(logits.topk(5).values.tolist(), abs=1e-3)


@pytest.mark.parametrize("memory_bytes", [0, 10**7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_drafts_save_passes_and_change_no_reply(dtype, memory_bytes):
    def generate_replies(overhead_tokens):
        model = make_tiny_model("llama")
        model.lm_head.weight[4:] = 0  # Replies then consist mostly of four tokens, and repeat themselves
        model.lm_head.weight.mul_(4)
        scheduler, samples = make_scheduler(model.to(dtype), memory_bytes, context=100), [[], [], []]
        scheduler.limits = scheduler.limits._replace(overhead_tokens=overhead_tokens)
        prompt = TokenSequence([5, 1, 2, 3, 1])
        run_queries(scheduler, [make_generation(prompt, seed / 2, seed, 60, row) for seed, row in enumerate(samples)])
        return torch.tensor(samples), scheduler.runner.pass_count

    (expected, plain_pass_count), (samples, pass_count) = generate_replies(0), generate_replies(128)
    torch.testing.assert_close(samples, expected, atol=1e-4 * (dtype == torch.float32), rtol=0)
    assert pass_count < plain_pass_count == 60


def test_find_continuation_matches_a_plain_search():
    for tokens in ([token % 3 for token in sequence] for sequence in generate_sequences(200, 30)):
        matches = [
            (length, end)
            for length in range(1, drafts.MAX_MATCH_LENGTH + 1)
            for end in range(length, len(tokens))
            if tokens[end - length : end] == tokens[-length:]
        ]
        length, end = max(matches, default=(0, len(tokens)))
        assert drafts.find_continuation(np.array(tokens)) == (length, tokens[end : end + drafts.MAX_DRAFT_LENGTH])


def test_replies_that_exceed_the_kv_cache_are_not_recomputed_at_every_token():
    scheduler = make_scheduler(make_tiny_model("llama"), memory_bytes=0, context=50)
    run_queries(scheduler, [make_generation(TokenSequence([seed] * 10), 1, seed, 40, []) for seed in range(12)])
    assert scheduler.runner.computed_tokens < 2 * 12 * 50


def test_a_failed_pass_fails_its_queries_and_leaves_no_unwritten_slots():
    model, sequences = make_tiny_model("llama"), generate_sequences(5, 30)
    expected = torch.cat([model.model(torch.tensor([tokens])).last_hidden_state[:, -1] for tokens in sequences])
    scheduler = make_scheduler(model)
    with model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        compute_states(scheduler, sequences)
    torch.testing.assert_close(compute_states(scheduler, sequences), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("convert", [PackedLinear, pack_float32_linear])
def test_reordered_linears_match_standard_linears(convert):
    model, tokens = make_tiny_model("qwen2").bfloat16().float(), torch.tensor([[3, 9, 27]])
    expected = model(tokens).logits
    replace_linears(model, convert)
    torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("weight", "is_packed"), [(0.75, True), (2**-30, True), (0.1, False), (2.0**17, False), (torch.nan, False)]
)
def test_a_weight_is_packed_only_if_float16_represents_it(weight, is_packed):
    linear = torch.nn.Linear(4, 3).requires_grad_(False)
    linear.weight.fill_(0.5)[1, 2] = weight
    assert isinstance(pack_float32_linear(linear), HalfWeightLinear) == is_packed


def test_cached_slots_hold_the_expected_prefix():
    tree, prefix_by_slot = PrefixTree(100), {}
    for tokens in generate_sequences(2000, 30):
        sequence = TokenSequence(tokens)
        cached_count, slots = len(tokens) - tree.allocate_slots(sequence), sequence.slots
        assert all(prefix_by_slot[slot] == tokens[: depth + 1] for depth, slot in enumerate(slots[:cached_count]))
        prefix_by_slot |= {slot: tokens[: depth + 1] for depth, slot in enumerate(slots)}
        assert len(set(slots)) == len(tokens)


def test_unsupported_architecture_error_suggests_vllm(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(DialError, match="dial serve"):
        TransformersModel(str(tmp_path))


@pytest.mark.model
def test_a_real_model_decodes_as_transformers_does():
    embedded = TransformersModel(MODEL_NAME, precision="float32", device="cpu")
    question = (Message("user", "Name three fruits."),)

    async def query_backend():
        backend = TokenBackend(embedded, Cache())
        (reply,) = await backend.sample(Prompt(question, forms=(Form(max_tokens=10, multiline=True),)), 0, range(1))
        return reply, await backend.compute_entropy(question)

    reply, entropy = asyncio.run(query_backend())
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype="float32")
    inputs = embedded.tokenizer.apply_chat_template(
        to_chat_messages(question), add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(
        **inputs, max_new_tokens=10, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    assert reply.prompt_tokens == inputs["input_ids"].shape[1]
    assert reply.text == embedded.tokenizer.decode(output.sequences[0, reply.prompt_tokens :], skip_special_tokens=True)
    assert reply.logprobs == pytest.approx([step.log_softmax(1).max().item() for step in output.logits], abs=1e-3)
    assert entropy == pytest.approx(stats.entropy(output.logits[0][0].topk(20).values.softmax(0)), abs=1e-3)


@pytest.mark.model
def test_a_short_run_on_a_real_model(tmp_path):
    "Run TWExpress at two concurrency levels, and then resume the finished run."
    settings = {"model": MODEL_NAME, "explore": 1, "episodes": 2, "max_steps": 2, "horizon": 2, "candidates": 3}
    settings |= {"methods": "base_only,always_trigger,dial@no_llm", "precision": "float32", "quiet": True}
    run = run_study(tmp_path / "a", "demo", **settings).run
    serial = run_study(tmp_path / "b", "demo", concurrency=1, **settings).run
    pd.testing.assert_frame_equal(run.episodes, serial.episodes)
    pd.testing.assert_frame_equal(run.steps, serial.steps, atol=1e-3)

    assert len(run.cells[0]["backend"]["revision"]) == 40
    assert run.steps.token_entropy.between(0.001, 3).all() and run.episodes.invalid_replies.sum() == 0
    evaluated = run.episodes[run.episodes.phase == "evaluate"].pivot(index="task", columns="method", values="reward")
    gains = run.steps[run.steps.method == "always_trigger"].groupby("task").gain.sum()
    assert gains.any()
    assert gains.tolist() == pytest.approx((evaluated.always_trigger - evaluated.base_only).tolist())
    assert run_study(tmp_path / "a", "demo", **settings).run.computed_tokens == run.computed_tokens > 0
