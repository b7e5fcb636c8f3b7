"""A worker (see process.py) that takes one GRPO step of TRL at each turn, and times its phases.

It is ready when step 1 is about to start. The keys of its answers are those of Rille's metrics.jsonl.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from process import answer, wait_for_turn
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workload import STEP

MICRO_BATCH = 8  # TRL's default, and also its fastest


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="a folder")
    parser.add_argument("--prompts", required=True, type=Path, help="from write_prompts.lua; sets the number of steps")
    parser.add_argument("--threads", required=True, type=int)
    parser.add_argument("--dtype", required=True, choices=["bf16", "f32"], help="of the weights")
    parser.add_argument("--autocast", action="store_true", help="compute in bf16, as TRL does by default")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations, as TRL does by default")
    parser.add_argument("--attention", choices=["sdpa", "eager"], default="sdpa", help="default: %(default)s")
    parser.add_argument("--cache", choices=["dynamic", "static"], default="dynamic", help="default: %(default)s")
    parser.add_argument("--lora", type=int, help="the rank of adapters on all linear layers")
    return parser.parse_args()


def alternating_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(index % 2) for index in range(len(completion_ids))]


def check_rollout(prompt_ids: list[list[int]], completion_ids: list[list[int]], *_: Any) -> None:
    assert [len(ids) for ids in prompt_ids] == [STEP.prompt_tokens] * STEP.samples
    assert [len(ids) for ids in completion_ids] == [STEP.new_tokens] * STEP.samples


class StepTimer(TrainerCallback):
    def __init__(self, trainer: GRPOTrainer) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.step_began = self.phase_ended = 0.0
        self.time_calls(trainer, "_generate", "time_rollout")
        self.time_calls(trainer, "_calculate_rewards", "time_reward")
        self.time_calls(trainer, "compute_loss", "time_forward")
        self.time_calls(trainer.accelerator, "backward", "time_backward")

    def time_calls(self, owner: Any, method_name: str, key: str) -> None:
        method = getattr(owner, method_name)

        def timed(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = method(*arguments, **options)
            self.phase_ended = time.perf_counter()
            self.seconds[key] += self.phase_ended - start
            if key == "time_rollout":
                check_rollout(*result)
            return result

        setattr(owner, method_name, timed)

    def on_step_begin(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        if state.global_step == 0:
            answer({"ready_at": time.time(), "aten": torch.backends.cpu.get_cpu_capability()})
        wait_for_turn()
        self.seconds.clear()
        self.step_began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        now = time.perf_counter()
        # After the last backward come clipping, AdamW and dropping the gradients.
        answer(self.seconds | {"time_optimizer": now - self.phase_ended, "time_step": now - self.step_began})


def make_trainer(options: argparse.Namespace, output_dir: str) -> GRPOTrainer:
    rows = [json.loads(line) for line in options.prompts.read_text(encoding="utf-8").splitlines()]
    config = GRPOConfig(
        output_dir=output_dir,
        max_steps=len(rows) // STEP.prompts,
        num_generations=STEP.group_size,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=STEP.samples // MICRO_BATCH,
        max_completion_length=STEP.new_tokens,
        generation_kwargs={"min_new_tokens": STEP.new_tokens},
        cache_implementation=options.cache,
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
    return GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, attn_implementation=options.attention),
        processing_class=PreTrainedTokenizerFast.from_pretrained(options.model),
        reward_funcs=alternating_reward,
        train_dataset=Dataset.from_list(rows),
        args=config,
        peft_config=LoraConfig(r=options.lora, target_modules="all-linear") if options.lora else None,
    )


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory() as output_dir:
        trainer = make_trainer(options, output_dir)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(StepTimer(trainer))
        torch.set_num_threads(options.threads)  # last, because accelerate may choose a number of its own
        trainer.train()
        # Python takes a while to exit, which would fall in the other side's turn.
        wait_for_turn()


if __name__ == "__main__":
    main()
