"""The models and options of the flow_grpo rows. The reward is the size as a JPEG."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class FlowWorkload:
    title: str
    transformer: dict[str, Any]
    vae: dict[str, Any] | None
    text_tokens: int
    warm_steps: int
    options: dict[str, Any]


WORKLOADS = {
    "demo": FlowWorkload(
        "An iteration of `flow_grpo` on the demonstration's model",
        {
            "in_channels": 49,
            "num_layers": 1,
            "num_single_layers": 3,
            "num_attention_heads": 2,
            "attention_head_dim": 64,
            "axes_dims_rope": (0, 32, 32),
            "joint_attention_dim": 16,
            "pooled_projection_dim": 16,
        },
        None,
        1,
        8,
        {
            "height": 28,
            "width": 28,
            "batch_size": 10,
            "group_size": 8,
            "sampling_steps": 8,
            "accumulation": 40,
            "lr": 3e-4,
        },
    ),
    "wide": FlowWorkload(
        "The same with the usual settings, a width of 384 and a decoder",
        {
            "num_layers": 1,
            "num_single_layers": 2,
            "num_attention_heads": 3,
            "joint_attention_dim": 512,
            "guidance_embeds": True,
        },
        {
            "down_block_types": ["DownEncoderBlock2D"] * 4,
            "up_block_types": ["UpDecoderBlock2D"] * 4,
            "block_out_channels": [32, 32, 64, 64],
            "latent_channels": 16,
            "shift_factor": 0.1,
        },
        16,
        2,
        {
            "height": 128,
            "width": 128,
            "batch_size": 1,
            "group_size": 12,
            "sampling_steps": 16,
            "accumulation": 4,
            "lr": 1e-5,
        },
    ),
}
