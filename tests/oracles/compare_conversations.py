"""Checks what Rille trains on and samples from, for each chat template of TRL and each layout of a row.

    python tests/oracles/compare_conversations.py --rille build/rille [--seed 1] [--rows 4] [NAME...]

Random conversations are written in each layout. For every one:

- each trained turn follows the ids that transformers prompts it with, and a rollout gets those of the last turn;
- every text, reasoning and tool call is there, and a turn has one end token, at its end;
- a row is refused only if transformers refuses it too, loses a part of it, or does not write it after its prompt;
- the last turn's tokens are those that TRL's SFTTrainer trains, or differ in one of the ways of docs/from-trl.md.
"""

import argparse
import copy
import json
import logging
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import datasets
import jinja2
from compare_templates import trl_templates
from conversations import Json
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils
from trl import SFTTrainer

MARKER = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|</?s>|<(?:start|end)_of_\w+>|</?(?:assistant|user)>"
)
# What these families' generation_config.json names, where that is more than the first marker after a reply.
END_TOKENS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "glm": ["</s>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "inkling": ["<|content_model_end_sampling|>"],
}
PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}}
FUNCTION = {"name": "look_up", "description": "Finds a place.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
KINDS = ("plain", "inline reasoning", "reasoning apart", "tools")
WORD = re.compile(r"w\d{6}")


def words(draw: random.Random) -> str:
    gaps = [" ", "\n", ' "quoted" ', " Łódź 北京 ", " {{ x }} ", " a\\b ", " <b> "]
    return "".join(f"w{draw.randrange(10**6):06}{draw.choice(gaps)}" for _ in range(2)) + "end."


def conversation(draw: random.Random, kind: str) -> list[Json]:
    messages = [{"role": "system", "content": words(draw)}] * draw.randrange(2)
    for _ in range(draw.randint(1, 3)):
        messages.append({"role": "user", "content": words(draw)})
        if kind == "tools":
            call_id = f"{draw.randrange(10**9):09}"
            called = {"name": "look_up", "arguments": {"place": f"w{draw.randrange(10**6):06}"}}
            calls = [{"id": call_id, "type": "function", "function": called}]
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
            messages.append({"role": "tool", "content": words(draw), "tool_call_id": call_id, "name": "look_up"})
        messages.append({"role": "assistant", "content": words(draw)})
    if kind == "inline reasoning":
        messages[-1]["content"] = f"<think>\n{words(draw)}\n</think>\n\n{messages[-1]['content']}"
    elif kind == "reasoning apart":
        messages[-1]["reasoning_content"] = words(draw)
    return messages


def as_openai(message: Json) -> Json:
    message = copy.deepcopy(message)
    text = message["content"]
    message["content"] = [{"type": "text", "text": part} for part in (text[:5], text[5:])] if text else None
    message["role"] = message["role"].replace("system", "developer")
    for call in message.get("tool_calls", []):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return message


def as_arrow(message: Json) -> Json:
    message = {"tool_calls": None, "name": None, "reasoning_content": None} | copy.deepcopy(message)
    for call in message["tool_calls"] or []:
        call["function"]["arguments"]["other"] = None
    return message


def layouts(messages: list[Json], kind: str) -> dict[str, tuple[Json, bool]]:
    """The row in each layout that can hold it, and whether that trains every turn."""
    tools = {"tools": TOOLS} if kind == "tools" else {}
    rows = {
        "messages": ({"messages": messages} | tools, True),
        "OpenAI": ({"messages": [as_openai(message) for message in messages]} | tools, True),
        "Arrow": ({"messages": [as_arrow(message) for message in messages]} | tools, True),
        "prompt and completion": ({"prompt": messages[:-1], "completion": messages[-1:]} | tools, False),
    }
    if kind in ("plain", "inline reasoning"):
        system = {"system": messages[0]["content"]} if messages[0]["role"] == "system" else {}
        texts = [message["content"] for message in messages[len(system) :]]
        turns = [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(texts)]
        history = list(zip(texts[:-2:2], texts[1:-2:2], strict=True))
        first, _, rest = texts[-2].partition("\n")
        rows["ShareGPT"] = ({"conversations": turns} | system, True)
        rows["Alpaca"] = ({"instruction": first, "input": rest, "output": texts[-1], "history": history} | system, True)
        rows["verl"] = ({"prompt": messages[:-1], "reward_model": {"ground_truth": texts[-1]}}, False)
    return rows


class Oracle:
    """transformers and TRL, with a template and a tokenizer that has a token for each byte and for each marker."""

    def __init__(self, path: Path) -> None:
        source = path.read_text()
        core = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        core.add_special_tokens(sorted({"<s>", "</s>", *MARKER.findall(source)}))
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source
        )
        self.wants_parts = False
        self.wants_parts = "w000000" not in (self.render([{"role": "user", "content": "w000000"}], True) or "")
        closed = self.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": "w000000"}], False)
        family = [names for start, names in END_TOKENS.items() if path.name.startswith(start)]
        ends = family[0] if family else MARKER.findall((closed or "").partition("w000000")[2])[:1]
        self.stop_ids = [self.tokenizer.get_vocab()[name] for name in [*ends, "</s>"] if name in core.get_vocab()]

    def spellings(self, messages: list[Json]) -> list[list[Json]]:
        """The conversation in the shapes that templates want; DeepSeek's take arguments as text."""
        if self.wants_parts:
            return [[each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]]
        as_text = [
            each | {"tool_calls": as_openai(each)["tool_calls"]} if "tool_calls" in each else each for each in messages
        ]
        return [messages, as_text]

    def render(self, messages: list[Json], is_prompt: bool, tools: list[Json] | None = None) -> str | None:
        """The first rendering that holds the most of the conversation; None if the template refuses it."""
        texts = []
        for spelling in self.spellings(messages):
            try:
                settings = {"add_generation_prompt": is_prompt, "tools": tools, "date_string": "26 Jul 2024"}
                texts.append(self.tokenizer.apply_chat_template(spelling, tokenize=False, **settings))
            except (jinja2.TemplateError, TypeError):
                continue
            if not missing(messages, texts[-1]):
                break
        return min(texts, key=lambda text: len(missing(messages, text)), default=None)

    def trl_trained(self, messages: list[Json], tools: list[Json] | None) -> tuple[str, str] | None:
        """The context and the trained text of the last turn."""
        messages = self.spellings(messages)[0]
        row = {"prompt": messages[:-1], "completion": messages[-1:], "tools": json.dumps(tools)}
        row["chat_template_kwargs"] = {"date_string": "26 Jul 2024"}
        trainer = SimpleNamespace(chat_template=None, completion_only_loss=True, _tokenizer=self.tokenizer)
        settings = {"dataset_num_proc": None, "dataset_text_field": "text", "assistant_only_loss": False}
        settings |= {"max_length": None, "shuffle_dataset": False, "use_liger_kernel": False}
        data = datasets.Dataset.from_list([row], on_mixed_types="use_json")
        try:
            arguments = (self.tokenizer, SimpleNamespace(**settings), False, None, "train")
            example = SFTTrainer._prepare_dataset(trainer, data, *arguments)[0]
        except (jinja2.TemplateError, TypeError):
            return None
        start = example["labels"].count(-100)
        return self.tokenizer.decode(example["input_ids"][:start]), self.tokenizer.decode(example["labels"][start:])


