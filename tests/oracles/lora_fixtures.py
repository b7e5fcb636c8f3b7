"""Writes tests/fixtures/adapters: random PEFT adapters for the tiny models, and what PEFT computes with them."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from model_fixtures import FOLDER as MODELS
from model_fixtures import TEMPERATURE
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

FOLDER = MODELS.parent / "adapters"
# By folder: the model, and the adapter. No scale is a power of two, and one rank is odd.
ADAPTERS = {
    "llama": ("llama", LoraConfig(r=4, lora_alpha=6, target_modules="all-linear")),
    "gpt2": ("gpt2", LoraConfig(r=3, lora_alpha=5, target_modules="all-linear", fan_in_fan_out=True)),
    "qwen2-subset": (
        "qwen2",
        LoraConfig(r=2, lora_alpha=3, target_modules=["v_proj", "down_proj"], layers_to_transform=[1], use_rslora=True),
    ),
    "qwen3-patterns": (
        "qwen3",
        LoraConfig(
            r=2,
            lora_alpha=3,
            target_modules=["q_proj", "up_proj"],
            rank_pattern={"^model.layers.0.mlp.up_proj": 5, "proj": 7, "q_proj": 3},
            alpha_pattern={r"1\.self_attn.q_proj": 7},
            use_rslora=True,
        ),
    ),
    # PEFT doubles the rank of the experts' fused matrices, and adapts the router.
    "qwen3_moe": ("qwen3_moe", LoraConfig(r=2, lora_alpha=5, target_modules="all-linear")),
    # With the projection that makes each layer's own input, outside the blocks.
    "gemma4-all": (
        "gemma4",
        LoraConfig(r=1, lora_alpha=3, target_modules="all-linear", exclude_modules=".*(vision|audio).*"),
    ),
}


def gradient(name: str, values: torch.Tensor, model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """PEFT keeps the matrices of all experts side by side, and Rille as a stack."""
    if ".experts." in name:
        name = name.replace("experts.lora", "experts.down_proj.lora").replace("base_layer", "gate_up_proj")
        count = model.config.num_experts
        is_a = "lora_A" in name
        values = values.unflatten(0, (count, -1)) if is_a else values.unflatten(1, (-1, count)).permute(2, 0, 1)
    return {"grad." + name: values.contiguous()}


def write_fixture(folder: Path, base: str, config: LoraConfig) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODELS / base, dtype=torch.float32, attn_implementation="eager"
    )
    model = get_peft_model(model, config).eval()
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for parameter in trained.values():
        torch.nn.init.normal_(parameter, std=0.15)
    shutil.rmtree(folder, ignore_errors=True)
    config.base_model_name_or_path = f"tests/fixtures/models/{base}"
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()

    sequences = [torch.tensor(ids) for ids in json.loads((MODELS / base / "expected.json").read_text())["sequences"]]
    logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in sequences])
    targets = torch.cat([ids[1:] for ids in sequences])
    logprobs = (logits / TEMPERATURE).log_softmax(-1).gather(-1, targets[:, None])[:, 0]
    weights = torch.randn_like(logprobs)
    (logprobs * weights).sum().backward()
    expected = {"logprobs": logprobs.detach(), "weights": weights}
    for name, parameter in trained.items():
        expected |= gradient(name.removeprefix("base_model.model.").replace(".default", ""), parameter.grad, model)
    save_file(expected, folder / "expected.safetensors")


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    for seed, (name, (base, config)) in enumerate(ADAPTERS.items()):
        torch.manual_seed(seed)
        write_fixture(FOLDER / name, base, config)


if __name__ == "__main__":
    main()
