"""Writes tests/fixtures/trl_losses.json: three steps of TRL's trainers on the llama fixture, in f32.

    python tests/oracles/trl_losses_fixture.py build/rille

A case has Rille's recipe and flags, the name of its rows, each step's metrics under Rille's names, and the final norm's
weight after the last. Every step has all of the rows, in one micro-batch. The trainers are TRL's own, except that GRPO
has the fixed samples of grpo_fixture.py, and distillation on data has the rows' completions in place of generation.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import classifier_fixture
import datasets
import grpo_fixture
import torch
import transformers
import trl
from datasets import Dataset
from grpo_fixture import FIXTURES, MODEL
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PrinterCallback, Trainer
from trl.rewards import get_soft_overlong_punishment
from trl_losses_rows import ROWS
from variant_fixtures import lines_of

STEPS = 3
SEED = 1
LR = 2e-3
TEACHER = "qwen2"  # which is wider than the student
# It writes a newline after each end token, which the model's own template does not.
NEWLINE_TEMPLATE = {"chat-template": "tests/fixtures/sft/chat_template.jinja"}
SETTINGS = {
    "max_steps": STEPS,
    "learning_rate": LR,
    "lr_scheduler_type": "constant",
    "optim": "adamw_torch",
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
# Rille's names of TRL's metrics.
METRICS = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "accuracy": "accuracy",
    "margin": "margin",
    "kl": "kl",
    "rewards/accuracies": "accuracy",
    "rewards/chosen": "chosen_reward",
    "rewards/rejected": "rejected_reward",
    "rewards/margins": "margin",
    "clip_ratio/region_mean": "clip_fraction",
    "cispo_clip_ratio": "clip_fraction",
}


@dataclass
class Case:
    recipe: str
    rows: str | None
    flags: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # the same, in the trainer's config

    @property
    def is_text(self) -> bool:
        return self.rows is not None and isinstance(next(iter(ROWS[self.rows][0].values())), str)


def dpo(rows: str, loss: str, beta: float, sft_weight: float = 0, flags: dict[str, Any] | None = None) -> Case:
    case = Case("dpo", rows, {"loss": loss, "beta": beta} | (flags or {}), {"loss_type": [loss], "beta": beta})
    if sft_weight:
        case.flags["sft-weight"] = sft_weight
        case.settings |= {"loss_type": [loss, "sft"], "loss_weights": [1, sft_weight]}
    return case


def kto(rows: str, desirable: float, undesirable: float, flags: dict[str, Any] | None = None) -> Case:
    own = {"loss": "kto", "beta": 0.2, "desirable-weight": desirable, "undesirable-weight": undesirable}
    settings = {"beta": 0.2, "desirable_weight": desirable, "undesirable_weight": undesirable}
    return Case("dpo", rows, own | (flags or {}), settings)


def distill(rows: str, beta: float, temperature: float = 1.0) -> Case:
    case = Case("distill", rows, {"beta": beta, "temperature": temperature}, {"beta": beta, "temperature": temperature})
    if "completion" in ROWS[rows][0]:
        case.flags["learn-from"] = "data"
    else:
        case.flags |= {"group-size": 1, "top-k": 1, "max-new-tokens": 16}
        case.settings |= {"top_k": 1, "max_completion_length": 16}
    return case


def grpo(flags: dict[str, Any], **settings: Any) -> Case:
    """With two updates a step, so that the one which is logged has ratios to clip."""
    shared = grpo_fixture.SETTINGS
    common = {"updates": 2, "temperature": shared["temperature"], "max-grad-norm": shared["max_grad_norm"]}
    return Case("grpo", None, common | {"max-new-tokens": shared["max_completion_length"]} | flags, settings)


CENTRED = {"center-rewards": 0.05}, {"center_rewards_coefficient": 0.05}
MASKED = {"mask-truncated": True}
CASES = {
    "DPO on text": dpo("text", "sigmoid", 0.1),
    "DPO on messages, to the template's end": dpo("messages", "sigmoid", 0.05, flags=NEWLINE_TEMPLATE),
    "DPO with the SFT term, on text whose prompt is implied": dpo("implied text", "sigmoid", 0.1, 0.5),
    "DPO on one pair": dpo("one pair", "sigmoid", 0.05),
    "IPO on text": dpo("text", "ipo", 0.1),
    "IPO with the SFT term, on messages": dpo("messages", "ipo", 0.25, 2.0, NEWLINE_TEMPLATE),
    "sigmoid_norm on messages whose prompt is implied": dpo("implied messages", "sigmoid_norm", 2.0),
    "sigmoid_norm with the SFT term, on text": dpo("text", "sigmoid_norm", 1.0, 0.1),
    "KTO on labelled text": kto("labelled text", 1.0, 1.0),
    "KTO on labelled messages, with weights": kto("labelled messages", 1.5, 0.7, NEWLINE_TEMPLATE),
    "KTO on pairs": kto("messages", 1.0, 0.5),
    "a reward model on text": Case("reward_model", "text"),
    "a reward model on messages whose prompt is implied": Case("reward_model", "implied messages", NEWLINE_TEMPLATE),
    "a centred reward model on messages": Case("reward_model", "messages", *CENTRED),
    "a centred reward model with margins": Case("reward_model", "text with margins", *CENTRED),
    "a reward model on one pair": Case("reward_model", "one pair"),
    "distillation by reverse KL on samples": distill("message prompts", 1.0),
    "distillation by forward KL on samples": distill("text prompts", 0.0),
    "distillation by JSD on samples, with a temperature": distill("text prompts", 0.5, 1.7),
    "distillation on one sample": distill("one prompt", 1.0),
    "distillation by reverse KL on data, with a temperature": distill("text completions", 1.0, 0.6),
    "distillation by forward KL on data": distill("message completions", 0.0),
    "distillation by an uneven JSD on data": distill("text completions", 0.2),
    "GRPO without truncated samples": grpo(MASKED, mask_truncated_completions=True),
    "GRPO without truncated samples, averaged by sample": grpo(
        MASKED | {"loss": "grpo"}, mask_truncated_completions=True, loss_type="grpo"
    ),
    "GRPO with an entropy bonus": grpo({"entropy-coef": 0.2}, entropy_coef=0.2),
    "Dr. GRPO with an entropy bonus, without truncated samples": grpo(
        MASKED | {"entropy-coef": 0.2, "loss": "dr_grpo"},
        mask_truncated_completions=True,
        entropy_coef=0.2,
        loss_type="dr_grpo",
        scale_rewards="none",
    ),
    "GRPO with an overlong penalty": grpo({"overlong-buffer": 5}),
    "GSPO's clipped share": grpo({"loss": "gspo"}, loss_type="grpo", importance_sampling_level="sequence"),
    "CISPO's clipped share": grpo({"loss": "cispo", "ratio-cap": 1.2}, loss_type="cispo", epsilon_high=1.2),
    # At a rate that gets some tokens right within three steps.
    "SFT's token accuracy": Case("sft", "text completions", {"lr": 0.02}, {"learning_rate": 0.02}),
}


class Distillation(trl.DistillationTrainer):
    """Also logs Rille's metric `kl`, which is the loss at beta 1."""

    def compute_loss(self, model: PreTrainedModel, inputs: dict[str, Any], **options: Any) -> torch.Tensor:
        with torch.no_grad(), patch.object(self, "beta", 1.0):
            self._metrics["train"]["kl"].append(super().compute_loss(model, inputs, **options).item())
        return super().compute_loss(model, inputs, **options)


