"""Plays scripted episodes on real chat templates, and compares them with transformers' whole conversations.

    python tests/oracles/compare_episodes.py --rille build/rille [FILE...]

Run it in the repository's root. A file is a Jinja template; the default is trl's for the families that Rille runs. The
model's turns are written by the template, with every marker as a special token. For each turn:

- it ends at its end token, and its calls and its answer are those of the message;
- the ids after it are those that transformers gives there for the whole conversation;
- an episode is refused only if transformers refuses it too, or loses a tool's result.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import jinja2
from compare_conversations import Oracle
from compare_templates import trl_templates
from conversations import Json, answer, call, say, tool
from transformers.utils import chat_template_utils

# Not trl's own variants for training, nor those of vision models: one of LFM's does not escape its strings.
TEXT_MODELS = re.compile(r"(?!.*_(training|vl))(gemma[34]|lfm|llama3|mistral|phi|qwen[23]|smollm2)")

TYPES = {"port": "string", "code": "string", "day": "integer", "depth": "number", "deep": "boolean"}
TYPES |= {"hours": "array", "boat": "object"}
PROPERTIES = {name: {"type": kind, "description": "."} for name, kind in TYPES.items()}
TOOLS = [tool("tide", "Gives the tide.", PROPERTIES, ["port"]), tool("clock", "Gives the time.", PROPERTIES, [])]

TIDE = {"port": 'Tromsø "quay", {a: [1]}\n  b=2)', "code": "75001", "day": -3, "depth": 2.5, "deep": False}
TIDE |= {"hours": [1, 13], "boat": {"keel": 1.5, "masts": [{"sail": "jib"}]}}


def calling(*calls: Json) -> list[Json]:
    results = [answer(int(each["id"][4:]), each["function"]["name"], f"Result {each['id']}.") for each in calls]
    return [say("assistant", "", tool_calls=list(calls), reasoning_content="Look it up."), *results]


ASK = say("user", "When is high tide?")
NOON = say("assistant", "It is high tide at noon.", reasoning_content="The moon says 7.")
AGAIN = [NOON, say("user", "And tomorrow?"), say("assistant", "About an hour later than that.")]
EPISODES = {
    "no call": [ASK, *AGAIN],
    "a call in each turn": [ASK, *calling(call(1, "tide", TIDE)), *calling(call(1, "clock", {"day": 1})), *AGAIN],
    "two calls in a turn": [ASK, *calling(call(1, "tide", TIDE), call(2, "clock", {})), NOON],
}
THINKING: list[Json] = [{}, {"enable_thinking": True}, {"enable_thinking": False}]


class Script:
    """One conversation in one template, cut into the model's turns and what stands between them."""

    def __init__(self, oracle: Oracle, messages: list[Json], variables: Json) -> None:
        self.oracle, self.variables = oracle, variables | {"tools": TOOLS, "date_string": "26 Jul 2024"}
        self.messages = messages
        self.spelled = messages if "75001" in self.text([ASK, *calling(call(1, "tide", TIDE))[:1]]) else self.inline()
        self.numbers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]

    def inline(self) -> list[Json]:
        """For a template that writes no calls, they stand in the text, as SmolLM3's do."""
        spelled = []
        for message in self.messages:
            calls = [f"<tool_call>{json.dumps(each['function'])}</tool_call>" for each in message.get("tool_calls", [])]
            spelled.append(say("assistant", "".join(calls)) if calls else message)
        return spelled

    def text(self, messages: list[Json], is_prompt: bool = False) -> str:
        """Empty if the template refuses the conversation."""
        try:
            settings = self.variables | {"tokenize": False, "add_generation_prompt": is_prompt}
            return self.oracle.tokenizer.apply_chat_template(messages, **settings)
        except (jinja2.TemplateError, TypeError):
            return ""

    def ids(self, count: int, is_prompt: bool) -> list[int]:
        """Only a last turn has its reasoning, since templates differ in when they drop that of the others."""
        earlier = [{key: each[key] for key in each if key != "reasoning_content"} for each in self.spelled[: count - 1]]
        text = self.text([*earlier, self.spelled[count - 1]], is_prompt)
        return self.oracle.tokenizer.encode(text, add_special_tokens=False)

    def reply(self, number: int) -> list[int]:
        """From where the closed turn parts from its prompt, through its end token."""
        asked, closed = self.ids(number, True), self.ids(number + 1, False)
        shared = len(os.path.commonprefix([asked, closed]))
        ends = [i + 1 for i in range(shared, len(closed)) if closed[i] in self.oracle.stop_ids]
        reply = closed[shared : ends[0]] if ends else []
        opened, text = self.oracle.tokenizer.decode(asked).rstrip(), self.oracle.tokenizer.decode(reply)
        for opening, closing in (("<think>", "</think>"), ("<|channel>thought", "<channel|>")):
            if opened.endswith(opening) and closing not in text:
                return self.oracle.tokenizer.encode(closing, add_special_tokens=False) + reply
        return reply

    def insert(self, number: int, following: int) -> list[int]:
        """What follows the end of a reply in the next prompt, which lacks its reasoning."""
        reply, prompt = ("".join(map(chr, ids)) for ids in (self.reply(number), self.ids(following, True)))
        tail = next(reply[start:] for start in range(len(reply) + 1) if reply[start:] in prompt)
        return [ord(each) for each in prompt.rpartition(tail)[2]] if tail else []

    def loses_results(self) -> bool:
        text = self.text(self.spelled[:-1], True)
        return any(each["content"] not in text for each in self.messages if each["role"] == "tool")

    def for_rille(self) -> Json:
        """The results have neither names nor ids: Rille must find those in the calls."""
        turns = []
        for number, following in zip(self.numbers, [*self.numbers[1:], len(self.messages)], strict=True):
            added = [say(each["role"], each["content"]) for each in self.messages[number + 1 : following]]
            turns.append({"ids": self.reply(number) or self.oracle.stop_ids[:1], "messages": added})
        return {"conversation": {"messages": self.messages[:1]} | self.variables, "turns": turns}