def missing(messages: list[Json], text: str) -> set[str]:
    return set(WORD.findall(json.dumps(messages, ensure_ascii=False).replace("\\n", " "))) - set(WORD.findall(text))


def reason_to_refuse(oracle: Oracle, messages: list[Json], numbers: list[int], tools: list[Json] | None) -> str | None:
    for number in numbers:
        turn = messages[number]
        asked = oracle.render(messages[:number], True, tools)
        closed = oracle.render(messages[: number + 1], False, tools)
        if asked is None or closed is None:
            return "refused: so does the template"
        if missing(messages[:number], asked) or ("<think>" not in turn["content"] and missing([turn], closed)):
            return "refused: the template loses text"
        if "tool_calls" in turn and not closed.startswith(asked.rpartition("<think>")[0] or asked):
            return "refused: the template writes a call without the prompt for it"
        has_reasoning = "reasoning_content" in turn or "<think>" in turn["content"]
        if has_reasoning and re.search(r"(</think>|<channel\|>)\s*$", asked):
            return "refused: the prompt turns reasoning off"
    return None


def against_trl(theirs: tuple[str, str] | None, asked: str, trained: str, turn: Json) -> str:
    if theirs is None:
        return "TRL: refuses the row"
    context, text = theirs
    if missing([turn], text):
        return "TRL: loses text of the turn"
    if context != asked:
        return "TRL: trains after another prompt than a rollout's"
    if text.count("</think>") > trained.count("</think>"):
        return "TRL: trains empty reasoning before the turn's own"
    if text == trained:
        return "TRL: the same tokens"
    if text.startswith(trained):
        return "TRL: the same, and then what follows the end token"
    if trained.startswith(text) and MARKER.fullmatch(trained[len(text) :]):
        return "TRL: the same, but no end token"
    return f"WRONG: TRL trains {text!r}, and Rille {trained!r}"


