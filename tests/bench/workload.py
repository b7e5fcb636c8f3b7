"""The step workload, and the arithmetic that it needs."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Workload:
    """Prompts that share no prefix, completions of exactly `new_tokens`, rewards that vary in every group, beta 0."""

    prompts: int = 4
    group_size: int = 8
    prompt_tokens: int = 96
    new_tokens: int = 64

    @property
    def samples(self) -> int:
        return self.prompts * self.group_size

    @property
    def rows(self) -> int:
        """Tokens that pass through the model: each prompt once, and each completion but for its last token."""
        return self.prompts * self.prompt_tokens + self.samples * (self.new_tokens - 1)

    def flops(self, config: dict[str, Any]) -> float:
        """Of the matrix products and causal attention in one step on a Llama-like model."""
        width, heads, layers = config["hidden_size"], config["num_attention_heads"], config["num_hidden_layers"]
        projections = 2 * width * (heads + config["num_key_value_heads"]) * head_width(config)
        blocks = 2 * self.rows * layers * (projections + 3 * width * config["intermediate_size"])
        predictions = self.prompts + self.samples * (self.new_tokens - 1)
        head = 2 * predictions * width * config["vocab_size"]
        prompt_pairs = self.prompts * sum(range(1, self.prompt_tokens + 1))
        completion_pairs = self.samples * sum(range(self.prompt_tokens + 1, self.prompt_tokens + self.new_tokens))
        attention = 4 * (prompt_pairs + completion_pairs) * layers * heads * head_width(config)
        # The rollout and training each go forward once, and backward costs two forwards.
        return 4 * (blocks + head + attention)

    def cache_bytes(self, config: dict[str, Any]) -> int:
        """Of the rollout's keys and values, in bf16."""
        return self.rows * config["num_hidden_layers"] * config["num_key_value_heads"] * head_width(config) * 4


def head_width(config: dict[str, Any]) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


STEP = Workload()


@dataclass(frozen=True)
class Rows:
    """A step of `sft`, `dpo` or `distill`. Lengths are in tokens, and spread evenly from the first of a pair to the
    second. With a system message the rows are conversations, and else plain text."""

    description: str
    system_tokens: int
    prompt_tokens: tuple[int, int]
    answer_tokens: tuple[int, int]  # with the end token
    new_tokens: int  # of each of distillation's samples
    count: int = 8


ROWS = {
    "chat": Rows("chat", 64, (16, 128), (8, 96), 32),
    "even": Rows("even, unshared rows", 0, (STEP.prompt_tokens,) * 2, (STEP.new_tokens,) * 2, STEP.new_tokens),
}
