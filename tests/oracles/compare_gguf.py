"""Compares what llama.cpp and Ollama make of `rille export`'s files with Rille. Exits with 1 if anything differs.

    families     tiny models of every family: the log-prob of each token after prompts of several lengths
    tokenizers   each kind of tokenizer: the ids of awkward texts and of conversations
    q8_0         the blocks, against those that llama-quantize makes of the bf16 file
    real         SmolLM2-135M: prompts' ids and greedy answers

--write puts the hashes of the files that agreed into tests/fixtures/gguf.json, for tests/spec/gguf_spec.lua. Servers
run on free loopback ports, and fetch nothing. conda-forge has both programs:

    --llama-cpp "$(scripts/conda-env llama-cpp-packaged 'llama.cpp=9222=cpu*')/bin"
    --ollama "$(scripts/conda-env ollama 'ollama=*=cpu*')/bin/ollama"

Give --llama-cpp again for a newer build, which is tried on the architectures that the first lacks.
"""

import argparse
import contextlib
import hashlib
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
import unicodedata
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy
from check_ollama import INSTRUCT, Ollama, quietly
from tokenizer_cases import AWKWARD, SPACES_AND_CASES

FIXTURE = Path("tests/fixtures/gguf.json")
MAX_LENGTH = 500
# With bf16 weights, llama.cpp rounds activations to bf16, and its cache to f16. So the yardstick is how far Rille's own
# bf16 is from its f32. With the weights widened to f32, only GELU is inexact: its table is f16, which has 3 bits more.
BF16_FACTOR, GELU_FACTOR, WIDE_TOLERANCE = 3, 1 / 8, 1e-3

# What docs/export.md says that llama.cpp cuts otherwise: patterns of texts, by the tokenizer.
CASE_OR_MARKS = "[\u017f\u01c5\u0300-\u036f\u0900-\u0fff]"
KNOWN = {"gemma3": "\u2581\u2581", "gemma4": "\u2581\u2581", "llama2_plain": "^[ \u2581]|<s>"}
KNOWN |= {"phi4": CASE_OR_MARKS, "tekken": CASE_OR_MARKS, "smollm2": "[\x04\x1d]"}

Call = Callable[[str, dict[str, Any]], Any]
QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that adds two numbers.",
    "  depth  1234567 m,   3.14159 or 1,000,000?\n\n\tIT'S what they've seen...  ",
    "Translate: caf\u00e9, \u6708\u9762\u306e\u8c37, \u041b\u0443\u043d\u0430 \U0001f469\u200d\U0001f680",
    'if (x[i] <= y_2) { return -1; } // $5 {{ .Prompt }} """ \\n\r\nWhat does it do?',
]
CHATS = [[{"role": "user", "content": text}] for text in QUESTIONS] + [
    [{"role": "system", "content": "Answer in one word."}, {"role": "user", "content": "Name a colour."}],
    [{"role": role, "content": text} for role, text in [("user", "One"), ("assistant", "Two"), ("user", "Go on.")]],
]


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path, ollama: Ollama | None) -> None:
        self.options, self.folder, self.ollama = options, folder, ollama
        self.hashes: dict[str, str] = {}
        self.failed = False

    def report(self, good: bool, text: str) -> bool:
        print(("ok    " if good else "WRONG ") + text, flush=True)
        self.failed |= not good
        return good

    def ask(self, task: str, **request: Any) -> Any:
        paths = [self.folder / "request.json", self.folder / "answer.json"]
        paths[0].write_text(json.dumps({"task": task} | request, default=str))
        quietly([self.options.rille, "run", "tests/oracles/gguf_answers.lua", *paths])
        return json.loads(paths[1].read_text())

    def build(self, task: str) -> list[Path]:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        return [folder / name for name in self.ask(task, folder=folder) if name in (self.options.only or [name])]

    def export(self, model: Path | str, kind: str = "bf16") -> Path:
        path = Path(tempfile.mkdtemp(dir=self.folder)) / "my model.gguf"
        quietly([self.options.rille, "export", model, path, "--type", kind, "--max-length", str(MAX_LENGTH)])
        return path

    def keep(self, name: str, path: Path) -> None:
        self.hashes[name] = hashlib.sha256(path.read_bytes()).hexdigest()

    def quantize(self, path: Path, kind: str) -> Path | None:
        command = [self.options.llama_cpp[0] / "llama-quantize", "--pure", path, path.with_stem(kind), kind]
        return path.with_stem(kind) if subprocess.run(command, capture_output=True).returncode == 0 else None

    @contextlib.contextmanager
    def serving(self, path: Path, build: Path | None = None, *flags: str) -> Iterator[Call]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def call(route: str, body: dict[str, Any]) -> Any:
            with opener.open(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode(), timeout=600) as reply:
                return json.loads(reply.read().decode(errors="replace"))

        command = [
            (build or self.options.llama_cpp[0]) / "llama-server",
            "-m",
            path,
            "--host",
            "127.0.0.1",
            "--offline",
        ]
        command += ["--port", str(port), "-t", "1", "-np", "1", "-c", "512", "--no-warmup", *flags]
        with (self.folder / "server.log").open("w") as log:
            server = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            while True:
                if server.poll() is not None:
                    sys.exit(f"llama-server did not load {path}:\n{(self.folder / 'server.log').read_text()[-1500:]}")
                with contextlib.suppress(urllib.error.URLError):
                    call("tokenize", {"content": ""})
                    break
                time.sleep(0.05)
            yield call
        finally:
            server.kill()  # it can miss a SIGTERM that comes right after a request
            server.wait()


