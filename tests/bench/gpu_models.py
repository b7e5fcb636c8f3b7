"""Models with random weights for gpu.py, and transformers' way to sample from them."""

import json
import shutil
from pathlib import Path

import torch
from process import Record
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging
from workload import Workload

QWEN = {
    "model_type": "qwen2",
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
SHAPES = {"Qwen2.5-0.5B": QWEN}
TINY = {
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 320,
}
# A model's vocabulary may be larger than its tokenizer's.
TOKENIZER = Path(__file__).parents[1] / "fixtures/models/llama"


def write_random(shape: Record, folder: Path, device: str) -> PreTrainedModel:
    """Returns the model that it has written for Rille."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.bfloat16).eval()
    model.save_pretrained(folder)
    # What transformers writes there differs from version to version.
    (folder / "config.json").write_text(json.dumps(shape), encoding="utf-8")
    for path in TOKENIZER.glob("tokenizer*.json"):
        shutil.copy(path, folder)
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = None, 0
    return model


@torch.inference_mode()
def generate(model: PreTrainedModel, prompts: torch.Tensor, workload: Workload, is_compiled: bool) -> None:
    """On a GPU, a static cache makes transformers compile the decode step and replay it as a CUDA graph."""
    ids = model.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        top_k=0,
        num_return_sequences=workload.group_size,
        max_new_tokens=workload.new_tokens,
        cache_implementation="static" if is_compiled else "dynamic",
    )
    assert ids.shape == (workload.samples, workload.prompt_tokens + workload.new_tokens)
