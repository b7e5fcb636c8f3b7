"""Times the GRPO step of Rille and of TRL, turn about, and prints their ratio. trl_step.py describes the workload.

Each side's first step is warm-up and is left out; of the rest, each side's fastest counts.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer
from trl_step import GROUP_SIZE, NEW_TOKENS, PROMPT_TOKENS, PROMPTS, SAMPLES, make_prompts

KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}
# No sample has its group's mean reward, so Rille can skip none of them.
ALTERNATING_REWARD = "local count = 0 return function() count = count + 1 return count % 2 end"


def time_rille(options: argparse.Namespace) -> list[float]:
    prompts = make_prompts(AutoTokenizer.from_pretrained(options.model), PROMPTS * options.steps)
    with tempfile.TemporaryDirectory() as name:
        data, reward, out = Path(name, "prompts.jsonl"), Path(name, "reward.lua"), Path(name, "run")
        data.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts), encoding="utf-8")
        reward.write_text(ALTERNATING_REWARD, encoding="utf-8")
        flags = {
            "model": options.model,
            "data": data,
            "reward": reward,
            "out": out,
            "chat": "off",
            "batch-size": PROMPTS,
            "group-size": GROUP_SIZE,
            "max-prompt-tokens": PROMPT_TOKENS,
            "max-new-tokens": NEW_TOKENS,
            "steps": options.steps,
            "threads": 2,
            "save-every": 0,
        }
        command = [options.rille, "run", "grpo", "--ignore-eos", *(f"--{key}={value}" for key, value in flags.items())]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines()]
    assert all(line["trained_tokens"] == SAMPLES * NEW_TOKENS and line["logprob_mismatch"] == 0 for line in lines)
    return [line["time_step"] for line in lines]


def time_trl(options: argparse.Namespace) -> list[float]:
    flags = ["--model", options.model, "--dtype", options.trl_dtype, "--micro-batch", options.trl_micro_batch]
    command = [sys.executable, Path(__file__).with_name("trl_step.py"), *flags, "--steps", str(options.steps)]
    result = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | KEEP_FREED_MEMORY)
    return [json.loads(line)["seconds"] for line in result.stdout.splitlines() if line.startswith("{")]


def main() -> None:
    has_bf16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rille", default="build/rille")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2, help="per side and round, warm-up included")
    parser.add_argument("--trl-dtype", default="bf16" if has_bf16 else "f32", help="default: bf16 if the CPU has it")
    parser.add_argument("--trl-micro-batch", default="8")
    options = parser.parse_args()

    rille, trl = [], []
    for _ in range(options.rounds):
        rille += time_rille(options)[1:]
        trl += time_trl(options)[1:]
    for name, seconds in [("Rille, bf16", rille), (f"TRL, {options.trl_dtype}", trl)]:
        print(f"{name:12} {'  '.join(f'{value:.1f} s' for value in seconds)}")
    print(f"The GRPO step: Rille is {min(trl) / min(rille):.1f} times as fast as TRL")


if __name__ == "__main__":
    main()
