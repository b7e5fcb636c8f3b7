"""Has PEFT and TRL write adapters for a model, and compares each folder, loaded by its name, in Rille and transformers.

Rille then trains each adapter on for two steps, and the result is compared again. Fails above 1e-3 in f32.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from compare_adapter import score
from compare_model import TEXTS, TOLERANCE
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

CHAT = [{"role": "user", "content": "Say yes."}, {"role": "assistant", "content": "Yes."}]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
IN_RILLE = """
local model = rille.models.load(arg[1], { dtype = "f32" })
local logprobs = rille.no_grad(model.logprobs, model, rille.json.decode(arg[2]))
print(rille.json.encode({ logprobs:totable(), rille.tokenizer.load(arg[1]):chat(rille.json.decode(arg[3])) }))
"""


def write_with_peft(base: str, folder: Path, dtype: torch.dtype, config: LoraConfig) -> None:
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=dtype), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.02)
    model.save_pretrained(folder)


def write_with_trl(base: str, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = TEMPLATE
    config = SFTConfig(
        str(folder), max_steps=2, learning_rate=2e-3, use_cpu=True, bf16=False, report_to=[], save_strategy="no"
    )
    data = Dataset.from_list([{"messages": CHAT}] * 2)
    adapter = LoraConfig(r=4, task_type="CAUSAL_LM")
    trainer = SFTTrainer(base, config, train_dataset=data, processing_class=tokenizer, peft_config=adapter)
    trainer.train()
    trainer.save_model()


def write_folders(base: str, root: Path) -> list[Path]:
    subset, trl, beside = root / "rslora-subset", root / "trl", root / "beside-a-model"
    config = LoraConfig(r=3, lora_alpha=5, target_modules=["v_proj", "up_proj"], use_rslora=True, task_type="CAUSAL_LM")
    write_with_peft(base, subset, torch.bfloat16, config)
    write_with_trl(base, trl)
    # Weights other than those of the base that the adapter names, to show which of the two count.
    other = AutoModelForCausalLM.from_pretrained(base)
    other.model.norm.weight.data *= 0.5
    other.save_pretrained(beside)
    AutoTokenizer.from_pretrained(base).save_pretrained(beside)
    shutil.copytree(subset, beside, dirs_exist_ok=True)
    return [subset, trl, beside]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rille", default="build/rille")
    parser.add_argument("model", help="a Llama with a chat template: a hub name, or a folder's absolute path")
    options = parser.parse_args()
    torch.manual_seed(0)
    sequences = [ids[:48] for ids in AutoTokenizer.from_pretrained(options.model)(TEXTS).input_ids]

    def agrees(folder: Path, label: str) -> bool:
        command = [options.rille, "-e", IN_RILLE, str(folder), json.dumps(sequences), json.dumps(CHAT)]
        ours, chat = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        gap = (score(model, sequences) - torch.tensor(ours)).abs().max().item()
        model.disable_adapters()
        moved = (score(model, sequences) - torch.tensor(ours)).abs().max().item()
        tokenizer = AutoTokenizer.from_pretrained(folder if (folder / "tokenizer.json").exists() else options.model)
        is_same_chat = chat == tokenizer.apply_chat_template(CHAT, tokenize=False)
        print(f"{label}: the largest gap is {gap:.1e}, and {moved:.1e} without the adapter; same chat: {is_same_chat}")
        return gap <= TOLERANCE and is_same_chat

    results = []
    with tempfile.TemporaryDirectory() as root:
        data = Path(root, "chats.jsonl")
        data.write_text(json.dumps({"messages": CHAT}) + "\n")
        for folder in write_folders(options.model, Path(root)):
            out = Path(root, "run-" + folder.name)
            flags = ["--model", folder, "--data", data, "--out", out, "--steps", "2", "--batch-size", "1"]
            subprocess.run([options.rille, "run", "sft", *flags], check=True, stdout=subprocess.DEVNULL)
            results += [agrees(folder, folder.name), agrees(out / "final/adapter", folder.name + ", trained on")]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
