"""Calls reward functions as TRL's GRPOTrainer does."""

from __future__ import annotations

import base64
import io
from types import SimpleNamespace
from typing import Any, Callable

from rille_worker import environments, files, values

NOT_PASSED = ("prompt", "completion", "completion_ids")


def picture(text: str) -> Any:
    png = base64.b64decode(text)
    try:
        from PIL import Image
    except ImportError:
        return png
    return Image.open(io.BytesIO(png)).convert("RGB")


def accepted(function: Callable, keywords: dict) -> dict:
    names = files.parameters(function)
    for name, parameter in names.items():
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if is_named and parameter.default is parameter.empty and name not in keywords:
            raise files.Refusal(f'it takes "{name}", which is no column of the data; it can have {", ".join(keywords)}')
    if not names or any(parameter.kind is parameter.VAR_KEYWORD for parameter in names.values()):
        return keywords
    return {name: value for name, value in keywords.items() if name in names}


def scores(returned: Any, count: int) -> list:
    if isinstance(returned, (str, dict)) or not hasattr(returned, "__iter__") or getattr(returned, "ndim", 1) == 0:
        raise files.Refusal(f"it must return a list with a reward for each completion, not {returned!r:.100}")
    returned = list(returned)
    if len(returned) != count:
        raise files.Refusal(f"it returned {len(returned)} rewards for {count} completions")
    try:
        return [values.score(value) for value in returned]
    except ValueError as error:
        raise files.Refusal(str(error)) from None


def call(key: str, samples: list[dict], state: dict) -> Any:
    metrics: dict[str, list] = {}
    extra: dict[str, list] = {}
    rows = [sample["row"] for sample in samples]
    columns = dict.fromkeys(name for row in rows for name in row if name not in NOT_PASSED)
    keywords = {name: [row.get(name) for row in rows] for name in columns}
    keywords["prompts"] = [sample["prompt"] for sample in samples]
    keywords["completion_ids"] = [sample["ids"] for sample in samples]
    if "png" in samples[0]:
        keywords["completions"] = keywords["images"] = [picture(sample["png"]) for sample in samples]
    else:
        keywords["completions"] = [sample["completion"] for sample in samples]
    if "environment" in samples[0]:
        keywords["environments"] = [environments.in_use[sample["environment"]] for sample in samples]
    keywords["trainer_state"] = SimpleNamespace(**state)
    keywords["log_metric"] = lambda name, value: metrics.setdefault(str(name), []).append(float(value))
    keywords["log_extra"] = lambda column, values: extra.setdefault(str(column), []).extend(values)

    def finish(returned: Any) -> dict:
        rewards = scores(returned, len(samples))
        means = {name: sum(logged) / len(logged) for name, logged in metrics.items()}
        return {"rewards": rewards, "metrics": values.plain(means), "extra": values.plain(extra)}

    function = files.found[key]
    return files.then(function(**accepted(function, keywords)), finish)


HANDLERS = [call]