class DistillationOnData(Distillation):
    """Takes each row's completion, with an end token, as what was generated."""

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        self.rows = inputs
        return super()._generate_and_score_completions(inputs)

    def _generate_single_turn(self, prompt_ids: list[list[int]], *_: Any) -> list[list[int]]:
        completions = []
        for row, prompt in zip(self.rows, prompt_ids, strict=True):
            whole = row["prompt"] + row["completion"]
            if isinstance(whole, str):
                ids = self.processing_class.encode(whole + self.processing_class.eos_token)
            else:
                ids = self.processing_class.apply_chat_template(whole)["input_ids"]
            assert ids[: len(prompt)] == prompt
            completions.append(ids[len(prompt) :])
        return completions


def causal_model(folder: Path = MODEL) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def in_rilles_order(rows: list[dict[str, Any]]) -> datasets.IterableDataset:
    """KTO's KL depends on each row's neighbour. Its trainer shuffles a data set, but not a stream."""
    command = [sys.argv[1], "run", Path(__file__).with_name("row_order.lua"), len(rows), STEPS, SEED]
    order = subprocess.check_output([str(word) for word in command], text=True).split()
    taken = Dataset.from_list([rows[int(index)] for index in order])
    if "chosen" in rows[0]:  # each step becomes its chosen answers, and then its rejected ones
        taken = trl.unpair_preference_dataset(taken, batch_size=len(rows))
    return taken.to_iterable_dataset()