def largest_gap(call: Call, prompts: list[list[int]], expected: list[list[float]]) -> float:
    gaps = []
    for prompt, logprobs in zip(prompts, expected, strict=True):
        # The server holds back half a character, so a letter is forced. Its log-probs are from before that.
        body = {"prompt": prompt, "n_predict": 1, "n_probs": len(logprobs), "logit_bias": [[70, 1000]]}
        found = call("completion", body | {"cache_prompt": False})["completion_probabilities"][0]["top_logprobs"]
        assert len(found) == len(logprobs)
        gaps += [abs(token["logprob"] - logprobs[token["id"]]) for token in found]
    return max(gaps)


def gap_in_ollama(bench: Bench, ollama: Ollama, model: Path, path: Path) -> float:
    """Ollama takes no ids and names none, so this sends letters that do not merge, and compares the 20 best."""
    letters = "".join(random.Random(1).choices("bcdfgjklmopqvwxyz", k=75))
    texts = [letters[:count] for count in (3, 12, 40, 75)]
    prompts = bench.ask("encode", model=model, inputs=texts)
    ollama.create("tiny", path.with_name("Modelfile"))
    config = json.loads((model / "config.json").read_text())
    if config["model_type"].startswith("gemma"):  # Ollama's own code for these sees one token more than the window
        config.get("text_config", config)["sliding_window"] += 1
        (model / "config.json").write_text(json.dumps(config))
    gaps = []
    for text, logprobs in zip(
        texts, bench.ask("logprobs", model=model, prompts=prompts, max_length=MAX_LENGTH), strict=True
    ):
        body = {"model": "tiny", "prompt": text, "raw": True, "stream": False, "logprobs": True, "top_logprobs": 20}
        for seed in range(1, 30):  # until it draws a whole character
            options = {"num_predict": 1, "num_thread": 1, "seed": seed, "temperature": 50, "top_k": 200, "top_p": 1}
            if found := ollama.call("generate", body | {"options": options}).get("logprobs"):
                break
        best = sorted(logprobs, reverse=True)[:20]
        gaps += [abs(token["logprob"] - own) for token, own in zip(found[0]["top_logprobs"], best, strict=True)]
    return max(gaps)


