"""Answers Rille's requests, which are lines of JSON. lua/rille/train/python/process.lua is the other side.

A request has an `id`, a `handler` with its `arguments`, and a `lane` that says where it runs: on the main thread, one
at a time; on the event loop; or on a thread of its own. The reply has the `id`, and a `result` or an `error`.
"""

from __future__ import annotations

import asyncio
import contextlib
import faulthandler
import importlib
import inspect
import json
import os
import queue
import signal
import sys
import threading
import traceback
from typing import Any, BinaryIO, Callable

from rille_worker import agents, environments, files, gym, rewards, seeds

HANDLERS: dict[str, Callable] = {
    f"{module.__name__.split('.')[1]}.{handler.__name__}": handler
    for module in (agents, environments, files, gym, rewards)
    for handler in module.HANDLERS
}


class Stopped(BaseException):
    """Ends a call that Rille has given up. `except Exception` does not catch it."""


def failure(error: BaseException) -> dict:
    """An exception with its traceback, less the frames that lead to the user's code."""
    if isinstance(error, files.Refusal):
        return {"error": str(error), "summary": str(error)}
    frames = error.__traceback__
    while frames and not is_users(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if isinstance(error, ModuleNotFoundError):
        text += f"\nThat Python is {sys.executable}; RILLE_PYTHON names another."
    return {"error": text, "summary": "".join(traceback.format_exception_only(type(error), error)).strip()}


def is_users(path: str) -> bool:
    return not path.startswith(("<rille_worker", "<frozen", *importlib.__path__))


class Server:
    def __init__(self, requests: BinaryIO) -> None:
        self.requests = requests
        self.replies = open(requests.fileno(), "wb", closefd=False)  # noqa: SIM115
        self.writing = threading.Lock()
        self.process = os.getpid()
        self.for_main: queue.SimpleQueue = queue.SimpleQueue()
        self.on_main: int | None = None
        self.unwanted: int | None = None
        self.loop = asyncio.new_event_loop()
        self.tasks: dict[int, asyncio.Task] = {}

    def reply(self, call: int, outcome: dict) -> None:
        if os.getpid() != self.process:  # a child that the user's code forked has come back here
            os._exit(0)
        try:
            line = json.dumps({"id": call, **outcome}, ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError) as error:
            line = json.dumps({"id": call, **failure(error)})
        with self.writing, contextlib.suppress(OSError):
            self.replies.write(line.encode(errors="replace") + b"\n")
            self.replies.flush()

    def run(self, request: dict) -> None:
        is_main = request["lane"] == "main"
        try:
            try:
                if is_main:
                    self.on_main = request["id"]
                if "seed" in request:
                    seeds.use(request["seed"])
                result = HANDLERS[request["handler"]](**request["arguments"])
                if inspect.iscoroutine(result):
                    result = self.wait_for(result)
                outcome = {"result": result}
            finally:
                if is_main:
                    self.on_main = None
        except BaseException as error:
            outcome = failure(error)
        self.reply(request["id"], outcome)

    def wait_for(self, coroutine: Any) -> Any:
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        try:
            return future.result()
        finally:
            future.cancel()

    async def run_async(self, request: dict) -> None:
        try:
            if "seed" in request:
                seeds.use(request["seed"])
            outcome = {"result": await HANDLERS[request["handler"]](**request["arguments"])}
        except BaseException as error:
            outcome = failure(error)
        del self.tasks[request["id"]]
        self.reply(request["id"], outcome)

    def start_async(self, request: dict) -> None:
        self.tasks[request["id"]] = self.loop.create_task(self.run_async(request))

    def cancel_async(self, call: int) -> None:
        if call in self.tasks:
            self.loop.call_soon(self.tasks[call].cancel)  # after its first step
        self.reply(call, {"is_alive": True})

    def stop_main(self, *_: object) -> None:
        if self.on_main is not None and self.on_main == self.unwanted:
            self.on_main = None
            raise Stopped

    def dispatch(self, request: dict) -> None:
        if "cancel" in request and request["lane"] == "main":
            self.unwanted = request["cancel"]
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)
        elif "cancel" in request:
            self.loop.call_soon_threadsafe(self.cancel_async, request["cancel"])
        elif request["lane"] == "main":
            self.for_main.put(request)
        elif request["lane"] == "loop":
            self.loop.call_soon_threadsafe(self.start_async, request)
        else:
            threading.Thread(target=self.run, args=(request,), daemon=True).start()

    def read(self) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                for line in self.requests:
                    self.dispatch(json.loads(line))
        except BaseException:  # such as no room for another thread; Rille must not wait for the reply
            traceback.print_exc()
            os._exit(1)
        self.for_main.put(None)

    def run_loop(self) -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # asyncio raises a task's here as well
                self.loop.run_forever()


def serve(requests: BinaryIO) -> None:
    """Returns when Rille closes the connection, so that the interpreter ends as after any script."""
    os.set_inheritable(requests.fileno(), False)
    faulthandler.enable()
    # As for a Lua reward: the user's code can read the hub's token, but a program that runs the model's code cannot.
    os.unsetenv("HF_TOKEN")
    os.unsetenv("HUGGING_FACE_HUB_TOKEN")
    server = Server(requests)
    signal.signal(signal.SIGUSR2, server.stop_main)
    for target in (server.read, server.run_loop):
        threading.Thread(target=target, daemon=True).start()
    for request in iter(server.for_main.get, None):
        server.run(request)