def grpo_trainer(case: Case, output_dir: str) -> Trainer:
    model = causal_model()
    groups = grpo_fixture.make_groups(model.config.eos_token_id, model.config.vocab_size)
    rewards = []
    if "overlong-buffer" in case.flags:
        rewards.append(get_soft_overlong_punishment(case.flags["max-new-tokens"], case.flags["overlong-buffer"]))
    settings = {
        "learning_rate": LR,
        "num_iterations": case.flags["updates"],
        "max_steps": STEPS * case.flags["updates"],
        # TRL takes the mean of each micro-batch's entropy, and of its clipped share, whatever its size.
        "per_device_train_batch_size": sum(len(group.completions) for group in groups),
        "gradient_accumulation_steps": 1,
    }
    return grpo_fixture.make_trainer(model, groups, output_dir, *rewards, **settings | case.settings)


def make_trainer(case: Case, output_dir: str) -> Trainer:
    if case.recipe == "grpo":
        return grpo_trainer(case, output_dir)
    rows, tokenizer = ROWS[case.rows], AutoTokenizer.from_pretrained(MODEL)
    if "chat-template" in case.flags:
        tokenizer.chat_template = Path(case.flags["chat-template"]).read_text()
    settings = SETTINGS | {"output_dir": output_dir, "per_device_train_batch_size": len(rows)} | case.settings
    inputs = {"processing_class": tokenizer, "train_dataset": Dataset.from_list(rows)}
    if case.recipe == "sft":
        return trl.SFTTrainer(causal_model(), args=trl.SFTConfig(**settings), **inputs)
    if case.recipe == "reward_model":
        head = json.loads(classifier_fixture.PATH.read_text())["models"][MODEL.name]["head"]
        model = classifier_fixture.classifier(MODEL.name, head)
        return trl.RewardTrainer(model, args=trl.RewardConfig(**settings), **inputs)
    if case.recipe == "distill":
        kind = DistillationOnData if "learn-from" in case.flags else Distillation
        teacher = causal_model(MODEL.with_name(TEACHER))
        return kind(causal_model(), teacher_model=teacher, args=trl.DistillationConfig(**settings), **inputs)
    if case.flags["loss"] == "kto":
        inputs["train_dataset"] = in_rilles_order(rows)
        settings["per_device_train_batch_size"] *= 2 if "chosen" in rows[0] else 1
        return trl.KTOTrainer(causal_model(), causal_model(), args=trl.KTOConfig(**settings), **inputs)
    return trl.DPOTrainer(causal_model(), causal_model(), args=trl.DPOConfig(**settings), **inputs)


def expected(case: Case) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as output_dir:
        trainer = make_trainer(case, output_dir)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    names = METRICS | ({"mean_token_accuracy": "token_accuracy"} if case.recipe == "sft" else {})
    updates = case.flags.get("updates", 1)
    logs = trainer.state.log_history[updates - 1 : STEPS * updates : updates]
    steps = [{names[key]: float(f"{value:.8g}") for key, value in log.items() if key in names} for log in logs]
    for name in ("kl", "clip_fraction", "token_accuracy"):
        assert name not in steps[0] or any(step[name] > 0 for step in steps), f"{name} is always 0 in {case}"
    if case.rows == "text prompts":
        assert any(log["completions/clipped_ratio"] < 1 for log in logs), "no sample reaches an end token"
    flags = {"lr": LR, "seed": SEED} | ({"chat": "off"} if case.is_text else {}) | case.flags
    weight = [round(value, 7) for value in trainer.model.model.norm.weight.tolist()]
    result = {"recipe": case.recipe, "flags": flags, "steps": steps, "final_norm_weight": weight}
    return result | ({"rows": case.rows} if case.rows else {})


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    cases = {name: expected(case) for name, case in CASES.items()}
    text = f'{{"teacher": "{TEACHER}", "rows": {lines_of(ROWS)}, "cases": {lines_of(cases)}}}\n'
    (FIXTURES / "trl_losses.json").write_text(text)


if __name__ == "__main__":
    main()
