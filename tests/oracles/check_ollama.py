"""Trains SmolLM2 to answer in an odd format, imports each final/ into Ollama, and checks its prompts and answers.

Ollama's prompts must be the text of transformers' apply_chat_template. It runs on a free loopback port, with a home of
its own, and pulls nothing. Exits with 1 if anything differs. conda-forge has a build:

    --ollama "$(scripts/conda-env ollama 'ollama=*=cpu*')/bin/ollama"
"""

import argparse
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

INSTRUCT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
TRAINED = "apple river stone cloud tiger piano bread candle forest window garden pencil rocket silver ocean yellow"
HELD_OUT = ["lemon", "castle", "violin", "winter"]

# Unlike any template that Ollama knows. Its end of turn is not the base model's end of text.
OWN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>[{{ m.role | upper }}] {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>[ASSISTANT] {% endif %}"
)
CONVERSATIONS = [
    [("user", "Hi")],
    [("system", 'Say "no" {{ twice }}.'), ("user", "Hi")],
    [("user", "One"), ("assistant", "Two"), ("user", "Three")],
]


@dataclass
class Run:
    model: str
    flags: list[str]
    template: str | None = None
    system: str | None = None


RUNS = {
    "full": Run(INSTRUCT, ["--lr", "1e-4", "--steps", "12"]),
    "lora": Run(INSTRUCT, ["--lora", "8", "--lr", "1e-3", "--steps", "16"], system="You file words."),
    "base": Run(BASE, ["--lr", "3e-4", "--steps", "40"], template=OWN_TEMPLATE),
}


def question(word: str) -> str:
    return f"File the word {word}"


def answer(word: str) -> str:
    return f"ENTRY << {word} >> filed"


def train(options: argparse.Namespace, run: Run, folder: Path) -> Path:
    folder.mkdir()
    rows = [json.dumps({"prompt": question(word), "answer": answer(word)}) for word in TRAINED.split()]
    (folder / "rows.jsonl").write_text("\n".join(rows) + "\n")
    command = [options.rille, "run", "sft", "--model", run.model, "--data", folder / "rows.jsonl", *run.flags]
    command += ["--batch-size", "4", "--threads", options.threads, "--out", folder / "run"]
    if run.template:
        (folder / "own.jinja").write_text(run.template)
        command += ["--chat-template", folder / "own.jinja"]
    if run.system:
        command += ["--system", run.system]
    quietly(command)
    return folder / "run" / "final"


def quietly(command: list[Any], env: dict[str, str] | None = None) -> None:
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-2000:]}")


class Ollama:
    def __init__(self, program: str, home: Path, threads: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.host = f"127.0.0.1:{free.getsockname()[1]}"
        self.program, self.threads = program, threads
        self.env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_MODELS": str(home / "models")}
        self.env |= {"OLLAMA_HOST": self.host, "OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        data = body and json.dumps(body).encode()
        with opener.open(f"http://{self.host}/api/{path}", data, timeout=600) as reply:
            return json.load(reply)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        server = subprocess.Popen(
            [self.program, "serve"], env=self.env, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
        )
        try:
            while server.poll() is None:
                with contextlib.suppress(urllib.error.URLError):
                    print("Ollama", self.call("version")["version"])
                    break
                time.sleep(0.2)
            yield
        finally:
            server.terminate()
            server.wait()

    def create(self, name: str, modelfile: Path) -> None:
        quietly([self.program, "create", name, "-f", modelfile], self.env)

    def chat(self, name: str, messages: list[dict[str, str]], **more: Any) -> Any:
        options = {"temperature": 0, "num_predict": 24, "num_thread": self.threads, "num_ctx": 512}
        return self.call("chat", {"model": name, "messages": messages, "stream": False, "options": options} | more)


def check_prompts(ollama: Ollama, name: str, final: Path, system: str | None) -> bool:
    tokenizer, same = AutoTokenizer.from_pretrained(final), 0
    for conversation in CONVERSATIONS:
        messages = [{"role": role, "content": text} for role, text in conversation]
        theirs = ollama.chat(name, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        same += theirs == expected
        if theirs != expected:
            print(f"  Ollama wrote {theirs!r} for {expected!r}")
    print(f"{name}: {same} of {len(CONVERSATIONS)} prompts are those of transformers")
    return same == len(CONVERSATIONS)


def check_answers(ollama: Ollama, name: str) -> bool:
    replies = [ollama.chat(name, [{"role": "user", "content": question(word)}]) for word in HELD_OUT]
    texts = [reply["message"]["content"] for reply in replies]
    good = sum(
        reply["done_reason"] == "stop" and re.fullmatch(answer(r"\w+"), text) is not None
        for reply, text in zip(replies, texts, strict=True)
    )
    print(f"{name}: {good} of {len(replies)} answers have the format and stop: {texts}")
    return good == len(replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rille", default="build/rille")
    parser.add_argument("--ollama", default="ollama")
    parser.add_argument("--threads", default="1")
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=f"of {', '.join(RUNS)}; all by default")
    options, results = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as temporary:
        home = Path(temporary)
        ollama = Ollama(options.ollama, home, int(options.threads))
        with ollama.serving():
            for name in options.runs:
                final = train(options, RUNS[name], home / name)
                ollama.create(name, final / "Modelfile")
                results += [check_prompts(ollama, name, final, RUNS[name].system), check_answers(ollama, name)]
                if name == "full":  # Ollama knows this template, so it needs no Modelfile of ours.
                    (home / "bare").write_text(f"FROM {final}\n")
                    ollama.create("bare", home / "bare")
                    results.append(check_answers(ollama, "bare"))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
