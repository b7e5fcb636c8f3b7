"""Rows of random words for `sft`, `dpo` and `distill`, in TRL's layouts."""

import random
import re
from pathlib import Path

from process import Record
from tokenizers import Tokenizer
from workload import Rows

ANSWER_COLUMNS = {"sft": ["completion"], "dpo": ["chosen", "rejected"], "distill": []}


def words_of(model: Path) -> list[str]:
    """Those that are one token with the space before them, so that a text has as many tokens as words."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    texts = (tokenizer.decode([token]) for token in range(tokenizer.get_vocab_size()))
    words = (text for text in texts if re.fullmatch(" [a-z]+", text))
    return [word for word in words if len(tokenizer.encode(word, add_special_tokens=False)) == 1]


def make(model: Path, recipe: str, workload: Rows) -> list[Record]:
    """They are sorted by length, which spares TRL's micro-batches the most padding."""
    words, generator = words_of(model), random.Random(0)

    def text(tokens: int) -> str:
        return "".join(generator.choices(words, k=tokens))

    def texts(shortest: int, longest: int) -> list[str]:
        lengths = [shortest + (longest - shortest) * index // (workload.count - 1) for index in range(workload.count)]
        return [text(length) for length in generator.sample(lengths, len(lengths))]

    def as_messages(row: dict[str, str]) -> Record:
        answers = {name: [{"role": "assistant", "content": row[name]}] for name in ANSWER_COLUMNS[recipe]}
        return {"prompt": [system, {"role": "user", "content": row["prompt"]}]} | answers

    def padded_length(row: dict[str, str]) -> int:
        return row["prompt"].count(" ") + max((row[name].count(" ") for name in ANSWER_COLUMNS[recipe]), default=0)

    system = {"role": "system", "content": text(workload.system_tokens)}
    columns = {"prompt": texts(*workload.prompt_tokens)}
    for name in ANSWER_COLUMNS[recipe]:
        columns[name] = texts(*(tokens - 1 for tokens in workload.answer_tokens))
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    rows.sort(key=padded_length)
    return [as_messages(row) for row in rows] if workload.system_tokens else rows
