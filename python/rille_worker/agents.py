"""Agents: functions of a row and an endpoint, which call the policy through a client of their own."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import urllib.request
from typing import Any

from rille_worker import files, values


@functools.cache
def prepare() -> None:
    # Each agent has a connection, and many systems allow only 1,024 files unless asked.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Clients would send calls of the endpoint, with its key, to a proxy, which cannot reach it.
    proxies = urllib.request.getproxies()
    if proxies and proxies.get("no") != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, [proxies.get("no"), "127.0.0.1"]))


def finish(result: Any) -> Any:
    is_number = isinstance(result, (bool, float))  # `return answer == expected` is a reward
    result = values.score(result) if is_number else values.plain(result)
    return float(result) if isinstance(result, bool) else result  # as NumPy's bool has become


def play(key: str, row: dict, base_url: str, api_key: str) -> Any:
    prepare()
    return files.then(files.found[key](row, base_url, api_key), finish)


HANDLERS = [play]
