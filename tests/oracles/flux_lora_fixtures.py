"""Writes tests/fixtures/flux_loras: LoRAs that diffusers saved for the tiny FLUX of flux_fixtures.py.

expected.safetensors holds, by folder, the velocity after diffusers has loaded that folder again, for the inputs in
tests/fixtures/flux/transformer.safetensors. It runs build/rille, to check that diffusers also loads what Rille makes of
each.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
from diffusers import FluxPipeline, FluxTransformer2DModel
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]
BASE, FOLDER = ROOT / "tests/fixtures/flux", ROOT / "tests/fixtures/flux_loras"
FILE = "pytorch_lora_weights.safetensors"
INPUTS = ["latents", "text", "pooled", "timestep", "image_ids", "text_ids", "guidance"]
LAYERS = ["transformer_blocks.0.attn.to_q", "1.attn.to_k", "0.attn.to_out.0", "1.norm1.linear", "0.proj_out"]
PATTERNS = {"rank_pattern": {"to_k": 3}, "alpha_pattern": {"to_k": 1, "^transformer_blocks.0.attn.to_q": 7}}
RESAVE = "local m = rille.models.load(arg[1], { dtype = 'f32' }) m:load_adapter(arg[2]) m:save_adapter(arg[3])"


def base() -> FluxTransformer2DModel:
    return FluxTransformer2DModel.from_pretrained(BASE / "transformer", torch_dtype=torch.float32)


def adapted(**settings: object) -> FluxTransformer2DModel:
    model = base()
    model.add_adapter(LoraConfig(r=2, lora_alpha=5, target_modules=LAYERS, init_lora_weights="gaussian", **settings))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data = torch.randn_like(weight) * 0.1
    return model


def velocity(folder: Path | None, is_bare: bool = False) -> torch.Tensor:
    model = base()
    if is_bare:
        model.load_lora_adapter(folder, prefix=None, weight_name=FILE)
    elif folder:
        absent = dict.fromkeys(["scheduler", "vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
        FluxPipeline(transformer=model, **absent).load_lora_weights(folder, weight_name=FILE)
    case = load_file(BASE / "transformer.safetensors")
    with torch.no_grad():
        return model(*[case[name] for name in INPUTS]).sample.contiguous()


def main() -> None:
    torch.manual_seed(1)
    shutil.rmtree(FOLDER, ignore_errors=True)
    model = adapted(**PATTERNS)
    layers = get_peft_model_state_dict(model)
    FluxPipeline.save_lora_weights(FOLDER / "plain", {name: weight.half() for name, weight in layers.items()})
    metadata = model.peft_config["default"].to_dict()
    FluxPipeline.save_lora_weights(FOLDER / "metadata", layers, transformer_lora_adapter_metadata=metadata)
    adapted(use_rslora=True).bfloat16().save_lora_adapter(FOLDER / "bare")
    expected = {name: velocity(FOLDER / name, name == "bare") for name in ("plain", "metadata", "bare")}
    save_file(expected, FOLDER / "expected.safetensors")
    for name, wanted in expected.items():
        assert (wanted - velocity(None)).abs().max() > 0.05, name
        with tempfile.TemporaryDirectory() as again:
            subprocess.run([ROOT / "build/rille", "-e", RESAVE, BASE, FOLDER / name, again], check=True)
            torch.testing.assert_close(velocity(Path(again)), wanted, atol=1e-5, rtol=0)


if __name__ == "__main__":
    main()
