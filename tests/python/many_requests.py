"""Sends a server 10,000 requests, good and bad, and prints its resident size and open files after each 1,000 as JSON.

Usage: many_requests.py PORT PID
"""

import http.client
import json
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

PORT, PID = int(sys.argv[1]), sys.argv[2]
HEADERS = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}


def send(number: int) -> None:
    text = random.Random(number).randbytes(20).hex()
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 3, "stream": number % 2 == 0}
    kind = number % 10
    with closing(http.client.HTTPConnection("127.0.0.1", PORT)) as connection:
        if kind == 0:
            body |= {"max_tokens": 900, "ignore_eos": True}
        headers = HEADERS | ({"Content-Length": "99999999"} if kind == 1 else {})
        connection.request("POST", "/v1/chat/completions", json.dumps(body)[: -1 if kind == 2 else None], headers)
        with connection.getresponse() as response:
            assert response.status == {1: 413, 2: 400}.get(kind, 200)
            response.read(1 if kind == 0 else None)  # that one is abandoned


with ThreadPoolExecutor(16) as pool:
    for first in range(0, 10_000, 1000):
        list(pool.map(send, range(first, first + 1000)))
        pages = int(Path(f"/proc/{PID}/statm").read_text().split()[1])
        print(
            json.dumps(
                {"bytes": pages * os.sysconf("SC_PAGESIZE"), "files": len(list(Path(f"/proc/{PID}/fd").iterdir()))}
            )
        )
