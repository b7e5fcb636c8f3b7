"""Writes tests/fixtures/variants.json: edits of the tiny models and tokenizers, and what transformers makes of each.

In `config`, "-" removes a key. `weights` names an edit that tests/spec/checkpoint_variants_spec.lua makes too.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
IDS = [7, 201, 33, 5, 150, 64, 9, 270, 18, 99, 42, 3]
BANDS = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "layer_types": "-"}

MODELS: dict[str, tuple[str, dict[str, Any], str | None]] = {
    "a tied config beside a head of its own": ("llama", {}, "own_head"),
    "a tied config beside a copy of the embedding": ("llama", {}, "equal_head"),
    "tied weights stored only as the head": ("qwen3", {}, "head_only"),
    "GPT-2, tied by default, beside a head of its own": ("gpt2", {"tie_word_embeddings": "-"}, "own_head"),
    "GPT-2 stored only as the head": ("gpt2", {}, "head_only"),
    "transformers_weights that names a file": ("llama", {"transformers_weights": "other.safetensors"}, "other_file"),
    "transformers_weights that names an index": (
        "llama",
        {"transformers_weights": "other.safetensors.index.json"},
        "other_file",
    ),
    "is_causal = true": ("llama", {"is_causal": True}, None),
    "an empty rope_scaling": ("llama3", {"rope_scaling": {}}, None),
    "rope_scaling beside rope_parameters": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}, None),
    "rope_theta beside rope_parameters": ("llama", {"rope_theta": 30.0}, None),
    "a top-level original_max_position_embeddings": ("llama3", {"original_max_position_embeddings": 16}, None),
    "no original_max_position_embeddings": ("llama3", {"rope_parameters": BANDS, "max_position_embeddings": 32}, None),
    "GPT-2's num_attention_heads": ("gpt2", {"num_attention_heads": 2}, None),
    "GPT-2's other aliases": (
        "gpt2",
        {"n_embd": "-", "hidden_size": 32, "n_layer": 5, "num_hidden_layers": 2}
        | {"n_positions": "-", "max_position_embeddings": 256},
        None,
    ),
    "mlp_bias, which Qwen does not have": ("qwen3", {"mlp_bias": True}, None),
    "FSDP's class name": ("qwen2", {"architectures": ["FSDPQwen2ForCausalLM"]}, None),
    "the first Llama's class name": ("llama", {"architectures": ["LLaMAForCausalLM"]}, None),
    "no class name": ("llama", {"architectures": "-"}, None),
    "a window that no layer reaches": ("qwen2", WINDOW | {"max_window_layers": 2}, None),
    "a window that is switched off": ("qwen2", WINDOW | {"use_sliding_window": False, "max_window_layers": 0}, None),
    "a window of no size": ("qwen3", WINDOW | {"sliding_window": None, "max_window_layers": 0}, None),
    "a window that layer_types leaves out": (
        "qwen3",
        WINDOW | {"max_window_layers": 0, "layer_types": ["full_attention"] * 2},
        None,
    ),
    "a window as long as the sequence": ("qwen2", WINDOW | {"sliding_window": len(IDS), "max_window_layers": 0}, None),
    "Qwen's switch in a Llama": ("llama", {"use_sliding_window": True}, None),
}


def edit_weights(folder: Path, edit: str) -> None:
    weights = load_file(folder / "model.safetensors")
    embedding = "transformer.wte.weight" if "transformer.wte.weight" in weights else "model.embed_tokens.weight"
    if edit == "other_file":
        other = weights | {embedding: weights[embedding] * 0.5}
        save_file(other, folder / "other.safetensors", {"format": "pt"})
        index = {"metadata": {}, "weight_map": dict.fromkeys(other, "other.safetensors")}
        (folder / "other.safetensors.index.json").write_text(json.dumps(index))
        return
    weights["lm_head.weight"] = weights.pop(embedding) if edit == "head_only" else weights[embedding].clone()
    if edit == "own_head":
        weights["lm_head.weight"][-1, -1] = 9
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@torch.no_grad()
def model_case(folder: Path, base: str, changes: dict[str, Any], edit: str | None) -> dict[str, Any]:
    shutil.copytree(FIXTURES / "models" / base, folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value != "-"}))
    if edit:
        edit_weights(folder, edit)
    model, ids = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), torch.tensor(IDS)
    logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(-1, ids[1:, None])[:, 0]
    return {
        "base": base,
        "config": changes,
        "weights": edit,
        "class": type(model).__name__,
        "tied": model.get_input_embeddings().weight is model.get_output_embeddings().weight,
        "logprobs": [round(value, 5) for value in logprobs.tolist()],
    }


def tokenizer_cases() -> dict[str, tuple[str, dict[str, Any]]]:
    """Files to put into a copy of a tokenizer. Llama 3's has no added_tokens_decoder, and adds BOS."""
    sizes = {name: len(AutoTokenizer.from_pretrained(FIXTURES / "tokenizers" / name)) for name in ["llama3", "qwen2"]}
    added = {name: {"<right>": size + 1, "<left>": size} for name, size in sizes.items()}
    return {
        "added_tokens.json": ("llama3", {"added_tokens.json": added["llama3"]}),
        "added_tokens.json with a special token": (
            "llama3",
            {"added_tokens.json": added["llama3"], "special_tokens_map.json": {"eos_token": "<right>"}},
        ),
        "added_tokens.json beside added_tokens_decoder": ("qwen2", {"added_tokens.json": added["qwen2"]}),
        "a template that writes no BOS": ("llama3", {"chat_template.jinja": "{{ messages[0].content }}"}),
        "a template that writes BOS": ("llama3", {"chat_template.jinja": "{{ bos_token }}{{ messages[0].content }}"}),
        "a class that only config.json names": (
            "gpt2",
            {"config.json": {"model_type": "gpt2", "tokenizer_class": "PreTrainedTokenizerFast"}},
        ),
    }


def tokenizer_case(folder: Path, base: str, files: dict[str, Any]) -> dict[str, Any]:
    shutil.copytree(FIXTURES / "tokenizers" / base, folder)
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in files.items()}
    for name, text in texts.items():
        (folder / name).write_text(text)
    tokenizer, text = AutoTokenizer.from_pretrained(folder), "a <left> b<right>"
    ids = tokenizer.encode(text)
    case = {"base": base, "files": texts, "text": text, "ids": ids, "eos_id": tokenizer.eos_token_id}
    case["plain"] = tokenizer.decode(ids, skip_special_tokens=True)
    if tokenizer.chat_template:
        case["chat_ids"] = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}])["input_ids"]
    return case


def lines_of(cases: dict[str, Any]) -> str:
    return "{\n" + ",\n".join(f"  {json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items()) + "\n}"


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        models = {name: model_case(root / name, *case) for name, case in MODELS.items()}
        tokenizers = {name: tokenizer_case(root / name, *case) for name, case in tokenizer_cases().items()}
    text = f'{{"ids": {IDS}, "models": {lines_of(models)}, "tokenizers": {lines_of(tokenizers)}}}\n'
    (FIXTURES / "variants.json").write_text(text)


if __name__ == "__main__":
    main()
