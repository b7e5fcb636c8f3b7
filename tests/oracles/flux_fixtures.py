"""Writes tests/fixtures/flux: a tiny random FLUX pipeline and ViT, and what diffusers and transformers compute.

It runs build/rille once, for the random numbers that the recipe draws.

transformer.safetensors holds inputs, the velocity and gradients. expected.safetensors holds the results of the decoder,
the ViT, packing, convolution, group norm and Pillow. runs.json holds two steps of each variant by
tests/bench/diffusers_flow.py, and full_*.txt FLUX.1's configs with diffusers' names and shapes.
"""

import copy
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import torch
from diffusers import AutoencoderKL, FluxPipeline, FluxTransformer2DModel
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessorPil

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "tests" / "bench"))
from diffusers_flow import Draws, Settings, Trainer, jpeg_reward  # noqa: E402

FOLDER = ROOT / "tests" / "fixtures" / "flux"
PROMPTS = {"a red fox": "fox", "the sea at night": "sea", "café, 3 cups": "cup"}
TEXT_TOKENS = 3
TRANSFORMER = {
    "in_channels": 8,
    "num_layers": 2,
    "num_single_layers": 2,
    "attention_head_dim": 12,
    "num_attention_heads": 2,
    "joint_attention_dim": 10,
    "pooled_projection_dim": 6,
    "guidance_embeds": True,
    "axes_dims_rope": (2, 4, 6),
}
VAE = {
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "block_out_channels": [4, 12],
    "latent_channels": 2,
    "norm_num_groups": 2,
    "scaling_factor": 0.6,
    "shift_factor": 0.2,
}
FLUX_VAE = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [128, 256, 512, 512],
    "layers_per_block": 2,
    "latent_channels": 16,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
}
# Six samples in updates of four leave two over. The clip range is wide enough that rounding decides no clip.
RUN = Settings(height=12, width=20, batch_size=2, group_size=3, sampling_steps=6, accumulation=4, lr=1e-3, epsilon=2e-3)
RUNS = [RUN, replace(RUN, variant="flow_grpo", eta=0.7, beta=0.5, advantage="global", timestep_fraction=1.0)]
STEPS = 2


def scrambled(model: torch.nn.Module) -> torch.nn.Module:
    """Norms and biases are far from 1 and 0, so that mixing two up shows. bf16 holds every value."""
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.data += torch.randn_like(weight) * (0.1 if name.endswith("bias") else 0.3)
        weight.data = weight.data.bfloat16().float()
    return model.eval()


def transformer_case(model: FluxTransformer2DModel, samples: int, tokens: tuple[int, int]) -> dict[str, torch.Tensor]:
    """Inputs by Rille's names, the velocity, and the gradients of its sum with `weights`."""
    config, (image_tokens, text_tokens) = model.config, tokens
    case = {
        "latents": torch.randn(samples, image_tokens, config.in_channels, requires_grad=True),
        "text": torch.randn(samples, text_tokens, config.joint_attention_dim, requires_grad=True),
        "pooled": torch.randn(samples, config.pooled_projection_dim, requires_grad=True),
        "timestep": torch.rand(samples),
        "image_ids": torch.randint(64, (image_tokens, 3)).float(),
        "text_ids": torch.randint(4, (text_tokens, 3)).float(),
    } | ({"guidance": torch.rand(samples) * 5} if config.guidance_embeds else {})
    velocity = model(*case.values()).sample
    weights = torch.randn_like(velocity)
    (velocity * weights).sum().backward()
    leaves = dict(model.named_parameters()) | {name: case[name] for name in ("latents", "text", "pooled")}
    results = {"velocity": velocity, "weights": weights} | {"grad." + name: leaf.grad for name, leaf in leaves.items()}
    model.zero_grad()
    return {name: tensor.detach().contiguous() for name, tensor in (case | results).items()}


def write_prompts() -> None:
    embeddings = {}
    for prompt in PROMPTS:
        embeddings["prompt_embeds/" + prompt] = torch.randn(TEXT_TOKENS, TRANSFORMER["joint_attention_dim"]).bfloat16()
        embeddings["pooled_prompt_embeds/" + prompt] = torch.randn(TRANSFORMER["pooled_projection_dim"]).bfloat16()
    save_file(embeddings, FOLDER / "embeddings.safetensors")
    lines = [json.dumps({"prompt": prompt, "answer": answer}) + "\n" for prompt, answer in PROMPTS.items()]
    (FOLDER / "prompts.jsonl").write_text("".join(lines), encoding="utf-8")


