"""A worker (see process.py) that takes one step of a trainer of TRL's at each turn, and times its phases.

It is ready when step 1 is about to start. The keys of its answers are those of Rille's metrics.jsonl.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from process import Record, answer, wait_for_turn
from transformers import (
    AutoModelForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Trainer,
    TrainerCallback,
)
from workload import STEP

MICRO_BATCH = 8  # TRL's default, and also its fastest in GRPO
IGNORED = -100


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipe", choices=TRAINERS, default="grpo", help="Rille's name of it (default: %(default)s)")
    parser.add_argument("--model", required=True, help="a folder")
    parser.add_argument("--data", required=True, type=Path, help="JSON Lines; sets the number of steps")
    parser.add_argument("--batch-size", type=int, default=STEP.prompts, help="rows a step (default: %(default)s)")
    parser.add_argument("--micro-batch", type=int, default=MICRO_BATCH, help="default: %(default)s")
    parser.add_argument("--threads", required=True, type=int)
    parser.add_argument("--dtype", required=True, choices=["bf16", "f32"], help="of the weights")
    parser.add_argument("--autocast", action="store_true", help="compute in bf16, as TRL does by default")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations, as TRL does by default")
    parser.add_argument("--attention", choices=["sdpa", "eager"], default="sdpa", help="default: %(default)s")
    parser.add_argument("--cache", choices=["dynamic", "static"], default="dynamic", help="default: %(default)s")
    parser.add_argument("--lora", type=int, help="the rank of adapters on all linear layers")
    parser.add_argument("--padding-free", action="store_true", help="sft: pack each micro-batch into one sequence")
    parser.add_argument("--precompute", action="store_true", help="dpo: score all rows first, and hold no reference")
    parser.add_argument("--teacher", help="distill: a folder")
    parser.add_argument("--new-tokens", type=int, default=STEP.new_tokens, help="of a sample (default: %(default)s)")
    return parser.parse_args()


def alternating_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(index % 2) for index in range(len(completion_ids))]


def check_rollout(prompt_ids: list[list[int]], completion_ids: list[list[int]], *_: Any) -> None:
    assert [len(ids) for ids in prompt_ids] == [STEP.prompt_tokens] * STEP.samples
    assert [len(ids) for ids in completion_ids] == [STEP.new_tokens] * STEP.samples


class TimedDPOTrainer(trl.DPOTrainer):
    """Notes how long each micro-batch's precomputed reference took, which is before any callback can."""

    def __init__(self, **arguments: Any) -> None:
        self.reference_seconds: list[float] = []
        super().__init__(**arguments)

    def compute_ref_log_probs(self, *arguments: Any) -> Any:
        start = time.perf_counter()
        result = super().compute_ref_log_probs(*arguments)
        self.reference_seconds.append(time.perf_counter() - start)
        return result