def judge(oracle: Oracle, messages: list[Json], tools: list[Json] | None, numbers: list[int], answer: Json) -> str:
    if isinstance(answer["sft"], str):
        return reason_to_refuse(oracle, messages, numbers, tools) or f"WRONG: refused: {answer['sft']}"
    # Where a template writes nothing between two turns, they are trained as one.
    pieces = []
    for turn in answer["sft"]:
        ends = [i + 1 for i, token in enumerate(turn["tokens"]) if token in oracle.stop_ids]
        if ends[-1:] != [len(turn["tokens"])]:
            return "WRONG: a turn has no end token at its end"
        pieces += [
            (turn["context"] + turn["tokens"][:a], turn["tokens"][a:b]) for a, b in zip([0, *ends], ends, strict=False)
        ]
    if len(pieces) != len(numbers):
        return f"WRONG: {len(pieces)} turns are trained, not {len(numbers)}"
    for number, (context, tokens) in zip(numbers, pieces, strict=True):
        asked, trained = oracle.render(messages[:number], True, tools), oracle.tokenizer.decode(tokens)
        if asked is None or context != oracle.tokenizer.encode(asked, add_special_tokens=False):
            return f"WRONG: the prompt is {oracle.tokenizer.decode(context)!r}, not {asked!r}"
        if missing(messages[:number], asked) or missing([messages[number]], trained):
            return f"WRONG: text is lost from {asked + trained!r}"
        if re.search(r"<think>\s*$", asked) and trained.count("</think>") != 1:
            return f"WRONG: {trained!r} does not close the reasoning that its prompt opened"
    return "trained" if answer["prompt"] == pieces[-1][0] else f"WRONG: a rollout's prompt is {answer['prompt']}"


def compare(options: argparse.Namespace, path: Path, folder: Path) -> Counter[str]:
    oracle, draw = Oracle(path), random.Random(f"{options.seed} {path.name}")
    chats = [(kind, conversation(draw, kind)) for kind in KINDS for _ in range(options.rows)]
    rows = [row for kind, messages in chats for row, _ in layouts(messages, kind).values()]
    oracle.tokenizer.save_pretrained(folder)
    (folder / "rows.json").write_text(json.dumps(rows))
    script = Path(__file__).with_name("conversation_answers.lua")
    command = [options.rille, "run", script, folder, folder / "rows.json", *map(str, oracle.stop_ids)]
    answers = map(json.loads, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines())
    outcomes: Counter[str] = Counter()
    for kind, messages in chats:
        tools = TOOLS if kind == "tools" else None
        replies = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        for layout, (_, trains_all) in layouts(messages, kind).items():
            answer = next(answers)
            found = [judge(oracle, messages, tools, replies if trains_all else replies[-1:], answer)]
            if found == ["trained"] and layout == "prompt and completion":
                asked, trained = (oracle.tokenizer.decode(answer["sft"][-1][key]) for key in ("context", "tokens"))
                found.append(against_trl(oracle.trl_trained(messages, tools), asked, trained, messages[-1]))
            for outcome in found:
                if outcome.startswith("WRONG") and not outcomes["WRONG"]:
                    print(f"{path.name}, {layout}, {kind}: {outcome}")
                outcomes["WRONG" if outcome.startswith("WRONG") else outcome] += 1
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rille", type=Path, required=True, help="the rille command")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rows", type=int, default=4, help="conversations of each kind, for each template")
    parser.add_argument("names", nargs="*", help="only the templates whose names start so")
    options = parser.parse_args()
    # A recipe gives templates this date, so that a run does not depend on the day.
    chat_template_utils.datetime = SimpleNamespace(now=lambda: datetime(2024, 7, 26, 12))
    datasets.disable_progress_bars()
    logging.disable(logging.WARNING)
    paths = [path for path in trl_templates(everything=True) if path.name.startswith(tuple(options.names) or "")]
    with tempfile.TemporaryDirectory() as folder:
        outcomes = {path: compare(options, path, Path(folder)) for path in paths}
    failed = [path.name for path, counts in outcomes.items() if counts["WRONG"] or not counts["trained"]]
    print(f"{len(paths) - len(failed)} of {len(paths)} templates pass")
    for outcome, count in sorted(sum(outcomes.values(), Counter()).items()):
        print(f"{count:7} {outcome}")
    sys.exit(f"failed: {', '.join(failed)}" if failed or not paths else 0)


if __name__ == "__main__":
    main()
