"""A worker (see process.py) that times iterations of GRPO in PyTorch and diffusers.

It first writes the files from which Rille does the same work, and tries which precision and batch size suit it best.
Each round also has an iteration with one sample a pass.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import torch
from diffusers import AutoencoderKL, FluxTransformer2DModel
from diffusers_flow import Draws, Settings, Trainer
from flow_workloads import WORKLOADS
from process import answer, seconds_of, wait_for_turn
from safetensors.torch import save_file

TOKENS_AT_ONCE = [512, 1024, 2048, 4096, 16384]


def write_files(folder: Path, trainer: Trainer, text: torch.Tensor, pooled: torch.Tensor) -> None:
    trainer.model.save_pretrained(folder / "transformer")
    if trainer.vae:
        trainer.vae.save_pretrained(folder / "vae")
    embeddings = {}
    for number in range(len(text)):
        embeddings[f"prompt_embeds/{number}"] = text[number].clone()
        embeddings[f"pooled_prompt_embeds/{number}"] = pooled[number].clone()
    save_file(embeddings, folder / "embeddings.safetensors")
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": str(n)}) + "\n" for n in range(len(text))))


def draws_for(trainer: Trainer, text: torch.Tensor, pooled: torch.Tensor) -> Draws:
    settings, tokens = trainer.settings, len(trainer.ids)
    noise = torch.randn(settings.samples, settings.sampling_steps + 1, tokens, trainer.model.config.in_channels)
    noise[:, 0] = noise[:: settings.group_size, 0].repeat_interleave(settings.group_size, 0)
    timesteps = torch.rand(settings.samples, settings.sampling_steps - 1).argsort(1)[:, : settings.trained_steps]
    return Draws(*(each.repeat_interleave(settings.group_size, 0) for each in (text, pooled)), noise, timesteps)


def tune(trainer: Trainer, draws: Draws) -> str:
    """Sets what is fastest for a sample in each phase, and says what that is."""
    tokens = len(trainer.ids) + draws.text.shape[1]
    most = {
        "rollout": trainer.settings.samples,
        "training": trainer.settings.accumulation * trainer.settings.trained_steps,
    }

    def one_pass(phase: str, count: int) -> None:
        rows = torch.arange(count) % trainer.settings.samples
        with torch.set_grad_enabled(phase == "training"):
            velocity = trainer.velocity(
                trainer.model, draws.noise[rows, 0], rows * 0, draws.text[rows], draws.pooled[rows]
            )
        if phase == "training":
            velocity.sum().backward()

    trials = []
    for trainer.autocast in (False, True):
        best = {}
        for phase, limit in most.items():
            counts = sorted({min(limit, max(1, size // tokens)) for size in TOKENS_AT_ONCE})
            best[phase] = min((seconds_of(partial(one_pass, phase, count), 2) / count, count) for count in counts)
        seconds = (
            best["rollout"][0] * trainer.settings.sampling_steps + best["training"][0] * trainer.settings.trained_steps
        )
        trials.append((seconds, trainer.autocast, {phase: count for phase, (_, count) in best.items()}))
    _, trainer.autocast, trainer.at_once = min(trials)
    trainer.optimizer.zero_grad()
    precision = "bf16 autocast" if trainer.autocast else "f32"
    return "{}, {rollout} samples a pass in rollout and {training} in training".format(precision, **trainer.at_once)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    workload = WORKLOADS[options.workload]
    torch.manual_seed(1)
    model = FluxTransformer2DModel(**workload.transformer)
    trainer = Trainer(model, workload.vae and AutoencoderKL(**workload.vae).eval(), Settings(**workload.options))
    text = torch.randn(trainer.settings.batch_size, workload.text_tokens, model.config.joint_attention_dim)
    pooled = torch.randn(trainer.settings.batch_size, model.config.pooled_projection_dim)
    write_files(options.folder, trainer, text, pooled)
    settings = tune(trainer, draws_for(trainer, text, pooled))

    def timed() -> dict[str, float]:
        start = time.perf_counter()
        return trainer.iterate(draws_for(trainer, text, pooled)) | {"time_step": time.perf_counter() - start}

    for _ in range(workload.warm_steps):
        timed()
    answer({"settings": settings})
    while True:
        wait_for_turn()
        metrics, tuned = timed(), trainer.at_once
        trainer.at_once = dict.fromkeys(tuned, 1)
        metrics["one_at_a_time"] = timed()["time_step"]
        trainer.at_once = tuned
        answer(metrics)


if __name__ == "__main__":
    main()
