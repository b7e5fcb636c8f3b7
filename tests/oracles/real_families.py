"""The published sizes of a model of each family, as transformers' configs. LFM3's are its class's defaults."""

from typing import Any

import transformers
from tiny_families import FULL, SLIDING, longrope, rope
from transformers import PreTrainedConfig


def sizes(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    return dict(zip(keys.split(), (hidden, mlp, layers, heads, kv_heads, vocabulary), strict=True))


def every(period: int, layers: int, usual: str) -> dict[str, Any]:
    return {"layer_types": [FULL if (layer + 1) % period == 0 else usual for layer in range(layers)]}


def kinds(*layers: str) -> dict[str, Any]:
    return {"num_hidden_layers": len(layers), "layer_types": list(layers)}


ONE = {"num_hidden_layers": 1}
TIED = {"tie_word_embeddings": True}
PHI = {"max_position_embeddings": 131072, "sliding_window": 262144}
GEMMA_4 = {"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0}
QWEN_3_5 = TIED | {"linear_num_value_heads": 16, "rope_parameters": rope(theta=1e7, partial_rotary_factor=0.25)}
LFM_2 = {"layer_types": [FULL if layer in (2, 5, 8, 10, 12, 14) else "conv" for layer in range(16)]}

# The config's class, its keys, and the keys that leave one layer of each kind.
MODELS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "Qwen3.5-0.8B": (
        "Qwen3_5Text",
        sizes(1024, 3584, 24, 8, 2, 248320) | every(4, 24, "linear_attention") | QWEN_3_5,
        kinds("linear_attention", FULL),
    ),
    "Gemma 4 E2B": (
        "Gemma4Text",
        sizes(1536, 6144, 35, 8, 1, 262144) | every(5, 35, SLIDING) | GEMMA_4,
        kinds(SLIDING, FULL, SLIDING, FULL) | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 512},
    ),
    "Gemma 3 270M": ("Gemma3Text", sizes(640, 2048, 18, 4, 1, 262144) | {"sliding_window": 512}, kinds(SLIDING, FULL)),
    "LFM2-350M": ("Lfm2", sizes(1024, 6656, 16, 16, 8, 65536) | LFM_2, kinds("conv", FULL)),
    "LFM3": ("Lfm3", {}, kinds("conv", SLIDING, FULL)),
    "SmolLM3-3B": ("SmolLM3", {"rope_parameters": rope(theta=5e6)}, {"num_hidden_layers": 2, "no_rope_layers": [1, 0]}),
    "Mistral-7B-v0.1": ("Mistral", {}, ONE),
    "Ministral 3 3B": ("Ministral3", sizes(3072, 9216, 26, 32, 8, 131072) | TIED, ONE),
    "Phi-3.5-mini": ("Phi3", PHI | {"rope_parameters": longrope(48)}, ONE),
    "Phi-4-mini": (
        "Phi3",
        sizes(3072, 8192, 32, 24, 8, 200064)
        | PHI
        | TIED
        | {"rope_parameters": longrope(48, partial_rotary_factor=0.75)},
        ONE,
    ),
    "Qwen3-30B-A3B": ("Qwen3Moe", {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}, ONE),
}


def config(name: str, **changes: Any) -> PreTrainedConfig:
    kind, keys, _ = MODELS[name]
    return getattr(transformers, kind + "Config")(**keys | changes)


def one_layer_of_each_kind(name: str) -> PreTrainedConfig:
    """With a vocabulary of 512."""
    return config(name, **MODELS[name][2], vocab_size=512, pad_token_id=None, bos_token_id=1, eos_token_id=2)
