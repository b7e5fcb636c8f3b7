"""Reads the mock hub of HF_ENDPOINT with datasets and huggingface_hub, and prints JSON.

load REVISION[/CONFIG]...  for each, the prompts of every split
download FILE              the size of that file
snapshot                   fetches all files
"""

import json
import sys
from pathlib import Path

import datasets
import huggingface_hub

# These two would ask other hosts than the mock.
datasets.config.USE_PARQUET_EXPORT = False
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False


def load(name: str) -> dict[str, list[str]]:
    revision, _, config = name.partition("/")
    splits = datasets.load_dataset("org/data", config or None, revision=revision)
    return {split: list(rows["prompt"]) for split, rows in splits.items()}


action, *arguments = sys.argv[1:]
if action == "load":
    print(json.dumps([load(name) for name in arguments]))
elif action == "download":
    print(Path(huggingface_hub.hf_hub_download("org/data", arguments[0], repo_type="dataset")).stat().st_size)
elif action == "snapshot":
    print(json.dumps(huggingface_hub.snapshot_download("org/data", repo_type="dataset")))
