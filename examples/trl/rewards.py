"""Two reward functions, as TRL's GRPOTrainer calls them."""

from typing import Any

from math_verify import parse, verify


def correct(completions: list[list[dict]], solution: list[str], **kwargs: Any) -> list[float | None]:
    """1 if the answer equals the solution, in whatever form; None if the solution cannot be read."""
    rewards = []
    for completion, text in zip(completions, solution, strict=True):
        expected = parse(text)
        rewards.append(float(verify(expected, parse(completion[0]["content"]))) if expected else None)
    return rewards


def brief(completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
    """From 1 for no tokens down to 0 for 64."""
    return [max(0.0, 1 - len(ids) / 64) for ids in completion_ids]
