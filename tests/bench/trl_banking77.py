"""Train on four Banking77 intents with TRL's GRPOTrainer, at Rille's default settings.

Appends to OUT/metrics.jsonl one line per step, and a greedy evaluation of the test rows at step 0
and every 20 steps. A reply is correct when it names the right topic and none of the other three.
"""

import argparse
import csv
import json
import re
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerState,
)
from trl import GRPOConfig, GRPOTrainer

TOPICS = {
    "card_arrival": "card",
    "exchange_rate": "rate",
    "change_pin": "pin",
    "request_refund": "refund",
}
TEMPLATE = (
    "A bank sorts messages by topic: card, rate, pin or refund.\n\n"
    'Message: "{text}"\n\n'
    "What is the topic of this message? Answer in one word."
)
GROUP_SIZE = 8
MAX_NEW_TOKENS = 64
EVAL_EVERY = 20
EVAL_BATCH_SIZE = 32


def load_rows(path: Path) -> Dataset:
    """Read the four intents' rows as chat prompts with their topic."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = [
            {
                "prompt": [{"role": "user", "content": TEMPLATE.format(text=row["text"])}],
                "topic": TOPICS[row["category"]],
            }
            for row in csv.DictReader(file)
            if row["category"] in TOPICS
        ]
    return Dataset.from_list(rows)


def is_correct(reply: str, topic: str) -> bool:
    """Whether the reply names this topic and no other, in any case, plurals allowed."""
    words = {word.lower().removesuffix("s") for word in re.findall("[A-Za-z]+", reply)}
    return words & set(TOPICS.values()) == {topic}


def score(reply: str, topic: str) -> float:
    """0 for a wrong reply; for a right one, 1 less 0.05 for each word after the first."""
    if not is_correct(reply, topic):
        return 0.0
    return max(0.0, 1 - 0.05 * (len(re.findall("[A-Za-z]+", reply)) - 1))


def reward(completions: list[list[dict[str, str]]], topic: list[str], **_: Any) -> list[float]:
    """`score` in the form that TRL calls."""
    return [score(chat[0]["content"], t) for chat, t in zip(completions, topic, strict=True)]


def greedy_replies(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, rows: Dataset) -> list[str]:
    """Decode one greedy reply for each row."""
    replies: list[str] = []
    for batch in rows.iter(EVAL_BATCH_SIZE):
        inputs = tokenizer.apply_chat_template(
            batch["prompt"],
            add_generation_prompt=True,
            padding=True,
            return_dict=True,
            return_tensors="pt",
        )
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_NEW_TOKENS, use_cache=True)
        prompt_length = inputs["input_ids"].shape[1]
        replies += tokenizer.batch_decode(ids[:, prompt_length:], skip_special_tokens=True)
    return replies


class Metrics(TrainerCallback):
    """Writes the training and evaluation lines of metrics.jsonl."""

    def __init__(self, path: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, test: Dataset) -> None:
        self.path = path
        self.model = model
        self.tokenizer = tokenizer
        self.test = test
        self.step_start = 0.0

    def write(self, **fields: float) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(fields) + "\n")

    def evaluate(self, step: int) -> None:
        self.model.eval()
        replies = greedy_replies(self.model, self.tokenizer, self.test)
        self.model.train()
        pairs = list(zip(replies, self.test["topic"], strict=True))
        self.write(
            step=step,
            eval_reward=fmean(score(*pair) for pair in pairs),
            eval_accuracy=fmean(is_correct(*pair) for pair in pairs),
        )

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.evaluate(0)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.step_start = time.perf_counter()

    def on_log(self, _args: Any, state: TrainerState, _control: Any, logs: dict[str, float], **_: Any) -> None:
        if "reward" not in logs:  # The summary at the end of training.
            return
        self.write(
            step=state.global_step,
            reward=logs["reward"],
            completion_length=logs["completions/mean_length"],
            time_step=time.perf_counter() - self.step_start,
        )
        if state.global_step % EVAL_EVERY == 0:
            self.evaluate(state.global_step)


def parse_args() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="model folder or hub name")
    parser.add_argument("--data", type=Path, required=True, help="holds train.csv and test.csv")
    parser.add_argument("--out", type=Path, required=True, help="folder for metrics.jsonl")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--batch-size", type=int, default=4, help="prompts per step")
    return parser.parse_args()


def main() -> None:
    """Train and evaluate."""
    args = parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    config = GRPOConfig(
        output_dir=str(args.out),
        seed=args.seed,
        max_steps=args.steps,
        # One optimizer step on batch_size groups, a group at a time to bound memory.
        per_device_train_batch_size=GROUP_SIZE,
        gradient_accumulation_steps=args.batch_size,
        num_generations=GROUP_SIZE,
        max_completion_length=MAX_NEW_TOKENS,
        temperature=1.0,
        loss_type="dapo",
        scale_rewards="group",
        beta=0.0,
        learning_rate=args.lr,
        lr_scheduler_type="constant",
        weight_decay=0.0,
        max_grad_norm=1.0,
        use_cpu=True,
        # bf16 arithmetic on f32 weights, as in Rille. Without the instructions for it, PyTorch is far faster in f32.
        bf16=torch.cpu._is_avx512_bf16_supported(),
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    test = load_rows(args.data / "test.csv")
    GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        reward_funcs=reward,
        args=config,
        train_dataset=load_rows(args.data / "train.csv"),
        callbacks=[Metrics(args.out / "metrics.jsonl", model, tokenizer, test)],
    ).train()


if __name__ == "__main__":
    main()