def check_families(bench: Bench) -> None:
    ids = random.Random(0).choices(range(272), k=75)
    prompts = [ids[:count] for count in (1, 2, 5, 9, 10, 20, 33, 50, 75)]
    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    for model in bench.build("families"):
        path = bench.export(model)
        expected = bench.ask("logprobs", model=model, prompts=prompts, max_length=MAX_LENGTH)
        rounded = bench.ask("logprobs", model=model, prompts=prompts, max_length=MAX_LENGTH, dtype="bf16")
        noise = float(numpy.abs(numpy.subtract(expected, rounded)).max())
        wide = bench.quantize(path, "f32")
        if not wide and len(bench.options.llama_cpp) == 1:
            print(f"      {model.name}: this llama.cpp lacks its architecture")
            continue
        with bench.serving(path, None if wide else bench.options.llama_cpp[-1]) as call:
            gap = largest_gap(call, prompts, expected)
        good, text = gap < BF16_FACTOR * noise, f"{model.name}: log-probs within {gap:.3f} (Rille's bf16: {noise:.3f})"
        if wide:
            with bench.serving(wide, None, *exact) as call:
                gap = largest_gap(call, prompts, expected)
            tolerance = GELU_FACTOR * noise if model.name.startswith(("gemma", "gpt2")) else WIDE_TOLERANCE
            good, text = good and gap < tolerance, f"{text}, and {gap:.6f} widened to f32"
        if bench.report(good, text + ("" if wide else ", in the newer build")):
            bench.keep(f"families/{model.name}", path)
        if bench.ollama and wide and path.with_name("Modelfile").exists():
            try:
                if model.name == "qwen3_moe":  # one token is so near a tie that bf16 gives it another expert
                    wide.replace(path)
                gap = gap_in_ollama(bench, bench.ollama, model, path)
                bench.report(gap < BF16_FACTOR * noise, f"{model.name}: in Ollama within {gap:.3f}")
            except urllib.error.HTTPError as error:
                bench.report(False, f"{model.name}: Ollama says {error.read()[:300]!r}")


def check_q8_0(bench: Bench) -> None:
    def hashes(path: Path | None) -> dict[str, str]:
        listing = subprocess.check_output([bench.options.llama_cpp[0] / "llama-gguf-hash", "--sha256", path], text=True)
        return {name: digest for digest, name in re.findall(r"^sha256 +(\w+) +.*:(\S+)$", listing, re.MULTILINE)}

    tiny = bench.folder / "blocks"
    bench.ask("blocks", folder=tiny)
    for name, model in [("blocks", tiny), (bench.options.model, bench.options.model)]:
        path = bench.export(model, "q8_0")
        ours, theirs = hashes(path), hashes(bench.quantize(bench.export(model), "q8_0"))
        same = sum(ours[key] == digest for key, digest in theirs.items())
        text = f"q8_0 of {name}: {same} of {len(ours)} tensors have the bytes of llama-quantize"
        if bench.report(same == len(ours) > 0, text) and model == tiny:
            bench.keep("q8_0/blocks", path)


def chat_ids(call: Call, messages: list[dict[str, str]]) -> list[int]:
    """As the server's chat route makes them."""
    text = call("apply-template", {"messages": messages})["prompt"]
    return call("tokenize", {"content": text, "add_special": True})["tokens"]


def compare_ids(bench: Bench, call: Call, name: str, model: Path | str) -> bool:
    texts = [unicodedata.normalize("NFC", text) for text in AWKWARD + SPACES_AND_CASES + QUESTIONS if text]
    # Programs differ on which of the newest characters are letters.
    inputs: list[Any] = [text for text in texts if not re.search("[\ua7cb\U000105d2]", text)]
    has_chat = bench.ask("encode", model=model, inputs=CHATS[:1])[0]
    if has_chat:  # in a message, Rille keeps a control token's name as text
        inputs = CHATS + [[{"role": "user", "content": text}] for text in inputs if not re.search(r"<[|/a-z]", text)]
    differing = []
    for given, expected in zip(inputs, bench.ask("encode", model=model, inputs=inputs), strict=True):
        found = (
            chat_ids(call, given) if has_chat else call("tokenize", {"content": given, "add_special": True})["tokens"]
        )
        if found != expected:
            differing.append(given[-1]["content"] if has_chat else given)
    good = all(name in KNOWN and re.search(KNOWN[name], text) for text in differing)
    kind = "conversations" if has_chat else "texts"
    bench.report(good, f"{name}: {len(inputs) - len(differing)} of {len(inputs)} {kind} have Rille's ids")
    for text in differing:
        print(f"        not {text!a}")
    return good