class StepTimer(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self.record: Record = defaultdict(float)
        self.step_began = self.phase_ended = 0.0
        self.reference_seconds: list[float] = getattr(trainer, "reference_seconds", [])
        if isinstance(trainer, trl.GRPOTrainer):
            self.time_calls(trainer, "_generate", "time_rollout", lambda _, result: check_rollout(*result))
            self.time_calls(trainer, "_calculate_rewards", "time_reward")
        elif isinstance(trainer, trl.DistillationTrainer):
            self.time_calls(trainer, "_generate", "time_rollout")
        self.time_calls(trainer, "compute_loss", "time_forward", lambda arguments, _: self.count_tokens(arguments[1]))
        self.time_calls(trainer.accelerator, "backward", "time_backward")

    def time_calls(self, owner: Any, method_name: str, key: str, then: Callable | None = None) -> None:
        method = getattr(owner, method_name)

        def timed(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = method(*arguments, **options)
            self.phase_ended = time.perf_counter()
            self.record[key] += self.phase_ended - start
            if then:
                then(arguments, result)
            return result

        setattr(owner, method_name, timed)

    def count_tokens(self, inputs: dict[str, torch.Tensor]) -> None:
        is_trained = inputs["completion_mask"] if "completion_mask" in inputs else inputs["labels"] != IGNORED
        self.record["trained_tokens"] += is_trained.sum().item()

    def on_step_begin(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        if state.global_step == 0:
            answer({"ready_at": time.time(), "aten": torch.backends.cpu.get_cpu_capability()})
        wait_for_turn()
        self.record.clear()
        self.step_began = time.perf_counter()

    def on_step_end(self, config: Any, *_: Any, **__: Any) -> None:
        now = time.perf_counter()
        # After the last backward come clipping, AdamW and dropping the gradients.
        self.record |= {"time_optimizer": now - self.phase_ended, "time_step": now - self.step_began}
        if self.reference_seconds:
            seconds = sum(self.reference_seconds.pop(0) for _ in range(config.gradient_accumulation_steps))
            self.record["time_forward"] += seconds
            self.record["time_step"] += seconds
        answer(self.record)


def load_model(options: argparse.Namespace, folder: str) -> PreTrainedModel:
    dtype = torch.bfloat16 if options.dtype == "bf16" else torch.float32
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=options.attention)


def sampling(options: argparse.Namespace) -> Record:
    return {
        "max_completion_length": options.new_tokens,
        "generation_kwargs": {"min_new_tokens": options.new_tokens},
        "cache_implementation": options.cache,
        "disable_dropout": True,
    }


def grpo(options: argparse.Namespace, settings: Record, inputs: Record) -> Trainer:
    settings["gradient_accumulation_steps"] = STEP.samples // options.micro_batch
    config = trl.GRPOConfig(num_generations=STEP.group_size, beta=0.0, **sampling(options), **settings)
    return trl.GRPOTrainer(reward_funcs=alternating_reward, args=config, **inputs)


def sft(options: argparse.Namespace, settings: Record, inputs: Record) -> Trainer:
    # No row is long enough to be cut, and padding-free training refuses a limit.
    settings |= {"padding_free": options.padding_free, "max_length": None}
    return trl.SFTTrainer(args=trl.SFTConfig(train_sampling_strategy="sequential", **settings), **inputs)


def dpo(options: argparse.Namespace, settings: Record, inputs: Record) -> Trainer:
    settings["precompute_ref_log_probs"] = options.precompute
    reference = None if options.precompute or options.lora else load_model(options, options.model)
    config = trl.DPOConfig(train_sampling_strategy="sequential", **settings)
    return TimedDPOTrainer(ref_model=reference, args=config, **inputs)


def distill(options: argparse.Namespace, settings: Record, inputs: Record) -> Trainer:
    config = trl.DistillationConfig(shuffle_dataset=False, **sampling(options), **settings)
    return trl.DistillationTrainer(teacher_model=load_model(options, options.teacher), args=config, **inputs)


TRAINERS = {"grpo": grpo, "sft": sft, "dpo": dpo, "distill": distill}


def make_trainer(options: argparse.Namespace, output_dir: str) -> Trainer:
    rows = [json.loads(line) for line in options.data.read_text(encoding="utf-8").splitlines()]
    settings = {
        "output_dir": output_dir,
        "max_steps": len(rows) // options.batch_size,
        "per_device_train_batch_size": options.micro_batch,
        "gradient_accumulation_steps": options.batch_size // options.micro_batch,
        "use_cpu": True,
        "bf16": options.autocast,
        "activation_checkpointing": options.checkpointing,
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    inputs = {
        "model": load_model(options, options.model),
        "processing_class": PreTrainedTokenizerFast.from_pretrained(options.model),
        "train_dataset": Dataset.from_list(rows),
        "peft_config": LoraConfig(r=options.lora, target_modules="all-linear") if options.lora else None,
    }
    return TRAINERS[options.recipe](options, settings, inputs)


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
