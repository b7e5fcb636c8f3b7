"""Measures how much of an f32 SFT run's gain in held-out loss a bf16 run hands over in final/; fails below 95%.

It does so for all weights at a rate of 1e-6, and for ten steps of LoRA. Other options go to `rille run sft`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

LEAST_SHARE = 0.95
BATCH_SIZE = 8
RUNS = {
    "all weights": ["--lr", "1e-6"],
    "LoRA": ["--lora", "8", "--lr", "5e-5", "--steps", "10"],
}
# Prints the held-out rows as token ids, and their loss. The model is loaded as any recipe loads it.
SCORE_IN_RILLE = """
local options = rille.run.options(arg, "", rille.sft.OPTIONS, { { "steps", "integer", 0, "" } })
local job = rille.sft.load(options)
local groups, tokens = job:held_out_batch()
local rows, loss = {}, 0
for i, group in ipairs(groups) do
  rows[i] = { prompt = group.prompt, completions = { group.samples[1].tokens } }
  loss = loss - rille.no_grad(job.model.completion_logprobs, job.model, { rows[i] }):sum():item() / tokens
end
print(rille.json.encode({ rows = rows, loss = loss }))
"""


@torch.no_grad()
def loss_in_transformers(folder: str, dtype: torch.dtype, rows: list[dict]) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()
    losses = []
    for first in range(0, len(rows), BATCH_SIZE):
        batch = rows[first : first + BATCH_SIZE]
        sequences = [torch.tensor(row["prompt"] + row["completions"][0]) for row in batch]
        # Padding on the right needs no mask, since attention is causal.
        ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
        start = min(len(row["prompt"]) for row in batch) - 1
        all_logits = model(ids, logits_to_keep=ids.shape[1] - start).logits
        for row, logits in zip(batch, all_logits, strict=True):
            answer = torch.tensor(row["completions"][0])
            scores = logits[len(row["prompt"]) - 1 - start :][: len(answer)].float()
            losses.append(torch.nn.functional.cross_entropy(scores, answer, reduction="none"))
    return torch.cat(losses).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rille", default="build/rille")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    options, shared = parser.parse_known_args()

    def rille(*arguments: str) -> str:
        return subprocess.run([options.rille, *arguments, *shared], check=True, stdout=subprocess.PIPE).stdout.decode()

    def score_in_rille(folder: str) -> dict:
        return json.loads(rille("-e", SCORE_IN_RILLE, "--model", folder))

    def train(out: Path, *flags: str) -> str:
        rille(
            "run", "sft", "--model", options.model, "--out", str(out), "--save-every", "0", "--eval-every", "0", *flags
        )
        return str(out / "final")

    base = score_in_rille(options.model)
    rows, shares = base["rows"], []
    base_f32 = loss_in_transformers(options.model, torch.float32, rows)
    base_bf16 = loss_in_transformers(options.model, torch.bfloat16, rows)
    print(f"base: {base_f32:.4f} in f32; in bf16 {base['loss']:.4f} by Rille and {base_bf16:.4f} by transformers")

    def report(label: str, before: float, after: float, gain: float) -> float:
        share = (before - after) / gain
        print(f"  {label}: {after:.4f}, {share:.2%} of the gain", flush=True)
        return share

    for name, flags in RUNS.items():
        with tempfile.TemporaryDirectory() as scratch:
            exact = train(Path(scratch, "f32"), *flags, "--dtype", "f32")
            final = train(Path(scratch, "bf16"), *flags)
            gain = base_f32 - loss_in_transformers(exact, torch.float32, rows)
            print(f"{name}: the f32 run reaches {base_f32 - gain:.4f}")
            if gain <= 0:
                sys.exit("it gained nothing, so there is nothing to compare")
            theirs = loss_in_transformers(final, torch.bfloat16, rows)
            nearest = loss_in_transformers(exact, torch.bfloat16, rows)
            shares += [
                report("the bf16 run, by Rille", base["loss"], score_in_rille(final)["loss"], gain),
                report("the bf16 run, by transformers in bf16", base_bf16, theirs, gain),
                report("the f32 run, by Rille in bf16", base["loss"], score_in_rille(exact)["loss"], gain),
            ]
            report("for scale, the f32 run rounded to nearest", base_bf16, nearest, gain)
    sys.exit(0 if min(shares) >= LEAST_SHARE else 1)


if __name__ == "__main__":
    main()