def judge(script: Script, turns: list[Json] | str) -> str:
    if script.loses_results():
        return "refused by both" if isinstance(turns, str) else "refused by the template alone"
    if isinstance(turns, str):
        return f"WRONG: refused: {turns}"
    for number, turn in zip(script.numbers, turns, strict=True):
        message = script.messages[number]
        calls = [{"name": each["name"], "arguments": each["arguments"]} for each in turn["calls"]]
        if turn["finish"] != "stop":
            return f"WRONG: message {number} does not end"
        if calls != [each["function"] for each in message.get("tool_calls", [])]:
            return f"WRONG: the calls of message {number} are {calls}"
        if not calls and turn["answer"].strip() != message["content"]:
            return f"WRONG: the answer of message {number} is {turn['answer']!r}"
    for (number, turn), (following, next_turn) in itertools.pairwise(zip(script.numbers, turns, strict=True)):
        ours = next_turn["context"][len(turn["context"]) + len(script.reply(number)) :]
        if ours != script.insert(number, following):
            texts = [script.oracle.tokenizer.decode(ids) for ids in (ours, script.insert(number, following))]
            return f"WRONG: after message {number} comes {texts[0]!r}, not {texts[1]!r}"
    return "the same"


def compare(rille: Path, path: Path, folder: Path) -> Counter[str]:
    oracle = Oracle(path)
    scripts = {
        f"{name}, {variables}": Script(oracle, messages, variables)
        for name, messages in EPISODES.items()
        for variables in (THINKING if "enable_thinking" in path.read_text() else [{}])
    }
    oracle.tokenizer.save_pretrained(folder)
    (folder / "episodes.json").write_text(json.dumps([script.for_rille() for script in scripts.values()]))
    player = Path(__file__).with_name("episode_answers.lua")
    command = [rille, "run", player, folder, folder / "episodes.json", str(oracle.stop_ids[0])]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    outcomes: Counter[str] = Counter()
    for (name, script), line in zip(scripts.items(), lines, strict=True):
        outcome = judge(script, json.loads(line))
        if outcome.startswith("WRONG") and not outcomes["WRONG"]:
            print(f"{path.name}, {name}: {outcome}")
        outcomes["WRONG" if outcome.startswith("WRONG") else outcome] += 1
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rille", type=Path, required=True, help="the rille command")
    parser.add_argument("files", type=Path, nargs="*")
    options = parser.parse_args()
    chat_template_utils.datetime = SimpleNamespace(now=lambda: datetime(2024, 7, 26, 12))
    paths = options.files or [path for path in trl_templates(everything=True) if TEXT_MODELS.match(path.name)]
    with tempfile.TemporaryDirectory() as folder:
        outcomes = {path: compare(options.rille, path, Path(folder)) for path in paths}
    failed = [path.name for path, counts in outcomes.items() if counts["WRONG"] or not counts["the same"]]
    print(f"{len(paths) - len(failed)} of {len(paths)} templates pass")
    for outcome, count in sorted(sum(outcomes.values(), Counter()).items()):
        print(f"{count:7} {outcome}")
    sys.exit(f"failed: {', '.join(failed)}" if failed or not paths else 0)


if __name__ == "__main__":
    main()
