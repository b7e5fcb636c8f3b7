"""Writes tests/fixtures/ppo_updates.json: three steps of PPO on the llama fixture, from fixed samples.

It follows the formulae of recipes/ppo.lua one sequence at a time, in double, with none of Rille's packing."""

import json
import random
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from optimizer_fixture import decayed_names
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

ROOT = Path(__file__).resolve().parents[2]
POLICY = "tests/fixtures/models/llama"
EOS, VOCABULARY = 2, 272

# The recipe's flags.
FLAGS = {
    "steps": 3,
    "temperature": 0.8,
    "lr": 1e-3,
    "critic-lr": 1e-2,
    "weight-decay": 0.1,
    "max-grad-norm": 0.5,
    "epsilon": 0.1,
    "epsilon-high": 0.15,
    "dual-clip": 1.02,
    "max-ratio": 100,
    "beta": 0.3,
    "kl-target": 0.5,
    "kl-horizon": 20,
    "score-clip": 1.5,
    "gamma": 0.9,
    "lambda": 0.8,
    "bootstrap": "on",
    "whiten": "on",
    "value-norm": "on",
    "value-weight": 0.4,
    "value-clip": 0.05,
}
CASES = {
    "head": {},
    "separate": {"critic": "tests/fixtures/models/gpt2", "critic-lr": 2e-3, "value-clip": 0.01, "kl-target": None},
    "plain": {"beta": 0, "bootstrap": "off", "whiten": "off", "value-norm": "off", "dual-clip": None},
    "stale": {"max-staleness": 1, "max-stale-weight": 2, "kl-target": 1},
    "early stop": {"max-ratio": 1.05},
}

# Two epochs of two minibatches, as numbers of the scored samples.
MINIBATCHES = [[1, 4, 5, 8], [2, 3, 6, 7], [2, 4, 7, 8], [1, 3, 5, 6]]
# The weights that the fixture holds; the gradient norms cover the rest.
RECORDED = ("model.layers.0.input_layernorm.weight", "model.norm.weight", "transformer.h.0.ln_1.weight")


@dataclass
class Sample:
    prompt: list[int]
    tokens: list[int]
    finish: str
    reward: float | None
    insert: list[int] = field(default_factory=list)  # a tool's reply before the third token
    drift: list[float] = field(default_factory=list)  # in the stale case, added to the first tokens' sampled log-probs


def make_samples() -> list[Sample]:
    generator = random.Random(0)

    def ids(count: int) -> list[int]:
        return [generator.randrange(EOS + 1, VOCABULARY) for _ in range(count)]

    first, second, third = ids(7), ids(4), ids(12)
    return [
        Sample(first, ids(2) + [EOS], "stop", 1.0),
        Sample(first, ids(8), "length", 4.0, drift=[0.3, -0.2, -1.0, 0.5]),
        Sample(first, [EOS], "stop", -0.5),
        Sample(second, ids(5) + [EOS], "stop", None),
        Sample(second, ids(4) + [EOS], "stop", 0.25, insert=ids(3)),
        Sample(second, ids(8), "length", -2.0),
        Sample(third, ids(7) + [EOS], "stop", 0.0),
        Sample(third, ids(8), "length", 0.5, insert=ids(2)),
        Sample(third, ids(3) + [EOS], "stop", 1.25, drift=[-0.9, -0.6, 0.1, 1.5]),
    ]


def load(name: str) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(ROOT / name, dtype=torch.float64).eval()


def states_of(model: PreTrainedModel, sample: Sample) -> Tensor:
    """The state before each sampled token, and the one after the last."""
    ids = sample.prompt + sample.tokens[:2] + sample.insert + sample.tokens[2:]
    before = [len(sample.prompt) + t - 1 + (len(sample.insert) if t >= 2 else 0) for t in range(len(sample.tokens))]
    return model.base_model(torch.tensor([ids])).last_hidden_state[0, before + [len(ids) - 1]]


def rounded(values: Tensor) -> list[float]:
    return [float(f"{value:.8g}") for value in values.flatten().tolist()]


