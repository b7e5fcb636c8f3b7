"""Stores the embeddings of prompts for `rille run flow_grpo`, which has no text encoder.

    python export_prompts.py --model black-forest-labs/FLUX.1-dev prompts.txt prompts/
    rille run flow_grpo --model black-forest-labs/FLUX.1-dev --data prompts/prompts.jsonl --embeddings prompts

The input is a .txt file with a prompt on each line, or JSON Lines, JSON, CSV or TSV with a column of them. This needs
diffusers, transformers and PyTorch, and loads the pipeline's text encoders alone. Prompts that the folder has already
are not encoded again, so held-out ones can be added to it.
"""

import argparse
import csv
import json
import sys
from pathlib import Path

import torch
from diffusers import FluxPipeline
from safetensors import safe_open
from safetensors.torch import save_file

PROMPTS_PER_FILE = 256  # 1 GB at full size
TEXT, POOLED = "prompt_embeds/", "pooled_prompt_embeds/"


def read_rows(path: Path, column: str) -> list[dict]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        if path.suffix in (".csv", ".tsv"):
            rows = list(csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t"))
        elif path.suffix == ".json":
            rows = json.load(file)
        elif path.suffix in (".jsonl", ".txt"):
            lines = [line.strip() for line in file if line.strip()]
            rows = [json.loads(line) if path.suffix == ".jsonl" else {column: line} for line in lines]
        else:
            sys.exit(f"{path}: the name must end in .txt, .jsonl, .json, .csv or .tsv")
    for number, row in enumerate(rows, 1):
        if not (isinstance(row, dict) and isinstance(row.get(column), str)):
            sys.exit(f'{path}: row {number} has no text in the column "{column}" (use --prompt)')
    return rows


def stored_prompts(folder: Path, origin: dict[str, str]) -> set[str]:
    names = set()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            if file.metadata() != origin:
                sys.exit(f"{path} was made with {file.metadata()}, not {origin}; choose another folder")
            names.update(file.keys())
    return {name.removeprefix(TEXT) for name in names if name.startswith(TEXT)}


def unused_path(folder: Path) -> Path:
    paths = (folder / f"embeddings-{number:05}.safetensors" for number in range(1, 100000))
    return next(path for path in paths if not path.exists())


def write_listing(rows: list[dict], options: argparse.Namespace) -> Path:
    listing = options.folder / f"{options.prompts.stem}.jsonl"
    if not listing.exists():
        options.folder.mkdir(parents=True, exist_ok=True)
        listing.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    elif read_rows(listing, options.prompt) != rows:
        sys.exit(f"{listing} lists other prompts; remove it, or give {options.prompts} another name")
    return listing


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("folder", type=Path, help="gets the embeddings, and the rows as JSON Lines")
    parser.add_argument("--model", default="black-forest-labs/FLUX.1-dev", help="a hub name or a folder")
    parser.add_argument("--prompt", default="prompt", help="the column (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=512, help="of each embedding (default: %(default)s)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    rows = read_rows(options.prompts, options.prompt)
    listing, origin = write_listing(rows, options), {"model": options.model, "tokens": str(options.tokens)}
    prompts = sorted({row[options.prompt] for row in rows} - stored_prompts(options.folder, origin))
    pipeline = FluxPipeline.from_pretrained(options.model, transformer=None, vae=None, dtype=torch.bfloat16)
    pipeline.to(options.device)
    for first in range(0, len(prompts), PROMPTS_PER_FILE):
        tensors = {}
        for prompt in prompts[first : first + PROMPTS_PER_FILE]:
            text, pooled, _ = pipeline.encode_prompt(prompt, max_sequence_length=options.tokens)
            tensors[TEXT + prompt], tensors[POOLED + prompt] = text[0].cpu().contiguous(), pooled[0].cpu().contiguous()
        partial = options.folder / ".embeddings.partial"
        save_file(tensors, partial, origin)
        partial.rename(unused_path(options.folder))
        print(f"{first + len(tensors) // 2} of {len(prompts)} prompts")
    print(f"Use --data {listing} --embeddings {options.folder}")


if __name__ == "__main__":
    main()
