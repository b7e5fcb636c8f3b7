"""Compares Rille's image models with those of diffusers and transformers in f32, also at sizes too large for fixtures.

It also has those libraries load what Rille saves. It fails above 1e-3, and takes about 12 GB of memory.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from flux_fixtures import FLUX_VAE, FOLDER, ROOT, TRANSFORMER, VAE, scrambled, transformer_case
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

TOLERANCE = 1e-3
INPUTS = ["latents", "text", "pooled", "timestep", "image_ids", "text_ids", "guidance"]
OPENING = """
local folder = arg[1]
local case, results = rille.safetensors.load(folder .. "/case.safetensors"), {}
local model = rille.models.load(arg[2] or folder .. "/model", { dtype = "f32" })
local inputs = { latents = case.latents, text = case.text, pooled = case.pooled, timestep = case.timestep }
inputs.image_ids, inputs.text_ids, inputs.guidance = case.image_ids, case.text_ids, case.guidance
"""
CLOSING = 'rille.safetensors.save(folder .. "/results.safetensors", results)'
FORWARD_AND_BACKWARD = """
results.velocity = model:forward(inputs)
results.velocity:backward(case.weights)
for name, weight in model:parameters() do results["grad." .. name] = weight:grad() end
"""


class Comparison:
    def __init__(self, rille: str, folder: Path) -> None:
        self.rille, self.folder, self.has_failed = rille, folder, False

    def in_rille(self, code: str, case: dict[str, torch.Tensor], *model: str) -> dict[str, torch.Tensor]:
        save_file({name: each for name, each in case.items() if "grad." not in name}, self.folder / "case.safetensors")
        (self.folder / "script.lua").write_text(OPENING + code + "\n" + CLOSING)
        subprocess.run([self.rille, "run", self.folder / "script.lua", self.folder, *model], check=True)
        return load_file(self.folder / "results.safetensors")

    def report(self, what: str, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        gap = torch.stack([(ours - theirs).abs().max() for ours, theirs in pairs]).max().item()
        print(f"{what}: {gap:.1e}", flush=True)
        self.has_failed |= not gap <= TOLERANCE

    def transformer(self, what: str, config: dict, samples: int, tokens: tuple[int, int]) -> None:
        model = scrambled(FluxTransformer2DModel(**config))
        model.save_pretrained(self.folder / "model")
        case = transformer_case(model, samples, tokens)
        del model
        results = self.in_rille(FORWARD_AND_BACKWARD, case)
        self.report(f"{what}, output", [(results.pop("velocity"), case["velocity"])])
        self.report(f"{what}, {len(results)} gradients", [(grad, case[name]) for name, grad in results.items()])

    def decoder(self, what: str, config: dict, side: int) -> None:
        vae, z = scrambled(AutoencoderKL(**config)), torch.randn(1, config["latent_channels"], side, side + 2)
        vae.save_pretrained(self.folder / "model")
        code = 'results.decoded = model:decode(case.z) model:save(folder .. "/saved_vae", { shard_bytes = 1e8 })'
        decoded = self.in_rille(code, {"z": z})["decoded"]
        with torch.no_grad():
            self.report(what, [(decoded, vae.decode(z).sample)])
        saved = AutoencoderKL.from_pretrained(self.folder / "saved_vae").state_dict()
        self.report(f"{what}, saved and loaded", [(saved[name], weight) for name, weight in vae.state_dict().items()])

    @torch.no_grad()
    def saved(self) -> None:
        case = load_file(FOLDER / "transformer.safetensors")
        code = """
            model:add_lora({ rank = 3, alpha = 5 })
            model:forward(inputs):backward(case.weights)
            rille.optim.adamw(model, { lr = 0.05 }):step()
            results.velocity = model:forward(inputs)
            model:save(folder .. "/merged", { shard_bytes = 1e5 })
            model:save_adapter(folder .. "/adapter")"""
        velocity, inputs = self.in_rille(code, case, str(FOLDER))["velocity"], [case[name] for name in INPUTS]
        print(f"An update of LoRA moves the output by {(velocity - case['velocity']).abs().max():.1e}")
        merged = FluxTransformer2DModel.from_pretrained(self.folder / "merged")
        self.report("Merged and saved in shards", [(velocity, merged(*inputs).sample)])
        pipeline = tiny_pipeline()
        pipeline.load_lora_weights(self.folder / "adapter")
        self.report("Through load_lora_weights", [(velocity, pipeline.transformer(*inputs).sample)])

    @torch.no_grad()
    def exported_prompts(self) -> None:
        """From text to a picture: the example script and an evaluation, against the pipeline itself."""
        pipeline, folder = tiny_pipeline(), self.folder
        pipeline.save_pretrained(folder / "pipeline")
        (folder / "words.txt").write_text("a red fox\n")
        script = [
            sys.executable,
            ROOT / "examples/flux/export_prompts.py",
            "--tokens=5",
            "--model",
            folder / "pipeline",
        ]
        subprocess.run([*script, folder / "words.txt", folder / "prompts"], check=True)
        files = [
            "--model",
            folder / "pipeline",
            "--data",
            folder / "prompts/words.jsonl",
            "--embeddings",
            folder / "prompts",
        ]
        flags = ["--steps=0", "--dtype=f32", "--height=12", "--width=20", "--sampling-steps=4", "--shift=1"]
        subprocess.run([self.rille, "run", "flow_grpo", *files, *flags, "--out", folder / "run"], check=True)
        stream = 'require("rille.tasks.flow.streams").of_noise(0, 1)'
        code = "results.noise = rille.randn({ 1, 15, 8 }, { seed = 1, stream = " + stream + " })"
        noise = self.in_rille(code, {}, str(FOLDER))["noise"]
        stored = load_file(folder / "prompts/embeddings-00001.safetensors")
        embeddings = {name.split("/")[0]: tensor[None].float() for name, tensor in stored.items()}
        picture = pipeline(**embeddings, height=12, width=20, num_inference_steps=4, latents=noise).images[0]
        tile = Image.open(folder / "run/grids/step-0.png").crop((2, 2, 22, 14))
        levels = max(abs(ours - theirs) for ours, theirs in zip(tile.tobytes(), picture.tobytes(), strict=True))
        print(f"An evaluation's picture and FluxPipeline's differ by {levels} of 255 levels at most")
        self.has_failed |= levels > 1

    @torch.no_grad()
    def classifier(self, name: str) -> None:
        pictures = torch.randint(256, (1, 224, 224, 3), dtype=torch.uint8)
        code = 'results.logits = model:logits(case.pictures) model:save(folder .. "/vit")'
        logits = self.in_rille(code, {"pictures": pictures}, name)["logits"]
        for what, source in {name: name, "The same, saved and loaded": self.folder / "vit"}.items():
            inputs = transformers.ViTImageProcessorPil.from_pretrained(source)(pictures[0].numpy(), return_tensors="pt")
            self.report(
                what, [(logits, transformers.ViTForImageClassification.from_pretrained(source)(**inputs).logits)]
            )


def tiny_pipeline() -> FluxPipeline:
    """The fixture, with random text encoders."""
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["?", "a", "red", "fox"])}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", model_max_length=7)
    clip = transformers.CLIPTextConfig(vocab_size=4, hidden_size=6, num_attention_heads=2, num_hidden_layers=1)
    t5 = transformers.T5Config(vocab_size=4, d_model=10, d_ff=8, num_layers=1)
    return FluxPipeline(
        FlowMatchEulerDiscreteScheduler(),
        AutoencoderKL.from_pretrained(FOLDER / "vae"),
        transformers.CLIPTextModel(clip),
        tokenizer,
        transformers.T5EncoderModel(t5),
        tokenizer,
        FluxTransformer2DModel.from_pretrained(FOLDER / "transformer").float(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rille", default="build/rille")
    parser.add_argument("--classifier", default="google/vit-base-patch16-224", help="a hub name or a folder")
    options = parser.parse_args()
    torch.manual_seed(2)
    with tempfile.TemporaryDirectory() as folder:
        compare = Comparison(options.rille, Path(folder))
        compare.transformer("Tiny", TRANSFORMER, 2, (9, 4))
        others = {"guidance_embeds": False, "num_layers": 0, "out_channels": 5, "axes_dims_rope": (0, 6, 6)}
        compare.transformer("Tiny, single blocks only, no guidance", TRANSFORMER | others, 1, (70, 1))
        compare.decoder("Tiny decoder", VAE | {"mid_block_add_attention": False, "layers_per_block": 2}, 3)
        compare.saved()
        compare.exported_prompts()
        compare.classifier(options.classifier)
        compare.decoder("FLUX.1's decoder", FLUX_VAE, 6)
        wide = {"num_layers": 1, "num_single_layers": 1, "guidance_embeds": True}
        compare.transformer("FLUX.1's width, one block of each kind", wide, 1, (48, 16))
    sys.exit("A gap is too large" if compare.has_failed else 0)


if __name__ == "__main__":
    main()
