"""The cells of the recorded study. Their sizes were fixed before any result was computed."""

from typing import Any, NamedTuple

MODELS = {
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "3b": "HuggingFaceTB/SmolLM3-3B",
}
# These methods read only a step's signals, so they add no model call to a recording.
SIGNAL_METHODS = (
    "base_only,always_trigger,random@0.25,random,random@0.75,dial@no_llm,value_gate,value_gate@3e-5,"
    "cats,seag,corefine,s1_budget"
)
MAIN_METHODS = f"{SIGNAL_METHODS},dial,dial@reversed,catts,auq"
ABLATION_METHODS = (
    f"{MAIN_METHODS},dial@pool,dial@l2,dial@no_penalty,dial@elastic,dial@mi3,"
    "dial@mlp,dial@probe,dial@mlp+reversed,dial@probe+reversed"
)
# The token prices are the parameter counts in billions.
ESCALATION = {"optimizer": "escalate", "larger_model": MODELS["1.7b"], "token_price": 0.36, "larger_token_price": 1.7}


class Cell(NamedTuple):
    "One recording. `settings` override the `cpu` profile."

    env: str
    size: str
    methods: str
    explore: int
    episodes: int
    settings: dict[str, Any] | None = None


CELLS = {
    "twexpress-135m": Cell("twexpress", "135m", ABLATION_METHODS, 50, 200),
    "twexpress-360m": Cell("twexpress", "360m", ABLATION_METHODS, 50, 100),
    "fever-135m": Cell("fever", "135m", MAIN_METHODS, 50, 500),
    "fever-360m": Cell("fever", "360m", MAIN_METHODS, 100, 300),
    "fever-1.7b": Cell("fever", "1.7b", SIGNAL_METHODS, 50, 100),
    "fever-3b": Cell("fever", "3b", SIGNAL_METHODS, 50, 100),
    "fever-vote-135m": Cell("fever", "135m", SIGNAL_METHODS, 100, 200, {"optimizer": "vote@5"}),
    "hotpotqa-135m": Cell("hotpotqa", "135m", MAIN_METHODS, 50, 200),
    "hotpotqa-360m": Cell("hotpotqa", "360m", SIGNAL_METHODS, 50, 100),
    "hotpotqa-infopoor-135m": Cell("hotpotqa@infopoor", "135m", SIGNAL_METHODS, 50, 100),
    "hotpotqa-inforich-135m": Cell("hotpotqa@inforich", "135m", SIGNAL_METHODS, 50, 100),
    "webshop-135m": Cell("webshop", "135m", MAIN_METHODS, 30, 120),
    "webshop-360m": Cell("webshop", "360m", SIGNAL_METHODS, 50, 100),
    "gsm8k-escalate-360m": Cell("qa", "360m", SIGNAL_METHODS, 50, 100, ESCALATION | {"max_reply_tokens": 320}),
}
