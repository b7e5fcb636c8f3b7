"""A tiny config of each family, in which every mechanism is on and every window is shorter than the test sequences."""

from typing import Any

import transformers
from transformers import PreTrainedConfig

FULL, SLIDING = "full_attention", "sliding_attention"


def rope(kind: str = "default", theta: float = 500.0, **more: Any) -> dict[str, Any]:
    return {"rope_type": kind, "rope_theta": theta} | more


def longrope(pairs: int, **more: Any) -> dict[str, Any]:
    short, long = ([1 + step * i for i in range(pairs)] for step in (0.2, 1.5))
    return rope("longrope", short_factor=short, long_factor=long, **more)


def configs(common: dict[str, Any]) -> dict[str, PreTrainedConfig]:
    """`common` has the sizes of a two-layer Llama."""

    def make(kind: str, **keys: Any) -> Any:
        return getattr(transformers, kind + "Config")(**common | {"pad_token_id": 0, "rope_parameters": rope()} | keys)

    def lfm(kind: str, layers: list[str], **keys: Any) -> PreTrainedConfig:
        config = make(kind, num_hidden_layers=len(layers), layer_types=layers, norm_eps=1e-2, **keys)
        vars(config).pop("rms_norm_eps", None)
        return config

    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    by_type = {SLIDING: rope(theta=50.0), FULL: rope("proportional", partial_rotary_factor=0.5)}
    yarn = rope("yarn", factor=32.0, original_max_position_embeddings=32, beta_fast=2.0, beta_slow=0.1)
    yarn |= {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3}
    gemma3 = {
        "head_dim": 16,
        "layer_types": [SLIDING, FULL],
        "sliding_window": 9,
        "query_pre_attn_scalar": 200,
        "rope_parameters": {SLIDING: rope(theta=50.0), FULL: rope("linear", factor=8.0)},
    }
    gemma4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 9, "rope_parameters": by_type}
    gemma4_small = gemma4 | {
        "num_hidden_layers": 4,
        "intermediate_size": 16,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 6,
        "vocab_size_per_layer_input": common["vocab_size"],
        "final_logit_softcapping": 3.0,
    }
    gemma4_large = gemma4 | {
        "layer_types": [SLIDING, FULL],
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 8,
    }
    qwen3_5 = {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", FULL, "linear_attention"],
        "head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 6,
        "rope_parameters": rope(partial_rotary_factor=0.25, mrope_section=[1, 1, 0], mrope_interleaved=True),
    }
    qwen_tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
    qwen_tower |= {"out_hidden_size": common["hidden_size"], "num_position_embeddings": 4}
    gemma_tower = tower | {"num_key_value_heads": 1, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4}
    experts = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "norm_topk_prob": True}
    return {
        "smollm3": make("SmolLM3", no_rope_layer_interval=2, use_sliding_window=True, sliding_window=9),
        "mistral": make("Mistral", sliding_window=9, tie_word_embeddings=False),
        "mistral3": transformers.Mistral3Config(
            text_config=make("Ministral3", head_dim=16, rope_parameters=yarn),
            vision_config=tower | {"model_type": "pixtral", "head_dim": 8, "patch_size": 2, "image_size": 4},
            image_token_index=1000,
        ),
        "phi3": make(
            "Phi3", original_max_position_embeddings=512, rope_parameters=longrope(3, partial_rotary_factor=0.75)
        ),
        # Every test sequence is past its original context.
        "phi3_long": make(
            "Phi3",
            num_key_value_heads=4,
            sliding_window=9,
            original_max_position_embeddings=4,
            rope_parameters=longrope(4),
        ),
        "gemma3_text": make("Gemma3Text", final_logit_softcapping=3.0, **gemma3),
        "gemma3": transformers.Gemma3Config(
            text_config=make("Gemma3Text", **gemma3),
            vision_config=tower | {"model_type": "siglip_vision_model", "patch_size": 2, "image_size": 4},
            mm_tokens_per_image=4,
            tie_word_embeddings=False,
        ),
        "gemma4": transformers.Gemma4Config(text_config=make("Gemma4Text", **gemma4_small), vision_config=gemma_tower),
        "gemma4_text": make("Gemma4Text", **gemma4_large),
        "lfm2": lfm("Lfm2", ["conv", FULL, "conv"], conv_bias=True, block_multiple_of=8, block_ffn_dim_multiplier=1.1),
        "lfm3": lfm("Lfm3", ["conv", SLIDING, FULL], head_dim=8, sliding_window=9, rope_parameters=by_type),
        "qwen3_5": transformers.Qwen3_5Config(
            text_config=make("Qwen3_5Text", **qwen3_5), vision_config=qwen_tower, tie_word_embeddings=True
        ),
        "qwen3_moe": make("Qwen3Moe", num_hidden_layers=3, mlp_only_layers=[1], head_dim=8, **experts),
    }
