"""The data sets of trl_losses_fixture.py, in TRL's layouts. Most have five rows, which two ranks share unevenly."""

from conversations import Json, say

# The last pair reverses the first, so that no model is right on all. Where the third's prompt is implied, it ends
# within a token. No given prompt does, since there Rille differs from TRL on purpose.
PAIRS = [
    ("The tide is", " high at noon", " low"),
    ("1 + 1 =", " 2", " eleven, in the other base"),
    ("Name the", " ant in this line", " animal"),
    ("Another line\n", "in this answer\nare two", "in this one, 潮"),
    ("The tide is", " low", " high at noon"),
]
HISTORIES = [
    [say("user", "When is the tide?")],
    [say("system", "Be brief."), say("user", "1 + 1?")],
    [say("user", "Hello"), say("assistant", "Hi there"), say("user", "Name the ant.")],
    [say("system", "Be brief."), say("user", "Write another line.")],
    [say("user", "When is the tide?")],
]
# The model's greedy answer to the last ends early.
PROMPTS = ["The tide is", "1 + 1 =", "Name the ant:", "So", "The default task"]
MARGINS = [0.5, 2.0, 0.0, 1.25, 0.25]
LABELS = [True, True, False, True, False]

TEXT = [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in PAIRS]
MESSAGES = [
    {"prompt": history, "chosen": [say("assistant", chosen.strip())], "rejected": [say("assistant", rejected.strip())]}
    for history, (_, chosen, rejected) in zip(HISTORIES, PAIRS, strict=True)
]


def implied(rows: list[Json]) -> list[Json]:
    return [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows]


def completions(rows: list[Json]) -> list[Json]:
    return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]


def with_column(rows: list[Json], name: str, values: list[float] | list[bool]) -> list[Json]:
    return [row | {name: value} for row, value in zip(rows, values, strict=True)]


ROWS = {
    "text": TEXT,
    "messages": MESSAGES,
    "implied text": implied(TEXT),
    "implied messages": implied(MESSAGES),
    "one pair": TEXT[:1],
    "text with margins": with_column(TEXT, "margin", MARGINS),
    "labelled text": with_column(completions(TEXT), "label", LABELS),
    "labelled messages": with_column(completions(MESSAGES), "label", LABELS),
    "text completions": completions(TEXT),
    "message completions": completions(MESSAGES),
    "text prompts": [{"prompt": prompt} for prompt in PROMPTS],
    "message prompts": [{"prompt": history} for history in HISTORIES],
    "one prompt": [{"prompt": PROMPTS[0]}],
}
