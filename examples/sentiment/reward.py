"""The probability that a review is positive, by a classifier from the hub."""

from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# The completion is at the end, so a long text loses its start. A "[SEP]" that a model writes is plain text.
tokenizer = AutoTokenizer.from_pretrained(MODEL, truncation_side="left", split_special_tokens=True)
model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()


@torch.inference_mode()
def positive(prompts: list[str], completions: list[str], **kwargs: Any) -> torch.Tensor:
    texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    return model(inputs["input_ids"], inputs["attention_mask"]).logits.softmax(1)[:, model.config.label2id["POSITIVE"]]
