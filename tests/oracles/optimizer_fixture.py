"""Writes tests/fixtures/optimizer.json: steps of PyTorch's AdamW, transformers' learning-rate schedules, and the
weights of each tiny model that its Trainer decays."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Trainer, get_scheduler

PATH = Path(__file__).resolve().parents[1] / "fixtures" / "optimizer.json"
MODELS = ["gpt2", "llama", "qwen2", "qwen3"]
# Two whole vectors of 16 and a tail.
ELEMENTS = 37
ADAMW_STEPS = 6
SCHEDULE_STEPS = 14
# Small enough that the polynomial's floor of 1e-7 shows.
SCHEDULE_LR = 1e-5


def adamw_case(lr: float, beta1: float, beta2: float, eps: float, weight_decay: float) -> dict[str, Any]:
    weights = torch.randn(ELEMENTS, requires_grad=True)
    optimizer = torch.optim.AdamW([weights], lr, (beta1, beta2), eps, weight_decay)
    case = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": weight_decay}
    case |= {"initial": weights.tolist(), "steps": []}
    # The gradients run from zero through the size of eps to large, so the place of eps in the formula matters.
    scales = torch.cat([torch.zeros(1), torch.logspace(-9, 2, ELEMENTS - 1)])
    for _ in range(ADAMW_STEPS):
        weights.grad = torch.randn(ELEMENTS) * scales
        optimizer.step()
        case["steps"].append({"gradient": weights.grad.tolist(), "weights": weights.tolist()})
    return case


def schedule_case(name: str, warmup: int, **options: float) -> dict[str, Any]:
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=SCHEDULE_LR)
    arguments = {"num_cycles" if key == "cycles" else key: value for key, value in options.items()}
    scheduler = get_scheduler(name, optimizer, warmup, SCHEDULE_STEPS, arguments)
    rates = []
    for _ in range(SCHEDULE_STEPS):
        rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return {"name": name, "lr": SCHEDULE_LR, "warmup": warmup, "steps": SCHEDULE_STEPS, **options, "rates": rates}


def decayed_names(model: torch.nn.Module) -> list[str]:
    # Of tied weights, the Trainer lists both names.
    listed = Trainer.get_decay_parameter_names(None, model)
    return sorted(name for name, _ in model.named_parameters() if name in listed)


def main() -> None:
    torch.manual_seed(0)
    adamw = [
        adamw_case(lr=1e-2, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.1),
        adamw_case(lr=1e-1, beta1=0.8, beta2=0.95, eps=1e-3, weight_decay=0.0),
    ]
    variants = [(name, {}) for name in ("constant", "constant_with_warmup", "linear", "cosine")]
    variants += [("cosine_with_restarts", {"cycles": cycles}) for cycles in (1, 3)]
    variants += [("polynomial", {"power": power}) for power in (1.0, 2.5)]
    schedules = [schedule_case(name, warmup, **options) for name, options in variants for warmup in (0, 4)]
    models = {name: AutoModelForCausalLM.from_pretrained(PATH.parent / "models" / name) for name in MODELS}
    decayed = {name: decayed_names(model) for name, model in models.items()}
    PATH.write_text(json.dumps({"adamw": adamw, "schedules": schedules, "decayed": decayed}) + "\n")


if __name__ == "__main__":
    main()
