"""Writes tests/fixtures/real_models.json: transformers' token ids and f32 log-probs for two published models."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

PATH = Path(__file__).resolve().parents[1] / "fixtures" / "real_models.json"
REVISIONS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "openai-community/gpt2": "607a30d783dfa663caf39e06633721c8d4cfcd7e",
}
# Long enough to cross several tiles of attention, and to show an error in positions.
LONG_TEXT = """\
A rille is a long, narrow groove in the surface of the Moon. Some wind about like rivers, and are thought to be \
channels that lava cut, or tubes whose roofs have fallen in. Others run straight for hundreds of kilometres, where the \
crust was pulled apart and a strip of it sank between two faults. A third kind curves gently along the edges of the \
dark plains, which sagged under their own weight as they cooled.

In the summer of 1971, the crew of Apollo 15 landed beside Hadley Rille, at the foot of the Apennine mountains. They \
drove to its rim, looked across more than a kilometre of empty space, and photographed layers of basalt in the far \
wall. "How deep is it?" a child might ask. About 300 metres, in places; that's nearly the height of the Eiffel Tower.

You don't need a spacecraft to see one. A small telescope will do, if the air is steady and the Sun stands low over \
that part of the Moon, so that the floor lies in shadow. Wait for the evening after first quarter, let the instrument \
cool for half an hour, and begin with a low magnification. Then follow the line between day and night slowly from \
north to south. What looked at first like a hair on the lens will turn out to be a valley, older than any on Earth, \
in which nothing has moved for three billion years but the dust that small meteorites throw up."""
TEXTS = [
    "The capital of France is Paris.",
    "Mara buys 3 boxes of 12 pencils and gives away 7. How many are left? 3 * 12 - 7 = 29, so 29 are left.",
    "def mean(values):\n    return sum(values) / len(values)\n",
    "Über den Wolken ist es kühl. Où est le café? Луна светит ярко. 今夜は月がきれいです。🌙",
    LONG_TEXT,
]


def score(name: str, revision: str) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
    model = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=torch.float32).eval()
    cases = []
    for ids in tokenizer(TEXTS).input_ids:
        tokens = torch.tensor(ids)
        with torch.no_grad():
            logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(-1, tokens[1:, None])[:, 0]
        cases.append({"ids": ids, "logprobs": [round(value, 6) for value in logprobs.tolist()]})
    return {"name": name, "revision": revision, "cases": cases}


def main() -> None:
    models = [score(name, revision) for name, revision in REVISIONS.items()]
    fixture = {"transformers": transformers.__version__, "texts": TEXTS, "models": models}
    PATH.write_text(json.dumps(fixture, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
