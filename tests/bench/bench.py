"""What compare.py and growth.py share: their options, their inputs, and runs of Rille's recipe."""

import argparse
import json
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from flow_workloads import FlowWorkload
from process import Process, Record, output_of
from workload import STEP, Rows, Workload

HERE = Path(__file__).parent


def option_parser(description: str, names: Iterable[str]) -> argparse.ArgumentParser:
    names = list(names)

    def chosen(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in names]:
            raise argparse.ArgumentTypeError(f'no measurement named "{unknown[0]}"; there are {", ".join(names)}')
        return text.split(",")

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", type=chosen, default=names, metavar="NAME,...", help=f"of {', '.join(names)}")
    parser.add_argument("--rille", default="build/rille", help="the command (default: %(default)s)")
    parser.add_argument("--rille-args", type=shlex.split, default=[], help="for the recipe: --rille-args='--recompute'")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--threads", type=positive, default=2, help="of every process (default: %(default)s)")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


@dataclass
class Run:
    steps: list[Record]  # the lines of metrics.jsonl
    peak_bytes: int
    seconds_to_last_step: float  # from spawning the process to that step's start


@dataclass(frozen=True)
class Launch:
    ranks: int = 1
    recipe: str | Path = "grpo"


ONE_RANK = Launch()


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder

    @cached_property
    def model(self) -> Path:
        """Found on first use, since some rows need none."""
        return Path(output_of(self.script("find_model.lua", self.options.model)))

    @cached_property
    def teacher(self) -> Path:
        return Path(output_of(self.script("find_model.lua", self.options.teacher)))

    @cached_property
    def config(self) -> Record:
        return json.loads((self.model / "config.json").read_text(encoding="utf-8"))

    def script(self, name: str, *arguments: Any) -> list[Any]:
        return [self.options.rille, "run", HERE / name, *arguments]

    def random_model(self, name: str, config: Record) -> Path:
        """With this model's tokenizer, which may have fewer ids than the config's vocabulary."""
        model = self.folder / name
        model.mkdir()
        (model / "config.json").write_text(json.dumps(config), encoding="utf-8")
        output_of(self.script("write_random_weights.lua", model))
        output_of([self.options.rille, "-e", "rille.tokenizer.load(arg[1]):save(arg[2])", self.model, model])
        return model

    def isa(self, variables: dict[str, str] | None = None) -> str:
        return output_of([self.options.rille, "-e", "print(rille.isa())"], variables)

    def prompts(self, count: int, shortest: int = STEP.prompt_tokens, longest: int = STEP.prompt_tokens) -> Path:
        path = self.folder / f"prompts-{count}-{shortest}-{longest}.jsonl"
        if not path.exists():
            output_of(self.script("write_prompts.lua", self.model, path, count, shortest, longest))
        return path

    def write_rows(self, rows: list[Record]) -> Path:
        path = self.folder / f"rows-{len(rows)}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return path

    def recipe(
        self,
        flags: dict[str, Any],
        variables: dict[str, str] | None = None,
        after_step: Callable[[int], None] | None = None,
        launch: Launch = ONE_RANK,
    ) -> Run:
        """Runs GRPO, or the recipe of `launch`. `after_step` is given the process's id whenever it reports a step."""
        out = self.folder / "run"
        flags = {
            "model": self.model,
            "reward": HERE / "alternating_reward.lua",
            "out": out,
            "chat": "off",
            "threads": self.options.threads,
            "save-every": 0,
        } | flags
        given = {key: value for key, value in flags.items() if value is not None}
        words = [f"--{key}" if value is True else f"--{key}={value}" for key, value in given.items()]
        command = [self.options.rille, "run", "-n", launch.ranks, launch.recipe, *words, *self.options.rille_args]
        with Process(command, variables) as process:
            for line in process.lines():
                if after_step and line.startswith("step "):
                    after_step(process.child.pid)
                elif not line.startswith(("step ", "The run is in")):
                    print(line, end="", file=sys.stderr)
        log = out / "metrics.jsonl"
        steps = [json.loads(line) for line in log.read_text(encoding="utf-8").splitlines()]
        # A step's line is written as the step ends.
        last_step_began = log.stat().st_mtime - steps[-1]["time_step"]
        shutil.rmtree(out)
        if any(step.get("logprob_mismatch", 0) != 0 or not step["updated"] for step in steps):
            sys.exit("a step of Rille's was off-policy, or updated nothing")
        return Run(steps, process.peak_bytes, last_step_began - process.spawned_at)

    def train(
        self,
        workload: Workload = STEP,
        steps: int = 2,
        flags: dict[str, Any] | None = None,
        variables: dict[str, str] | None = None,
        launch: Launch = ONE_RANK,
    ) -> Run:
        """Runs a workload, and checks that all of it was trained on."""
        sizes = {
            "data": self.prompts(workload.prompts * steps, workload.prompt_tokens, workload.prompt_tokens),
            "batch-size": workload.prompts,
            "group-size": workload.group_size,
            "max-prompt-tokens": workload.prompt_tokens,
            "max-new-tokens": workload.new_tokens,
            "ignore-eos": True,
            "steps": steps,
        }
        run = self.recipe(sizes | (flags or {}), variables, launch=launch)
        if any(step["trained_tokens"] != workload.samples * workload.new_tokens for step in run.steps):
            sys.exit(f"Rille did not train on every token of {workload}")
        return run

    def train_on_rows(self, recipe: str, workload: Rows, rows: list[Record], steps: int) -> Run:
        """Runs `sft`, `dpo` or `distill`, with all of the rows in every step."""
        flags = {
            "data": self.write_rows(rows),
            "batch-size": len(rows),
            "chat": "on" if workload.system_tokens else "off",
            "reward": None,
            "steps": steps,
        }
        if recipe == "distill":
            flags |= {"teacher": self.teacher, "beta": 1, "temperature": 1, "group-size": 1}
            flags |= {"max-new-tokens": workload.new_tokens, "ignore-eos": True}
        return self.recipe(flags, launch=Launch(recipe=recipe))

    def flow(self, folder: Path, workload: FlowWorkload, dtype: str) -> Record:
        """The metrics of flow_grpo's first warm step, on the files that the peer has written."""
        out = self.folder / "run"
        flags = workload.options | {
            "model": folder / "transformer",
            "vae": folder / "vae" if workload.vae else "none",
            "data": folder / "prompts.jsonl",
            "embeddings": folder / "embeddings.safetensors",
            "dtype": dtype,
            "steps": workload.warm_steps + 1,
            "threads": self.options.threads,
            "out": out,
        }
        words = [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]
        output_of([self.options.rille, "run", "flow_grpo", "--save-every=0", "--eval-every=0", *words])
        step = json.loads((out / "metrics.jsonl").read_text(encoding="utf-8").splitlines()[-1])
        shutil.rmtree(out)
        if step["logprob_mismatch"] != 0 or not step["grad_norm"]:
            sys.exit("a step of Rille's was off-policy, or had no gradient")
        return step

    def cartpole(self, seed: int) -> Record:
        """Times `rille run ppo_control` from start to exit, and checks that it ends with CartPole solved."""
        out, start = self.folder / "run", time.perf_counter()
        output_of([self.options.rille, "run", "ppo_control", "--env", "CartPole-v1", "--seed", seed, "--out", out])
        seconds = time.perf_counter() - start
        lines = map(json.loads, (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
        last = [line for line in lines if "env_steps" in line][-1]
        shutil.rmtree(out)
        if last["episodes"] < 100 or last["episode_return"] < 475:
            sys.exit(f"Rille's CartPole run with seed {seed} ended at a return of {last['episode_return']}")
        return {"seconds": seconds, "steps": last["env_steps"]}

    def describe(self) -> str:
        lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
        cpu = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
        # A virtual machine often hides the name, but not the family.
        name = (
            f"{cpu['model name']} (family {cpu['cpu family']}, model {cpu['model']})" if "model" in cpu else "unnamed"
        )
        version = output_of([self.options.rille, "-e", "print(rille.version)"])
        rille = f"Rille {version} on {self.isa()} {shlex.join(self.options.rille_args)}".strip()
        return f"Processor: {name}, {self.options.threads} threads. Model: {self.options.model}. {rille}."
