"""Writes tests/fixtures/classifiers.json: a head for each tiny model whose family has a sequence classifier in
transformers, and that classifier's scores of one padded batch.

tests/support/classifiers.lua makes each classifier's folder from the causal model's, with the head and the entries of
`config`. Run trl_losses_fixture.py again after this.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from model_fixtures import FOLDER as MODELS
from model_fixtures import PAD_ID, VOCABULARY_SIZE
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedModel
from variant_fixtures import lines_of

PATH = MODELS.parent / "classifiers.json"
LENGTHS = [19, 40, 5, 12]  # all are past the original context of phi3_long


def classifier(name: str, head: list[float]) -> PreTrainedModel:
    model = AutoModelForSequenceClassification.from_pretrained(
        MODELS / name, num_labels=1, dtype=torch.float32, attn_implementation="eager"
    )
    model.config.get_text_config().pad_token_id = PAD_ID
    model.score.weight.data = torch.tensor([head])
    return model


@torch.no_grad()
def padded_scores(model: PreTrainedModel, sequences: list[list[int]]) -> list[float]:
    pad_id = model.config.get_text_config().pad_token_id
    rows = [torch.tensor(ids) for ids in sequences]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, pad_id)
    mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], True)
    return model(input_ids=ids, attention_mask=mask).logits[:, 0].tolist()


def tensor_names(folder: Path) -> set[str]:
    return {name for file in folder.glob("model*.safetensors") for name in load_file(file)}


def case(name: str, sequences: list[list[int]]) -> dict[str, Any]:
    hidden_size = AutoConfig.from_pretrained(MODELS / name).get_text_config().hidden_size
    head = [round(value, 2) for value in (0.2 * torch.randn(hidden_size)).tolist()]
    model = classifier(name, head)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        saved, config = tensor_names(Path(folder)), json.loads(Path(folder, "config.json").read_text())
    kept = {key for key in tensor_names(MODELS / name) if not key.endswith("lm_head.weight")}
    assert saved == kept | {"score.weight"}, f"{name}: transformers saves other names: {sorted(saved ^ kept)}"
    return {
        "config": {key: config[key] for key in ("architectures", "id2label", "label2id")},
        "head": head,
        "scores": [round(score, 6) for score in padded_scores(model, sequences)],
    }


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    sequences = [torch.randint(PAD_ID + 1, VOCABULARY_SIZE, (length,)).tolist() for length in LENGTHS]
    sequences.append(sequences[1][:23])  # one is the start of another
    cases = {
        folder.name: case(folder.name, sequences)
        for folder in sorted(MODELS.iterdir())
        if type(AutoConfig.from_pretrained(folder)) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    }
    PATH.write_text(f'{{"sequences": {sequences}, "models": {lines_of(cases)}}}\n')


if __name__ == "__main__":
    main()
