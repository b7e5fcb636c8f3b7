"""Users' values, as JSON can hold them."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping
from decimal import Decimal
from typing import Any


def plain(value: Any) -> Any:
    """NaN and infinities become None, as TRL reads NaN. What has no form in JSON becomes its text."""
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's scalars and arrays
        value = value.tolist()
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, int) and abs(value) < 2**63:
        return int(value)
    if isinstance(value, (numbers.Real, Decimal)):
        return float(value) if math.isfinite(value) else None
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return str(value)


def score(value: Any) -> float | None:
    """A reward. None and NaN mean that the sample is not scored."""
    if value is None:
        return None
    try:
        number = math.inf if isinstance(value, (str, bytes)) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        number = math.inf
    if math.isinf(number):
        raise ValueError(f"a reward must be a finite number or None, but is {value!r:.100}")
    return None if math.isnan(number) else number
