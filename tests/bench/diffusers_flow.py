"""GRPO for FLUX in PyTorch and diffusers, as DanceGRPO does it. It is the peer of `flow_grpo`, and also its oracle."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from diffusers import AutoencoderKL, FluxTransformer2DModel
from PIL import Image


@dataclass(frozen=True)
class Settings:
    """Named as the recipe's options are."""

    height: int
    width: int
    batch_size: int
    group_size: int
    sampling_steps: int
    accumulation: int
    lr: float
    shift: float = 3.0
    eta: float = 0.3
    guidance: float = 3.5
    epsilon: float = 1e-4
    beta: float = 0.0
    variant: str = "dance_grpo"
    advantage: str = "group"
    timestep_fraction: float = 0.6

    @property
    def samples(self) -> int:
        return self.batch_size * self.group_size

    @property
    def trained_steps(self) -> int:
        return int((self.sampling_steps - 1) * self.timestep_fraction + 1e-9)


@dataclass
class Draws:
    """An iteration's prompts and random numbers, with an entry for each sample."""

    text: torch.Tensor
    pooled: torch.Tensor
    noise: torch.Tensor  # the first latents, and then the noise of each step
    timesteps: torch.Tensor  # that it trains on, from 0


def jpeg_reward(pictures: torch.Tensor) -> torch.Tensor:
    sizes = []
    for picture in pictures.numpy():
        file = io.BytesIO()
        Image.fromarray(picture.squeeze(2) if picture.shape[2] == 1 else picture).save(file, "JPEG", quality=95)
        sizes.append(file.tell())
    return torch.tensor(sizes, dtype=torch.float64) / -1000


class Trainer:
    def __init__(self, model: FluxTransformer2DModel, vae: AutoencoderKL | None, settings: Settings) -> None:
        self.model, self.vae, self.settings = model, vae, settings
        self.reference: FluxTransformer2DModel | None = None
        self.reward: Callable[[torch.Tensor], torch.Tensor] = jpeg_reward
        self.autocast = False
        self.at_once = {"rollout": settings.samples, "training": settings.samples * settings.trained_steps}
        self.optimizer = torch.optim.AdamW(model.parameters(), settings.lr, weight_decay=0, fused=True)
        even = torch.linspace(1, 0, settings.sampling_steps + 1, dtype=torch.float64)
        self.sigmas = (settings.shift * even / (1 + (settings.shift - 1) * even)).float()
        self.channels = vae.config.latent_channels if vae else 1
        self.patch = math.isqrt(model.config.in_channels // self.channels)
        side = self.patch * (2 ** (len(vae.config.block_out_channels) - 1) if vae else 1)
        self.rows, self.columns = settings.height // side, settings.width // side
        self.ids = torch.cartesian_prod(torch.arange(1), torch.arange(self.rows), torch.arange(self.columns)).float()

    def velocity(self, model: torch.nn.Module, x: torch.Tensor, t: torch.Tensor, *prompt: torch.Tensor) -> torch.Tensor:
        text, pooled = prompt
        guidance = torch.full([len(x)], self.settings.guidance) if model.config.guidance_embeds else None
        timestep, text_ids = (self.sigmas[t] * 1000).long() / 1000, torch.zeros(text.shape[1], 3)
        with torch.autocast("cpu", enabled=self.autocast):
            return model(x, text, pooled, timestep, self.ids, text_ids, guidance).sample.float()

    def transition(self, x: torch.Tensor, v: torch.Tensor, t: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The mean and the deviation of the next latents, and the clean estimate."""
        sigma, eta = self.sigmas[t].view(-1, 1, 1), self.settings.eta
        change = self.sigmas[t + 1].view(-1, 1, 1) - sigma
        if self.settings.variant == "flow_grpo":
            eta = eta * (sigma / (1 - torch.where(sigma == 1, self.sigmas[1], sigma))).sqrt()
        clean = x - sigma * v
        score = -(x - (1 - sigma) * clean) / sigma**2
        return x + change * v - eta**2 / 2 * score * change, eta * (-change).sqrt(), clean

    def pictures(self, tokens: torch.Tensor) -> torch.Tensor:
        cut = tokens.view(-1, self.rows, self.columns, self.channels, self.patch, self.patch)
        values = cut.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
        if self.vae:
            with torch.autocast("cpu", enabled=self.autocast):
                values = self.vae.decode(values / self.vae.config.scaling_factor + self.vae.config.shift_factor).sample
        return ((values.float() + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous()

    @torch.no_grad()
    def roll_out(self, draws: Draws) -> tuple[torch.Tensor, ...]:
        paths, logprobs, rewards = [], [], []
        for rows in torch.arange(self.settings.samples).split(self.at_once["rollout"]):
            path, scores, prompt = [draws.noise[rows, 0]], [], (draws.text[rows], draws.pooled[rows])
            for step in range(self.settings.sampling_steps):
                t = torch.full([len(rows)], step)
                mean, deviation, clean = self.transition(path[-1], self.velocity(self.model, path[-1], t, *prompt), t)
                path.append(mean + deviation * draws.noise[rows, step + 1])
                scores.append(logprob(path[-1], mean, deviation))
            paths.append(torch.stack(path, 1))
            logprobs.append(torch.stack(scores, 1))
            rewards.append(self.reward(self.pictures(clean)))
        return torch.cat(paths), torch.cat(logprobs), torch.cat(rewards)

    def advantages(self, rewards: torch.Tensor) -> torch.Tensor:
        groups = rewards.view(self.settings.batch_size if self.settings.advantage == "group" else 1, -1)
        centred = groups - groups.mean(1, keepdim=True)
        return (centred / (groups.std(1, keepdim=True) + 1e-8)).clamp(-5, 5).flatten().float()

    def iterate(self, draws: Draws) -> dict[str, float]:
        settings, norms, total, clipped = self.settings, [], 0.0, 0
        paths, sampled, rewards = self.roll_out(draws)
        advantages = self.advantages(rewards)
        for samples in torch.arange(settings.samples).split(settings.accumulation):
            steps = torch.stack([samples.repeat_interleave(settings.trained_steps), draws.timesteps[samples].flatten()])
            for rows, t in steps.split(self.at_once["training"], 1):
                x, prompt = paths[rows, t], (draws.text[rows], draws.pooled[rows])
                mean, deviation, _ = self.transition(x, self.velocity(self.model, x, t, *prompt), t)
                ratio = (logprob(paths[rows, t + 1], mean, deviation) - sampled[rows, t]).exp()
                bounded = ratio.clamp(1 - settings.epsilon, 1 + settings.epsilon)
                losses = torch.maximum(-advantages[rows] * ratio, -advantages[rows] * bounded)
                if self.reference:
                    with torch.no_grad():
                        first_mean = self.transition(x, self.velocity(self.reference, x, t, *prompt), t)[0]
                    losses = losses - settings.beta * logprob(first_mean, mean, deviation)
                (losses.sum() / steps.shape[1]).backward()
                total, clipped = total + losses.sum().item(), clipped + (ratio != bounded).sum().item()
            norms.append(torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0).item())
            self.optimizer.step()
            self.optimizer.zero_grad()
        count = draws.timesteps.numel()
        metrics = {"reward": rewards.mean().item(), "loss": total / count, "clipped": clipped / count}
        return metrics | {"grad_norm": sum(norms) / len(norms), "trained_timesteps": count}


def logprob(drawn: torch.Tensor, mean: torch.Tensor, deviation: torch.Tensor) -> torch.Tensor:
    return (-((drawn - mean) ** 2) / (2 * deviation**2)).mean((1, 2))
