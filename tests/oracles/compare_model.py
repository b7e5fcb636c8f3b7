"""Compares Rille's f32 log-probs with transformers' on a real model or a run's final/ folder; fails above 1e-3."""

import argparse
import gc
import json
import subprocess
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TOLERANCE = 1e-3
TEXTS = [
    "A rille is a long, narrow groove on the Moon.",
    "Mara buys 3 boxes of 12 pencils and gives away 7. How many are left? 3 * 12 - 7 = 29, so 29 are left.",
    "def mean(values):\n    return sum(values) / len(values)\n\n# Größe, 大小, размер 🌙",
    " ".join(f"Line {number}: the river runs {number * 7} miles to the sea." for number in range(40)),
]
# An offloaded model packs one block's weights at a time, which halves its memory.
SCORE_IN_RILLE = """
local options = require("rille.base.options").declare(rille.dist.OPTIONS):defaults()
options.offload = true
local model = require("rille.parallel.layout").new(rille.dist.world(), options):load_model(arg[1], { dtype = "f32" })
local logprobs = rille.no_grad(model.logprobs, model, rille.json.decode(arg[2]))
print(rille.json.encode(logprobs:totable()))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rille", default="build/rille")
    parser.add_argument("--model", required=True, help="a hub name or a folder")
    options = parser.parse_args()

    sequences = AutoTokenizer.from_pretrained(options.model)(TEXTS).input_ids
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    expected = []
    with torch.no_grad():
        for ids in map(torch.tensor, sequences):
            logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)
            expected.append(logprobs.gather(-1, ids[1:, None])[:, 0])
    del model
    gc.collect()

    command = [options.rille, "-e", SCORE_IN_RILLE, options.model, json.dumps(sequences)]
    actual = torch.tensor(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
    gap = (actual - torch.cat(expected)).abs().max().item()
    print(f"{options.model}: the largest gap over {len(actual)} log-probs is {gap:.1e}")
    sys.exit(0 if gap <= TOLERANCE else 1)


if __name__ == "__main__":
    main()
