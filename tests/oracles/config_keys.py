"""Writes tests/fixtures/config_keys.json: for each kind of config file, the keys that transformers or diffusers obeys.

A model's keys are its config's fields and aliases, whatever is asked of the config while a tiny model loads, runs and
generates, and what the config's own code takes from the file. The others' keys come from signatures and source.
"""

import dataclasses
import inspect
import json
import re
from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import torch
import transformers
from model_fixtures import auto_class
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, TokenizersBackend

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
NAMES = ["llama", "qwen2", "qwen3", "gpt2", "gemma3_text", "gemma4_text", "lfm2", "lfm3", "mistral", "phi3"]
NAMES += ["qwen3_moe", "smollm3", "mistral3", "qwen3_5"]
MODELS = {name: FIXTURES / "models" / name for name in NAMES}
MODELS["vit"] = FIXTURES / "flux" / "classifier"

# Such as kwargs.pop("key", ...) and "key" in config_dict.
DICTS = r"(?:\w*kwargs|config_dict|tokenizer_config)"
LOOKUP = re.compile(rf"""\b{DICTS}(?:\.pop\(|\.get\(|\[)\s*"(\w+)"|"(\w+)" (?:not )?in {DICTS}\b""")


def looked_up(*functions: Any) -> set[str]:
    return {first or second for one in functions for first, second in LOOKUP.findall(inspect.getsource(one))}


def parameters(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters) - {"self", "args", "kwargs"}


def run_model(name: str, folder: Path) -> PreTrainedConfig:
    if name == "vit":
        model = transformers.AutoModelForImageClassification.from_pretrained(folder)
        model(torch.zeros(1, 3, 8, 8))
    else:
        model = auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype="float32")
        ids = torch.tensor([[5, 6, 7]])
        model(ids, labels=ids).loss.backward()
        model.generate(ids, max_new_tokens=2, do_sample=False)
    return model.config


def model_keys(name: str, folder: Path) -> set[str]:
    """Of a wrapper, those of its text model."""
    asked: set[tuple[type, str]] = set()
    get = PreTrainedConfig.__getattribute__

    def record(config: PreTrainedConfig, key: str) -> Any:
        asked.add((type(config), key))
        return get(config, key)

    with mock.patch.object(PreTrainedConfig, "__getattribute__", record):
        config = run_model(name, folder)
    kind = type(config.get_text_config())
    # What the class itself defines is a method or a constant of the code, unless it is a field or can be set.
    settable = {key for key, value in inspect.getmembers(kind) if isinstance(value, property) and value.fset}
    keys = {key for owner, key in asked if owner is kind and (not hasattr(kind, key) or key in settable)}
    keys |= {field.name for field in dataclasses.fields(kind)} | set(kind.attribute_map) | {"model_type"}
    keys |= looked_up(PreTrainedConfig.__post_init__, kind.__post_init__)
    keys |= looked_up(kind.get_config_dict) & {"configuration_files"}
    if "rope_parameters" in keys:
        keys |= looked_up(kind.convert_rope_params_to_dict)
        # Only some types of rope ask for these, so the run above did not.
        keys |= set(re.findall(r'(?:has|get)attr\(self, "(\w+)"', inspect.getsource(kind.standardize_rope_params)))
    return {key for key in keys if not key.startswith("_")}


def tokenizer_keys() -> set[str]:
    keys = set(PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES) | {"tokenizer_class"}
    keys |= parameters(transformers.GPT2Tokenizer.__init__) | parameters(transformers.Qwen2Tokenizer.__init__)
    keys |= looked_up(PreTrainedTokenizerBase.__init__, PreTrainedTokenizerBase._from_pretrained)
    keys |= looked_up(TokenizersBackend.__init__)
    keys |= set(re.findall(r'"(\w+)" in tokenizer_config', inspect.getsource(PreTrainedTokenizerBase.from_pretrained)))
    return {key for key in keys if not key.startswith("_")}


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    keys = {name: model_keys(name, folder) for name, folder in MODELS.items()}
    for kind in [diffusers.FluxTransformer2DModel, diffusers.AutoencoderKL]:
        keys[kind.__name__] = parameters(kind.__init__) | {"_class_name", "_use_default_values", "quantization_config"}
    keys["scheduler"] = parameters(diffusers.FlowMatchEulerDiscreteScheduler.__init__)
    keys["preprocessor"] = set(transformers.ViTImageProcessor.valid_kwargs.__annotations__)
    keys["generation"] = {key for key in transformers.GenerationConfig().to_dict() if not key.startswith("_")}
    keys["tokenizer"] = tokenizer_keys()
    lines = [f"  {json.dumps(name)}: {json.dumps(sorted(found))}" for name, found in keys.items()]
    (FIXTURES / "config_keys.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
