"""The global generators that users' code draws from, so that runs repeat."""

import random
import sys

latest = [0]


def use(number: int) -> None:
    latest[0] = number
    random.seed(number)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(number % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(number)


def rewind() -> None:
    """Undoes the draws since the latest seed."""
    use(latest[0])
