"""Writes tests/fixtures/trl/expected.json: what TRL's GRPOTrainer gives a reward function, and an environment's tools.

    python tests/oracles/trl_fixture.py

The model's turns are scripted. All else is TRL's own code, on the files in that folder.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from datasets import Dataset
from transformers import AutoTokenizer
from transformers.utils import get_json_schema
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_template

FOLDER = Path("tests/fixtures/trl")
MODEL = "tests/fixtures/models/llama"
sys.path.insert(0, str(FOLDER))
sys.dont_write_bytecode = True

from user import Counter, spy  # noqa: E402


def call(name: str, **arguments: object) -> str:
    return "<tool_call>" + json.dumps({"name": name, "arguments": arguments}) + "</tool_call>"


def ask(text: str) -> list[dict]:
    return [{"role": "system", "content": "Count."}, {"role": "user", "content": text}]


MORE = {"big": 2**53 + 1, "float": 1.0, "list": [], "none": None, "text": "é\0"}
COLUMNS = [{"start": 1, "hint": " Start at 1.", "more": MORE}, {"start": 0, "hint": None, "more": MORE}]
REPLIES = [[" One. "], ["<think>a</think>b<|im_start|>é"], [""], [call("add", amount=1)]]
EPISODES = [
    ["<think>\nAdd.\n</think>\n\nSo:\n" + call("look") + call("add", amount=3, times=2), call("stop"), "Seven."],
    [call("missing") + call("add", by=1) + call("reset"), "<think>Cut off..."],
    [call("look", unit="m"), call("add", amount=2.0), " Done "],
    ["<tool_call>{broken"],
]
CASES = {
    "text": ({"prompt": ["First", "Second"]}, REPLIES, False),
    "messages": ({"prompt": [ask("First"), ask("Second")]}, REPLIES, False),
    "parsed": ({"prompt": [ask("First"), ask("Second")]}, [[turns[0]] for turns in EPISODES], False),
    "environment": ({"prompt": [ask("First"), ask("Second")]}, EPISODES, True),
}


def expected(prompts: dict, turns: list[list[str]], has_environment: bool, scratch: str) -> dict:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = (FOLDER / "template.jinja").read_text()
    if turns is not REPLIES:
        tokenizer.response_template = qwen3_template
    rows = [{"prompt": prompt, **columns} for prompt, columns in zip(prompts["prompt"], COLUMNS, strict=True)]
    config = GRPOConfig(scratch, per_device_train_batch_size=4, num_generations=2, use_cpu=True, reward_weights=[0.5])
    config.max_completion_length = 700
    trainer = GRPOTrainer(
        MODEL,
        spy,
        config,
        Dataset.from_list(rows),
        processing_class=tokenizer,
        environment_factory=Counter if has_environment else None,
    )
    ended = [[text if text.endswith("...") else text + "<|im_end|>" for text in own] for own in turns]
    scripts = [[tokenizer.encode(text, add_special_tokens=False) for text in own] for own in ended]
    left, asked = [list(script) for script in scripts], []

    def generate(prompt_ids: list, *_: object, **__: object) -> tuple:
        asked.append(prompt_ids)
        return [script.pop(0) for script in left if script], None, None

    calculate, rewards = trainer._calculate_rewards, []
    trainer._generate_single_turn = generate
    trainer._calculate_rewards = lambda *arguments: rewards.append(calculate(*arguments)) or rewards[0]
    trainer.model.train()
    output = trainer._generate_and_score_completions([row for row in trainer.train_dataset for _ in range(2)])
    by_name = zip(trainer.reward_func_names, rewards[0].T.tolist(), strict=True)
    return {
        "rows": rows,
        "turns": scripts,
        "prompt_ids": asked[0],
        "tools": [get_json_schema(tool) for tool in trainer.tools],
        "seen": json.loads(Path(os.environ["SPY_FILE"]).read_text()),
        "rewards": {name: [value == value and value for value in values] for name, values in by_name},
        "advantages": output["advantages"].tolist(),
    }


with tempfile.TemporaryDirectory() as scratch:
    os.environ["SPY_FILE"] = scratch + "/seen.json"
    cases = {name: expected(*case, scratch) for name, case in CASES.items()}
(FOLDER / "expected.json").write_text(json.dumps(cases) + "\n")
