"""Compares Rille's f32 log-probs under a LoRA run's adapter with PEFT's, and its merged weights with PEFT's merge.

Fails if a log-prob differs by more than 1e-3, or a merged bf16 weight by more than one step.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from compare_model import TEXTS, TOLERANCE
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

SCORE_IN_RILLE = """
local model = rille.models.load(arg[1], { dtype = "f32" })
model:load_adapter(arg[2])
local logprobs = rille.no_grad(model.logprobs, model, rille.json.decode(arg[3]))
print(rille.json.encode(logprobs:totable()))
"""


@torch.no_grad()
def score(model: torch.nn.Module, sequences: list[list[int]]) -> torch.Tensor:
    parts = []
    for ids in map(torch.tensor, sequences):
        logprobs = model.eval()(ids[None]).logits[0, :-1].log_softmax(-1)
        parts.append(logprobs.gather(-1, ids[1:, None])[:, 0])
    return torch.cat(parts)


@torch.no_grad()
def is_rounded_merge(merged: torch.nn.Module, rille: str, base: str, adapter: Path) -> bool:
    """A bf16 run merges into the base weights as it used them, so Rille writes those out for PEFT."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([rille, "-e", "rille.models.load(arg[1]):save(arg[2])", base, folder], check=True)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    exact = dict(PeftModel.from_pretrained(model, adapter).merge_and_unload().named_parameters())
    is_close, kept, whole = True, 0.0, 0.0
    for name, weight in merged.named_parameters():
        is_close &= torch.allclose(weight.float(), exact[name], rtol=2**-7, atol=1e-7)
        change = exact[name] - before[name]
        kept += ((weight.float() - before[name]) * change).sum().item()
        whole += change.square().sum().item()
    verdict = "within" if is_close else "NOT within"
    print(f"the merged weights are {verdict} one bf16 step of PEFT's, and hold {kept / whole:.1%} of their change")
    return is_close


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rille", default="build/rille")
    parser.add_argument("final", type=Path, help="the final/ folder of a run with --lora")
    options = parser.parse_args()
    adapter = options.final / "adapter"
    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]

    merged = AutoModelForCausalLM.from_pretrained(options.final)
    encoded = AutoTokenizer.from_pretrained(options.final)(TEXTS).input_ids
    sequences = [ids[: merged.config.max_position_embeddings] for ids in encoded]
    command = [options.rille, "-e", SCORE_IN_RILLE, base, str(adapter), json.dumps(sequences)]
    ours = torch.tensor(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))

    def report(label: str, model: torch.nn.Module) -> float:
        gaps = (score(model, sequences) - ours).abs()
        print(f"{label}: the largest gap over {len(gaps)} log-probs is {gaps.max():.1e}, the mean {gaps.mean():.1e}")
        return gaps.max().item()

    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    report("for scale, the base model", model)
    agrees = report("PEFT with the adapter", PeftModel.from_pretrained(model, adapter)) <= TOLERANCE
    if merged.dtype == torch.float32:
        agrees &= report("transformers with the merged model", merged) <= TOLERANCE
    else:
        agrees &= is_rounded_merge(merged, options.rille, base, adapter)
    sys.exit(0 if agrees else 1)


if __name__ == "__main__":
    main()