class Trainer:
    def __init__(self, flags: dict[str, Any], samples: list[Sample]) -> None:
        self.flags, self.samples = flags, [sample for sample in samples if sample.reward is not None]
        self.policy, self.reference = load(POLICY), load(POLICY)
        self.backbone = load(flags["critic"]) if "critic" in flags else self.policy
        self.head = torch.nn.Linear(self.backbone.config.hidden_size, 1, dtype=torch.float64)
        for weight in self.head.parameters():
            torch.nn.init.zeros_(weight)
        critic = dict(self.head.named_parameters("value_head"))
        if self.backbone is not self.policy:
            critic |= dict(self.backbone.named_parameters())
        self.weights = {"policy": dict(self.policy.named_parameters()), "critic": critic}
        decayed = decayed_names(self.policy) + decayed_names(self.backbone)
        decayed += decayed_names(torch.nn.ModuleDict({"value_head": self.head}))
        self.optimizers = {}
        for network, lr in (("policy", "lr"), ("critic", "critic-lr")):
            groups = [
                {"params": [weight], "weight_decay": flags["weight-decay"] if name in decayed else 0}
                for name, weight in self.weights[network].items()
            ]
            self.optimizers[network] = torch.optim.AdamW(groups, lr=flags[lr])
        self.beta, self.returns_seen, self.mean, self.deviation = flags["beta"], [], 0.0, 1.0
        self.gradients: dict[str, list[float]] = {}

    def logprobs(self, model: PreTrainedModel, sample: Sample) -> Tensor:
        logits = model.lm_head(states_of(model, sample)[:-1]) / self.flags["temperature"]
        return logits.log_softmax(-1)[range(len(sample.tokens)), sample.tokens]

    def values(self, sample: Sample) -> Tensor:
        return self.head(states_of(self.backbone, sample))[:, 0]

    @torch.no_grad()
    def experience(self, sample: Sample) -> dict[str, Tensor]:
        flags, old, old_values = self.flags, self.logprobs(self.policy, sample), self.values(sample)
        sampled = old.clone()
        if "max-staleness" in flags:
            sampled[: len(sample.drift)] += torch.tensor(sample.drift)
        log_ratio = sampled - self.logprobs(self.reference, sample)
        rewards = -self.beta * log_ratio
        rewards[-1] += max(-flags["score-clip"], min(sample.reward, flags["score-clip"]))
        values = old_values * self.deviation + self.mean
        following = values[-1] if sample.finish == "length" and flags["bootstrap"] == "on" else 0
        advantages, advantage = torch.zeros_like(rewards), 0
        for t in reversed(range(len(rewards))):
            delta = rewards[t] + flags["gamma"] * following - values[t]
            advantage, following = delta + flags["gamma"] * flags["lambda"] * advantage, values[t]
            advantages[t] = advantage
        returns = advantages + values[:-1]
        found = {"old": old, "sampled": sampled, "old_values": old_values[:-1], "log_ratio": log_ratio}
        return found | {"rewards": rewards, "advantages": advantages, "returns": returns}

    def losses(self, samples: list[Sample], seen: dict[str, Tensor]) -> dict[str, Tensor]:
        """Means over a minibatch's tokens."""
        flags, advantages, targets, old_values = self.flags, seen["whitened"], seen["targets"], seen["old_values"]
        ratio = (torch.cat([self.logprobs(self.policy, sample) for sample in samples]) - seen["old"]).exp()
        bounded = ratio.clamp(1 - flags["epsilon"], 1 + flags["epsilon-high"])
        actor = -torch.minimum(ratio * advantages, bounded * advantages)
        figures = {"ratio": ratio, "clip_fraction": bounded * advantages < ratio * advantages}
        if "dual-clip" in flags:
            figures["dual_clip_fraction"] = (advantages < 0) & (actor > -flags["dual-clip"] * advantages)
            actor = torch.where(figures["dual_clip_fraction"], -flags["dual-clip"] * advantages, actor)
        if "max-staleness" in flags:
            importance = (seen["old"] - seen["sampled"]).exp()
            actor = torch.where(importance > flags["max-stale-weight"], 0, importance * actor)
        values = torch.cat([self.values(sample)[:-1] for sample in samples])
        held = values.clamp(old_values - flags["value-clip"], old_values + flags["value-clip"])
        figures["value_clip_fraction"] = (held - targets).abs() > (values - targets).abs()
        critic = 0.5 * torch.maximum((values - targets) ** 2, (held - targets) ** 2)
        figures |= {"policy_loss": actor, "value_loss": critic, "loss": actor + flags["value-weight"] * critic}
        return {name: figure.double().mean() for name, figure in figures.items()}

    def update(self, loss: Tensor) -> dict[str, Tensor]:
        loss.backward()
        norms = {}
        for name, key in (("policy", "grad_norm"), ("critic", "critic_grad_norm")):
            self.gradients |= {each: rounded(weight.grad) for each, weight in self.recorded(name).items()}
            norms[key] = torch.nn.utils.clip_grad_norm_(self.weights[name].values(), self.flags["max-grad-norm"])
            self.optimizers[name].step()
            self.optimizers[name].zero_grad()
        return norms

    def recorded(self, network: str) -> dict[str, Tensor]:
        return {name: w for name, w in self.weights[network].items() if name in RECORDED or "value_head" in name}

    def step(self) -> dict[str, Any]:
        flags, seen = self.flags, [self.experience(sample) for sample in self.samples]
        whole = {key: torch.cat([each[key] for each in seen]) for key in seen[0]}
        advantages, returns = whole["advantages"], whole["returns"]
        metrics = {"mean_return": returns.mean().item()}
        metrics["explained_variance"] = 1 - (advantages.var() / returns.var()).item()
        if flags["beta"] > 0:
            metrics |= {"kl": whole["log_ratio"].sum().item() / len(seen), "beta": self.beta}
            if "kl-target" in flags:
                error = min(max(metrics["kl"] / flags["kl-target"] - 1, -0.2), 0.2)
                self.beta *= 1 + error * len(seen) / flags["kl-horizon"]
        if flags["value-norm"] == "on":
            self.returns_seen.append(returns)
            variance, self.mean = torch.var_mean(torch.cat(self.returns_seen), correction=0)
            self.deviation = (variance + 1e-8).sqrt()
        for each in seen:
            whitened = (each["advantages"] - advantages.mean()) / (advantages.var(correction=0) + 1e-8).sqrt()
            each["whitened"] = whitened if flags["whiten"] == "on" else each["advantages"]
            each["targets"] = (each["returns"] - self.mean) / self.deviation

        history = defaultdict(list)
        for numbers in MINIBATCHES:
            joined = {key: torch.cat([seen[number - 1][key] for number in numbers]) for key in seen[0]}
            figures = self.losses([self.samples[number - 1] for number in numbers], joined)
            if figures["ratio"] > flags["max-ratio"]:
                break
            for name, figure in (figures | self.update(figures["loss"])).items():
                history[name].append(figure.item())
        metrics |= {name: sum(each) / len(each) for name, each in history.items()} | {"updates": len(history["loss"])}
        return {"metrics": metrics} | {key: rounded(whole[key]) for key in ("rewards", "advantages", "returns")}


def run_case(changes: dict[str, Any], samples: list[Sample]) -> dict[str, Any]:
    flags = {name: value for name, value in (FLAGS | changes).items() if value is not None}
    trainer = Trainer(flags, samples)
    steps = [trainer.step() for _ in range(flags["steps"])]
    weights = trainer.recorded("policy") | trainer.recorded("critic")
    return {
        "flags": flags,
        "steps": steps,
        "last_gradients": trainer.gradients,
        "weights": {name: rounded(weight) for name, weight in weights.items()},
        "final_values": rounded(trainer.values(samples[0]) * trainer.deviation + trainer.mean),
    }


def main() -> None:
    torch.set_num_threads(1)
    samples = make_samples()
    cases = {name: run_case(changes, samples) for name, changes in CASES.items()}
    fixture = {"samples": [vars(sample) for sample in samples], "minibatches": MINIBATCHES, "cases": cases}
    (ROOT / "tests/fixtures/ppo_updates.json").write_text(json.dumps(fixture, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