def compare_counts(bench: Bench, ollama: Ollama, model: Path, path: Path) -> None:
    """Ollama shows no ids, but a second BOS or a lost space changes their number."""
    has_chat = bench.ask("encode", model=model, inputs=CHATS[:1])[0]
    # Its templates cannot trim a message, as some of these do.
    chats = [[message | {"content": message["content"].strip()} for message in chat] for chat in CHATS]
    chats = [chat for chat in chats if has_chat or len(chat) == 1]
    expected = bench.ask("encode", model=model, inputs=chats if has_chat else [chat[0]["content"] for chat in chats])
    ollama.create("tiny", path.with_name("Modelfile"))
    options = {"num_predict": 1, "num_thread": 1}
    counts = [ollama.chat("tiny", chat, options=options)["prompt_eval_count"] for chat in chats]
    same = sum(count == len(ids) for count, ids in zip(counts, expected, strict=True))
    bench.report(same == len(chats), f"{model.name}: in Ollama, {same} of {len(chats)} prompts have Rille's length")


def check_tokenizers(bench: Bench) -> None:
    for model in bench.build("tokenizers"):
        path = bench.export(model)
        with bench.serving(path) as call:
            if compare_ids(bench, call, model.name, model):
                bench.keep(f"tokenizers/{model.name}", path)
        if bench.ollama and model.name != "gemma4":  # for which Ollama has a template of its own
            compare_counts(bench, bench.ollama, model, path)


def check_real(bench: Bench) -> None:
    model, tokens = bench.options.model, 24
    prompts = bench.ask("encode", model=model, inputs=CHATS)
    samples = bench.ask("greedy", model=model, prompts=prompts, tokens=tokens)
    expected = [sample["text"].rstrip("\ufffd") for sample in samples]  # servers hold back half a character

    def compare(name: str, kind: str, answers: list[str], counts: list[int]) -> None:
        same = sum(theirs == ours for theirs, ours in zip(answers, expected, strict=True))
        text = f"{name}, {kind}: {same} of {len(CHATS)} greedy answers of up to {tokens} tokens are Rille's"
        bench.report(counts == [len(prompt) for prompt in prompts] and (kind != "bf16" or same == len(CHATS)), text)
        for theirs, ours in zip(answers, expected, strict=True):
            if theirs != ours:
                print(f"        {theirs!a}\n    for {ours!a}")

    for kind in ("bf16", "q8_0"):
        path = bench.export(model, kind)
        with bench.serving(path) as call:
            if kind == "bf16":
                compare_ids(bench, call, "llama.cpp", model)
            bodies = [{"messages": chat, "temperature": 0, "max_tokens": tokens} for chat in CHATS]
            replies = [call("v1/chat/completions", body) for body in bodies]
        answers = [reply["choices"][0]["message"]["content"] for reply in replies]
        compare("llama.cpp", kind, answers, [reply["usage"]["prompt_tokens"] for reply in replies])
        if bench.ollama:
            bench.ollama.create("real", path.with_name("Modelfile"))
            replies = [bench.ollama.chat("real", chat) for chat in CHATS]
            answers = [reply["message"]["content"] for reply in replies]
            compare("Ollama", kind, answers, [reply["prompt_eval_count"] for reply in replies])


CHECKS = {"families": check_families, "tokenizers": check_tokenizers, "q8_0": check_q8_0, "real": check_real}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rille", default="build/rille")
    parser.add_argument("--llama-cpp", type=Path, action="append", required=True, help="a folder with its programs")
    parser.add_argument("--ollama")
    parser.add_argument("--model", default=INSTRUCT)
    parser.add_argument("--only", action="append", help="one of the tiny models")
    parser.add_argument("--write", action="store_true")
    parser.add_argument("checks", nargs="*", default=list(CHECKS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        ollama = options.ollama and Ollama(options.ollama, Path(temporary), 1)
        bench = Bench(options, Path(temporary), ollama)
        with ollama.serving() if ollama else contextlib.nullcontext():
            for name in options.checks:
                CHECKS[name](bench)
    if options.write:
        hashes = (json.loads(FIXTURE.read_text()) if FIXTURE.exists() else {}) | bench.hashes
        FIXTURE.write_text(json.dumps(hashes, indent=2, sort_keys=True) + "\n")
    sys.exit(1 if bench.failed else 0)


if __name__ == "__main__":
    main()
