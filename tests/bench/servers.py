"""`rille serve` and llama.cpp's server, built for this processor, under the same clients."""

import contextlib
import http.client
import json
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench import Bench
from llama_batched import convert, source_folder
from process import Record

CLIENTS, CALLS_EACH, PROMPT_TOKENS, NEW_TOKENS = 32, 2, 64, 64


def is_ready(port: int) -> bool:
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextlib.contextmanager
def listening(command: list[Any], log: Path) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [str(word) for word in [*command, "--port", port]]
    with log.open("w") as output, subprocess.Popen(words, stdout=output, stderr=output) as server:
        try:
            while not is_ready(port):
                if server.poll() is not None:
                    sys.exit(f"a server did not start: {log.read_text()}")
                time.sleep(0.1)
            yield port
        finally:
            server.kill()


def client(port: int, prompts: list[list[int]], new_tokens: int) -> None:
    for prompt in prompts:
        body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(
                "POST", "/v1/completions", json.dumps(body | {"stream_options": {"include_usage": True}})
            )
            events = [line[6:] for line in connection.getresponse() if line.startswith(b"data: {")]
        if json.loads(events[-1])["usage"]["completion_tokens"] != new_tokens:
            sys.exit("a server did not write every token")


def load(port: int, seed: int, calls: int, new_tokens: int) -> float:
    """The seconds that all clients take. No two prompts start alike, so neither side's prefix cache helps."""
    draw = random.Random(seed)
    prompts = [[draw.sample(range(1000, 40000), PROMPT_TOKENS) for _ in range(calls)] for _ in range(CLIENTS)]
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(lambda own: client(port, own, new_tokens), prompts))
    return time.perf_counter() - start


def measure(bench: Bench, command: list[Any], calls: int = CALLS_EACH) -> Record:
    with listening(command, bench.folder / "server.log") as port:
        load(port, 0, 1, 2)
        return {"seconds": load(port, 1, calls, NEW_TOKENS)}


def rille(bench: Bench, kind: str) -> list[Any]:
    precision = ["--quantize", "int8"] if kind == "q8_0" else []
    return [bench.options.rille, "serve", bench.model, "--threads", bench.options.threads, *precision]


def llama_cpp(bench: Bench, kind: str) -> dict[str, list[Any]]:
    """By name, each way to run it."""
    threads = bench.options.threads
    command = [source_folder() / "build/bin/llama-server", "--model", convert(bench, kind), "--no-ui", "--cache-ram", 0]
    command += ["--threads", threads, "--threads-batch", threads, "--threads-http", CLIENTS + 2]
    command += ["--parallel", CLIENTS, "--ctx-size", CLIENTS * 256]
    return {
        f"flash attention {flash}, {cache}": [*command, "--flash-attn", flash, flag]
        for flash in ("on", "off")
        for cache, flag in [("one cache", "--kv-unified"), ("a cache for each slot", "--no-kv-unified")]
    }
