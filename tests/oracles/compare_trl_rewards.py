"""Runs examples/trl in Rille, and has that example's GRPOTrainer score the same samples.

    python tests/oracles/compare_trl_rewards.py --rille build/rille [--steps 2]

Only TRL's sampling is replaced, by the tokens that Rille drew. TRL reads the Parquet file, applies the chat template,
decodes, calls the rewards and computes the advantages.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/trl"


def run_rille(rille: Path, steps: int) -> list[dict]:
    rewards = [f"--reward={EXAMPLE}/rewards.py:{name}" for name in ("correct", "brief")]
    flags = f"--data train.parquet --reward-weights 1,0.2 --batch-size 4 --steps {steps} --out run"
    environment = os.environ | {"RILLE_PYTHON": sys.executable}
    subprocess.run([rille, "run", "grpo", *rewards, *flags.split()], check=True, env=environment)
    return [json.loads(line) for line in Path("run/samples.jsonl").read_text().splitlines()]


def compare(samples: list[dict]) -> bool:
    sys.path.insert(0, str(EXAMPLE))
    from train import trainer

    calculate, rewards, advantages, prompts = trainer._calculate_rewards, [], [], []
    trainer._calculate_rewards = lambda *arguments: rewards.append(calculate(*arguments)) or rewards[-1]
    trainer.model.train()
    for step in sorted({sample["step"] for sample in samples}):
        own = [sample for sample in samples if sample["step"] == step]

        def generate(prompt_ids: list, *_: object, own: list[dict] = own, **__: object) -> tuple:
            prompts.extend(trainer.processing_class.batch_decode(prompt_ids))
            return [sample["tokens"] for sample in own], None, None

        trainer._generate_single_turn = generate
        rows = [trainer.train_dataset[int(sample["place"].rsplit(":")[-1].split()[-1]) - 1] for sample in own]
        advantages.append(trainer._generate_and_score_completions(rows)["advantages"])

    ours = torch.tensor([[sample["rewards"][name] for name in trainer.reward_func_names] for sample in samples])
    same = int((ours == torch.cat(rewards)).all(dim=1).sum())
    same_prompts = sum(sample["prompt"] == text for sample, text in zip(samples, prompts, strict=True))
    gap = float((torch.tensor([sample["advantage"] for sample in samples]) - torch.cat(advantages)).abs().max())
    print(f"Of {len(samples)} samples, {same_prompts} have TRL's prompt and {same} TRL's rewards.")
    print(f"{int(ours[:, 0].sum())} are correct. Advantages differ by at most {gap:.1e}.")
    return same == same_prompts == len(samples) and gap < 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rille", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    rille = options.rille.resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        subprocess.run([sys.executable, EXAMPLE / "write_data.py"], check=True)
        sys.exit(0 if compare(run_rille(rille, options.steps)) else 1)


if __name__ == "__main__":
    main()
