"""Usage: transformers_scores.py REQUESTS.json

Prints a list of scores for each request, which has a reward model's `folder` and its `inputs`: lists of ids, or
samples of a `prompt` and `tokens`, which are read as TRL's GRPOTrainer reads them. With `adapter`, PEFT puts that on
the folder's model. A request is scored as one padded batch.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerBase


def ids_of(value: list[int] | dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    if isinstance(value, list):
        return value
    prompt, reply = value["prompt"], tokenizer.decode(value["tokens"], skip_special_tokens=True)
    if isinstance(prompt, str):
        return tokenizer.encode(prompt + reply, add_special_tokens=False)
    return tokenizer.apply_chat_template([*prompt, {"role": "assistant", "content": reply}])["input_ids"]


def load(request: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> torch.nn.Module:
    if "adapter" in request:  # whose base is a causal model, with no head and no padding
        base = AutoModelForSequenceClassification.from_pretrained(
            request["folder"], dtype=torch.float32, num_labels=1, pad_token_id=tokenizer.pad_token_id
        )
        return PeftModel.from_pretrained(base, request["adapter"])
    model, report = AutoModelForSequenceClassification.from_pretrained(
        request["folder"], dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def scores(request: dict[str, Any]) -> list[float]:
    tokenizer = AutoTokenizer.from_pretrained(request["folder"])
    rows = [ids_of(value, tokenizer) for value in request["inputs"]]
    batch = tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt")
    return load(request, tokenizer)(**batch).logits.squeeze(1).tolist()


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps([scores(request) for request in json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))]))
