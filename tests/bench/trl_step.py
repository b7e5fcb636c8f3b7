"""Times GRPO steps of TRL on the step workload, and prints one JSON line for each.

The workload: 4 prompts of 96 tokens, 8 samples each, exactly 64 new tokens, rewards that vary in every group, beta 0,
every weight trained, two threads. The first step includes warm-up, so leave it out of comparisons.

PyTorch frees large buffers at every step, and glibc hands them back to the system, to fault them in again page by
page. For TRL's best time, tell glibc to keep them, by variables that must be set before Python starts:

    MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184 "$(scripts/python-env)" tests/bench/trl_step.py

That raises the peak memory, so measure memory without them.
"""

import argparse
import json
import random
import resource
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

PROMPTS = 4
GROUP_SIZE = 8
SAMPLES = PROMPTS * GROUP_SIZE
PROMPT_TOKENS = 96
NEW_TOKENS = 64


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--dtype", choices=["bf16", "f32"], default="bf16", help="of the weights (default: bf16)")
    parser.add_argument("--autocast", action="store_true", help="compute in bf16; with f32 weights, TRL's default")
    parser.add_argument("--micro-batch", type=int, choices=[1, 2, 4, 8, 16, 32], default=8, help="default: 8")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations, as TRL does by default")
    parser.add_argument("--steps", type=int, default=3, help="default: 3")
    parser.add_argument("--threads", type=int, default=2, help="default: 2")
    return parser.parse_args()


def make_prompts(tokenizer: PreTrainedTokenizerBase, count: int) -> list[str]:
    """Random text of exactly PROMPT_TOKENS tokens, so that prompts share no prefix and need no padding."""
    generator = random.Random(0)
    prompts = []
    while len(prompts) < count:
        text = " ".join("".join(generator.choices("abcdefghijklmnopqrstuvwxyz", k=4)) for _ in range(PROMPT_TOKENS))
        prompt = tokenizer.decode(tokenizer(text).input_ids[:PROMPT_TOKENS], skip_special_tokens=True)
        if len(tokenizer(prompt).input_ids) == PROMPT_TOKENS:
            prompts.append(prompt)
    return prompts


def alternating_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(index % 2) for index in range(len(completion_ids))]


class TimedTrainer(GRPOTrainer):
    """Times the rollout (tokenizing, prefill, sampling and decoding), and checks that it is the workload's."""

    generation_seconds: float

    def _generate(self, prompts: list[str]) -> tuple[Any, ...]:
        start = time.perf_counter()
        result = super()._generate(prompts)
        self.generation_seconds = time.perf_counter() - start
        prompt_ids, completion_ids = result[:2]
        assert [len(ids) for ids in prompt_ids] == [PROMPT_TOKENS] * SAMPLES
        assert [len(ids) for ids in completion_ids] == [NEW_TOKENS] * SAMPLES
        return result


class StepReporter(TrainerCallback):
    def __init__(self, trainer: TimedTrainer) -> None:
        self.trainer = trainer
        self.start = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        line = {
            "step": self.trainer.state.global_step,
            "seconds": time.perf_counter() - self.start,
            "generation_seconds": self.trainer.generation_seconds,
            "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        }
        print(json.dumps(line), flush=True)


def make_trainer(options: argparse.Namespace, output_dir: str) -> TimedTrainer:
    config = GRPOConfig(
        output_dir=output_dir,
        max_steps=options.steps,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=options.micro_batch,
        gradient_accumulation_steps=SAMPLES // options.micro_batch,
        max_completion_length=NEW_TOKENS,
        generation_kwargs={"min_new_tokens": NEW_TOKENS},
        beta=0.0,
        use_cpu=True,
        bf16=options.autocast,
        activation_checkpointing=options.checkpointing,
        disable_dropout=True,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dtype = torch.bfloat16 if options.dtype == "bf16" else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    return TimedTrainer(
        model=AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype),
        processing_class=tokenizer,
        reward_funcs=alternating_reward,
        train_dataset=Dataset.from_dict({"prompt": make_prompts(tokenizer, PROMPTS * options.steps)}),
        args=config,
    )


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory() as output_dir:
        trainer = make_trainer(options, output_dir)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(StepReporter(trainer))
        torch.set_num_threads(options.threads)  # last, because accelerate may choose a number of its own
        trainer.train()


if __name__ == "__main__":
    main()
