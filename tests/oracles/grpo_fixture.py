"""Writes tests/fixtures/grpo_update: one update of TRL's GRPOTrainer on the llama fixture, from fixed samples,
and the outcome of three updates on them with each loss.

update.json holds the settings, the groups, the loss, the gradient's norm before clipping, and those outcomes as
`variants`. gradients.safetensors holds the clipped gradients, and weights.safetensors the updated weights. Adam's first
step is lr · g / (|g| + 1e-8), which magnifies rounding in a tiny gradient, so compare weights tightly only where |g| is
above 1e-6."""

import json
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
MODEL = FIXTURES / "models" / "llama"
FOLDER = FIXTURES / "grpo_update"

# Under GRPOConfig's names.
SETTINGS = {
    "loss_type": "dapo",
    "scale_rewards": "group",
    "beta": 0.0,
    "epsilon": 0.2,
    "temperature": 0.8,
    "num_generations": 4,
    "max_completion_length": 12,
    "learning_rate": 1e-3,
    "lr_scheduler_type": "constant",
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.0,
    "max_grad_norm": 0.5,
}

# Rille's flags, and what they are in GRPOConfig.
VARIANTS = [
    ({"loss": "dapo", "epsilon": 0.1, "epsilon-high": 0.5}, {"epsilon": 0.1, "epsilon_high": 0.5}),
    ({"loss": "grpo", "beta": 0.3}, {"loss_type": "grpo", "beta": 0.3, "use_bias_correction_kl": False}),
    ({"loss": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    ({"loss": "gspo", "epsilon": 0.5}, {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.5}),
    ({"loss": "cispo", "ratio-cap": 1.2}, {"loss_type": "cispo", "epsilon_high": 1.2}),
]
UPDATES = 3


@dataclass
class Group:
    prompt: list[int]
    completions: list[list[int]]
    rewards: list[float]


def make_groups(eos: int, vocabulary_size: int) -> list[Group]:
    generator = random.Random(0)

    def ids(count: int) -> list[int]:
        return [generator.randrange(eos + 1, vocabulary_size) for _ in range(count)]

    def ended(length: int) -> list[int]:
        return ids(length - 1) + [eos]

    def cut_off() -> list[int]:
        return ids(SETTINGS["max_completion_length"])

    twin = ended(6)
    return [
        Group(ids(7), [ended(3), cut_off(), ended(1), ended(9)], [1.0, 0.0, 0.25, -0.5]),
        # Equal rewards: no gradient, but its tokens count in the divisor.
        Group(ids(13), [ended(5), ended(2), cut_off(), ended(8)], [1.0, 1.0, 1.0, 1.0]),
        Group(ids(22), [twin, ended(12), twin, cut_off()], [1.0, 0.0, 1.0, 0.5]),
    ]


class RecordingTrainer(GRPOTrainer):
    """Keeps the advantages while they are still in the order of the samples."""

    advantages: torch.Tensor

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        self.advantages = batch["advantages"].clone()
        return batch


class GradientRecorder(TrainerCallback):
    """Keeps the gradients that the optimizer is given, which are clipped already."""

    gradients: dict[str, torch.Tensor]

    def on_pre_optimizer_step(self, *_: Any, model: PreTrainedModel, **__: Any) -> None:
        self.gradients = {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def make_trainer(
    model: PreTrainedModel, groups: list[Group], output_dir: str, *more_rewards: Callable, **changes: Any
) -> RecordingTrainer:
    size = SETTINGS["num_generations"]
    labels = [f"group {index}" for index in range(len(groups))]

    def rollout(prompts: list[str], _: GRPOTrainer) -> dict[str, Any]:
        assert prompts == [label for label in labels for _ in range(size)]
        return {
            "prompt_ids": [group.prompt for group in groups for _ in range(size)],
            "completion_ids": [completion for group in groups for completion in group.completions],
            "logprobs": None,
        }

    def reward(**_: Any) -> list[float]:
        return [value for group in groups for value in group.rewards]

    sizes = {
        "max_steps": changes.get("num_iterations", 1),
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": len(groups),
    }
    config = GRPOConfig(
        output_dir=output_dir,
        shuffle_dataset=False,
        optim="adamw_torch",
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **SETTINGS | sizes | changes,
    )
    return RecordingTrainer(
        model=model,
        processing_class=AutoTokenizer.from_pretrained(MODEL),
        reward_funcs=[reward, *more_rewards],
        rollout_func=rollout,
        train_dataset=Dataset.from_dict({"prompt": labels}),
        args=config,
    )


def after_updates(groups: list[Group], flags: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as output_dir:
        trainer = make_trainer(model, groups, output_dir, num_iterations=UPDATES, **changes)
        trainer.train()
    last = trainer.state.log_history[UPDATES - 1]
    result = {"flags": flags | {"updates": UPDATES}, "loss": last["loss"], "grad_norm": last["grad_norm"]}
    return result | {"final_norm_weight": model.model.norm.weight.tolist()}


def main() -> None:
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    groups = make_groups(model.config.eos_token_id, model.config.vocab_size)
    recorder = GradientRecorder()
    with tempfile.TemporaryDirectory() as output_dir:
        trainer = make_trainer(model, groups, output_dir)
        trainer.add_callback(recorder)
        loss = trainer.train().training_loss
    grad_norm = trainer.state.log_history[0]["grad_norm"]
    assert grad_norm > 2 * SETTINGS["max_grad_norm"], "clipping must be at work"

    advantages = trainer.advantages.view(len(groups), -1).tolist()
    update = {
        "settings": SETTINGS,
        "groups": [vars(group) | {"advantages": row} for group, row in zip(groups, advantages, strict=True)],
        "loss": loss,
        "grad_norm": grad_norm,
        "variants": [after_updates(groups, *variant) for variant in VARIANTS],
    }
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "update.json").write_text(json.dumps(update) + "\n")
    save_file(recorder.gradients, FOLDER / "gradients.safetensors")
    save_file(dict(model.named_parameters()), FOLDER / "weights.safetensors")


if __name__ == "__main__":
    main()
