"""Compares each family of language models with transformers and PEFT, beyond what the fixtures hold.

saved   After a short run on each tiny model, in full and with LoRA: transformers loads final/ with no weight missing or
        left over and gives Rille's log-probs, PEFT does so with the adapter, and other towers are unchanged.
shapes  At a real model's sizes, the parameters have transformers' names and shapes.
widths  One layer of each kind at a real model's width, with random weights, gives transformers' log-probs in f32.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import model_fixtures
import real_families
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

TOLERANCE = 1e-3
LOGPROBS = """local job = rille.json.decode(io.read("*a"))
local model = rille.models.load(job.folder, { dtype = "f32", max_length = #job.ids })
print(rille.json.encode(rille.autograd.no_grad(model.logprobs, model, { job.ids }):totable()))"""
SHAPES = """local model, shapes = rille.models._outline_config(io.read("*a"), "language"), {}
for _, weights in ipairs({ model._weights, model._stored.constants }) do
  for name, weight in pairs(weights) do shapes[name] = weight:shape() end
end
print(rille.json.encode(shapes))"""


def ask(rille: str, code: str, given: str) -> Any:
    return json.loads(
        subprocess.run([rille, "-e", code], input=given, text=True, stdout=subprocess.PIPE, check=True).stdout
    )


def gap(rille: str, folder: Path, model: Any, ids: list[int]) -> float:
    ours = torch.tensor(ask(rille, LOGPROBS, json.dumps({"folder": str(folder), "ids": ids})))
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([ids])).logits[0, :-1]
    return (logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]] - ours).abs().max().item()


def load_whole(folder: Path) -> Any:
    kind = model_fixtures.auto_class(AutoConfig.from_pretrained(folder))
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"] or report["unexpected_keys"] or report["mismatched_keys"]:
        sys.exit(f"{folder}: {report}")
    return model


def saved(rille: str, scratch: Path) -> list[float]:
    gaps, ids = [], model_fixtures.random_ids(40)
    data = scratch / "rows.jsonl"
    data.write_text("".join(json.dumps({"prompt": f"Say {i}.", "completion": f"It is {i}."}) + "\n" for i in range(8)))
    for name in list(model_fixtures.fixtures())[5:]:
        base = shutil.copytree(model_fixtures.FOLDER / name, scratch / name)
        model_fixtures.save_tokenizer(base)
        found = {}
        for kind, flags in {"final": [], "merged": ["--lora=4"]}.items():
            out = scratch / f"{name}-{kind}"
            flags += [f"--model={base}", f"--data={data}", f"--out={out}", "--steps=2", "--lr=0.01", "--dtype=f32"]
            subprocess.run([rille, "run", "sft", "--batch-size=4", *flags], capture_output=True, check=True)
            found[kind] = gap(rille, out / "final", load_whole(out / "final"), ids)
            before, after = (load_file(folder / "model.safetensors") for folder in (base, out / "final"))
            towers = [key for key in before if "vis" in key or "projector" in key or "per_layer.weight" in key]
            if set(before) != set(after) or not all(torch.equal(before[key], after[key]) for key in towers):
                sys.exit(f"{name}: final/ has other names than the model had, or has changed a tower")
        found["PEFT"] = gap(
            rille, out / "final", PeftModel.from_pretrained(load_whole(base), out / "final/adapter"), ids
        )
        if name == "qwen3_5":  # which AutoModelForCausalLM loads without its wrapper
            text = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
            found["PEFT, text only"] = gap(
                rille, out / "final", PeftModel.from_pretrained(text, out / "final/adapter"), ids
            )
        print(name, ", ".join(f"{kind} {value:.1e}" for kind, value in found.items()), flush=True)
        gaps += found.values()
    return gaps


def shapes(rille: str, scratch: Path) -> list[float]:
    for name in real_families.MODELS:
        config = real_families.config(name)
        config.save_pretrained(scratch / name)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        theirs = {key: list(value.shape) for key, value in model.state_dict().items()}
        if config.tie_word_embeddings:
            del theirs["lm_head.weight"]
        if ask(rille, SHAPES, str(scratch / name)) != theirs:
            sys.exit(f"{name}: the names or shapes differ")
        print(
            f"{name}: {len(theirs)} equal names and shapes, {model.num_parameters() / 1e9:.2f}B parameters", flush=True
        )
    return []


def widths(rille: str, scratch: Path) -> list[float]:
    gaps = []
    for name in real_families.MODELS:
        config = real_families.one_layer_of_each_kind(name)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        for key, parameter in model.named_parameters():
            if "norm" in key:
                parameter.data += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(scratch / "model")
        window = getattr(config, "sliding_window", None) or 0
        ids = torch.randint(config.vocab_size, (window + 40 if window <= 512 else 40,)).tolist()
        gaps.append(gap(rille, scratch / "model", model, ids))
        shutil.rmtree(scratch / "model")
        print(f"{name}: {gaps[-1]:.1e} over {len(ids)} tokens", flush=True)
    return gaps


def main() -> None:
    checks = {"saved": saved, "shapes": shapes, "widths": widths}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rille", default="build/rille")
    parser.add_argument("--only", nargs="+", choices=checks, default=list(checks))
    options = parser.parse_args()
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        gaps = [found for name in options.only for found in checks[name](options.rille, Path(scratch))]
    if not all(found < TOLERANCE for found in gaps):
        sys.exit(f"a gap is over {TOLERANCE}")


if __name__ == "__main__":
    main()
