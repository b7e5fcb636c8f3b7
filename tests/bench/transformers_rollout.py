"""Usage: transformers_rollout.py MODEL_FOLDER PROMPTS_FILE DTYPE THREADS

A worker (see process.py) that times `generate` on the step's rollout, with the cache and attention that win a trial.
"""

import copy
import itertools
import json
import sys
from functools import partial
from pathlib import Path

import torch
from process import answer, seconds_of, wait_for_turn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils import logging
from workload import STEP

TRIAL_LAYERS, TRIAL_VOCABULARY = 2, 256


@torch.inference_mode()
def generate(model: PreTrainedModel, prompts: torch.Tensor, cache: str) -> None:
    ids = model.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        top_k=0,
        num_return_sequences=STEP.group_size,
        max_new_tokens=STEP.new_tokens,
        eos_token_id=None,
        cache_implementation=cache,
    )
    assert ids.shape == (STEP.samples, STEP.prompt_tokens + STEP.new_tokens)


def trial(model: PreTrainedModel, prompts: torch.Tensor) -> dict[tuple[str, str], float]:
    """Seconds by attention and cache, at full length. Those act within a layer, so a few layers will do."""
    config = copy.deepcopy(model.config)
    config.num_hidden_layers, config.vocab_size = TRIAL_LAYERS, TRIAL_VOCABULARY
    small = AutoModelForCausalLM.from_config(config, dtype=model.dtype).eval()
    seconds = {}
    for attention, cache in itertools.product(["sdpa", "eager"], ["dynamic", "static"]):
        small.set_attn_implementation(attention)
        seconds[attention, cache] = seconds_of(partial(generate, small, prompts % TRIAL_VOCABULARY, cache), 3)
    return seconds


def main() -> None:
    folder, prompts_file, dtype, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    logging.set_verbosity_error()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16 if dtype == "bf16" else torch.float32)
    texts = [json.loads(line)["prompt"] for line in Path(prompts_file).read_text(encoding="utf-8").splitlines()]
    prompts = AutoTokenizer.from_pretrained(folder)(texts, return_tensors="pt").input_ids

    seconds = trial(model, prompts)
    attention, cache = min(seconds, key=seconds.get)
    model.set_attn_implementation(attention)
    answer({"trial": {f"{attention} with a {cache} cache": value for (attention, cache), value in seconds.items()}})
    while True:
        wait_for_turn()
        answer({"seconds": seconds_of(partial(generate, model, prompts, cache))})


if __name__ == "__main__":
    main()