def convolutions() -> dict[str, torch.Tensor]:
    """With the channels last."""
    x = torch.randn(2, 6, 7, 9, requires_grad=True)
    layers = {"conv": torch.nn.Conv2d(6, 5, (3, 2), stride=2, padding=1), "norm": scrambled(torch.nn.GroupNorm(3, 6))}
    results = {"x": x.permute(0, 2, 3, 1)}
    for name, layer in layers.items():
        y = layer(x)
        dy = torch.randn_like(y)
        dx, dweight, dbias = torch.autograd.grad(y, [x, layer.weight, layer.bias], dy)
        pictures = {"y": y, "dy": dy, "dx": dx}
        results |= {f"{name}.{key}": value.permute(0, 2, 3, 1) for key, value in pictures.items()}
        others = {"weight": layer.weight, "bias": layer.bias, "dweight": dweight, "dbias": dbias}
        results |= {f"{name}.{key}": value for key, value in others.items()}
    return results


def pictures_and_classifier() -> dict[str, torch.Tensor]:
    labels = ["fox, red fox", "sea", "cup", "dog"]
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = ViTConfig(**sizes, image_size=8, patch_size=4, id2label=dict(enumerate(labels)), initializer_range=0.3)
    model = scrambled(ViTForImageClassification(config))
    processor = ViTImageProcessorPil(size=8, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4])
    model.save_pretrained(FOLDER / "classifier")
    processor.save_pretrained(FOLDER / "classifier")
    pictures = torch.randint(256, (2, 12, 20, 3), dtype=torch.uint8)
    images = [Image.fromarray(picture) for picture in pictures.numpy()]
    results = {"pictures": pictures, "jpeg_rewards": jpeg_reward(pictures).float()}
    for name, size in {"shrunk": (7, 5), "enlarged": (31, 17)}.items():
        resized = images[0].resize(size, Image.Resampling.BILINEAR)
        results[name] = torch.frombuffer(bytearray(resized.tobytes()), dtype=torch.uint8).view(size[1], size[0], 3)
    small = pictures[:, :8, :8]
    for name, inputs in {
        "logits": images,
        "logits_of_corner": [Image.fromarray(each) for each in small.numpy()],
    }.items():
        results[name] = model(**processor(inputs, return_tensors="pt")).logits
    return results


def rille_draws(settings: Settings) -> list[Draws]:
    """The prompts, noise and timesteps of the recipe's first steps."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in asdict(settings).items()]
        files = [f"--model={FOLDER}", f"--data={FOLDER}/prompts.jsonl", f"--embeddings={FOLDER}/embeddings.safetensors"]
        script = Path(__file__).with_name("flow_draws.lua")
        subprocess.run(
            [ROOT / "build/rille", "run", script, *files, *flags, f"--steps={STEPS}", f"--out={folder}"], check=True
        )
        return [Draws(**load_file(f"{folder}/{step}.safetensors")) for step in range(1, STEPS + 1)]


def grpo_runs(model: FluxTransformer2DModel, vae: AutoencoderKL) -> list[dict]:
    runs = []
    for settings in RUNS:
        trainer = Trainer(copy.deepcopy(model), vae, settings)
        trainer.reward = lambda pictures: pictures[..., 0].double().mean((1, 2)) / 255
        trainer.reference = model if settings.beta > 0 else None
        metrics = [trainer.iterate(draws) for draws in rille_draws(settings)]
        change = trainer.model.x_embedder.weight - model.x_embedder.weight
        runs.append({"options": asdict(settings), "metrics": metrics, "x_embedder_change": change.tolist()})
    return runs


def write_full_shapes() -> None:
    with torch.device("meta"):
        models = {"transformer": FluxTransformer2DModel(guidance_embeds=True), "vae": AutoencoderKL(**FLUX_VAE)}
    for name, model in models.items():
        lines = [f"{key} {' '.join(map(str, weight.shape))}\n" for key, weight in sorted(model.named_parameters())]
        (FOLDER / f"full_{name}.txt").write_text(json.dumps(json.loads(model.to_json_string())) + "\n" + "".join(lines))


def main() -> None:
    torch.manual_seed(1)
    shutil.rmtree(FOLDER, ignore_errors=True)
    model, vae = scrambled(FluxTransformer2DModel(**TRANSFORMER)), scrambled(AutoencoderKL(**VAE))
    absent = dict.fromkeys(["scheduler", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    pipeline = FluxPipeline(transformer=copy.deepcopy(model).bfloat16(), vae=vae, **absent)
    pipeline.save_pretrained(FOLDER, max_shard_size="90KB")
    write_prompts()
    save_file(transformer_case(model, 3, (7, 5)), FOLDER / "transformer.safetensors")
    z, latents = torch.randn(2, 2, 5, 3), torch.randn(2, 3, 4, 6)
    others = {"z": z, "decoded": vae.decode(z).sample, "latents": latents}
    others["packed"] = FluxPipeline._pack_latents(latents, *latents.shape)
    others["ids"] = FluxPipeline._prepare_latent_image_ids(2, 2, 3, "cpu", torch.float32)
    others |= convolutions() | pictures_and_classifier()
    save_file(
        {name: tensor.detach().contiguous().clone() for name, tensor in others.items()}, FOLDER / "expected.safetensors"
    )
    (FOLDER / "runs.json").write_text(json.dumps(grpo_runs(model, vae)) + "\n")
    write_full_shapes()


if __name__ == "__main__":
    main()
