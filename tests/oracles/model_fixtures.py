"""Writes tests/fixtures/models: a tiny random model of each architecture, and what transformers computes with it.

expected.json holds `sequences`, `temperature`, and a `greedy` case of `prompt` and `tokens`. expected.safetensors
holds, in f32, `logprobs` and `entropy` (n - 1 for each sequence), and `grad.NAME` for each parameter, where the loss is
the sum of `logprobs` times `weights`. Run grpo_fixture.py again whenever the llama model changes.

Arguments name the models to write; all by default."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tiny_families
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

FOLDER = Path(__file__).resolve().parents[1] / "fixtures" / "models"
VOCABULARY_SIZE = 272
TEMPERATURE = 0.7
GREEDY_TOKENS = 24
# The lead that each greedy token has over the runner-up, so that f32 rounding cannot change the continuation.
GREEDY_MARGIN = 0.02

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
PAD_ID, BOS_ID, EOS_ID = range(3)
# With these the tokenizer names 269 ids. As in real models, the last few rows of the embedding have no name.
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "e r", "u s", "us er", "a n", "an t", "i s"]
CHAT_TEMPLATE = """\
{%- for turn in messages -%}
    <|im_start|>{{ turn.role }}: {{ turn.content }}<|im_end|>
{%- endfor -%}
{%- if add_generation_prompt -%}
    <|im_start|>assistant:
{%- endif -%}
"""


@dataclass
class Fixture:
    config: PreTrainedConfig
    stored_dtype: torch.dtype = torch.float32
    shard_size: str = "1GB"


def fixtures() -> dict[str, Fixture]:
    """Epsilons and rope bases are far from their defaults, so that ignoring one shows."""
    tokens = {"vocab_size": VOCABULARY_SIZE, "bos_token_id": BOS_ID, "eos_token_id": EOS_ID}
    decoder = tokens | {
        "num_hidden_layers": 2,
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-2,
        "tie_word_embeddings": True,
    }

    def rope(**scaling: Any) -> dict[str, Any]:
        return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0} | scaling}

    # The wavelengths are 6, 30, 140 and 665: one is kept (under 16), one is blended, and two are slowed (over 64).
    llama3_rope = rope(
        rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
    )
    llama3 = decoder | llama3_rope | {"num_key_value_heads": 1, "tie_word_embeddings": False}
    qwen2 = decoder | rope() | {"hidden_size": 48, "num_attention_heads": 6}
    gpt2 = tokens | {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_inner": 40, "n_positions": 256}
    return {
        "llama": Fixture(transformers.LlamaConfig(**decoder, **rope())),
        "llama3": Fixture(transformers.LlamaConfig(**llama3), torch.bfloat16, shard_size="30KB"),
        "qwen2": Fixture(transformers.Qwen2Config(**qwen2), torch.bfloat16),
        "qwen3": Fixture(transformers.Qwen3Config(**decoder, **rope(), head_dim=16)),
        "gpt2": Fixture(transformers.GPT2Config(**gpt2, layer_norm_epsilon=1e-2)),
    } | {name: Fixture(config, torch.bfloat16) for name, config in tiny_families.configs(decoder).items()}


def auto_class(config: PreTrainedConfig) -> Any:
    return AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM


def random_model(config: PreTrainedConfig) -> PreTrainedModel:
    """The usual start (small matrices, zero biases, norm weights of one) would hide most faults."""
    model = auto_class(config).from_config(config)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            torch.nn.init.uniform_(buffer, 0.5, 1)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # so that a recurrent state lasts for tens of tokens
            torch.nn.init.normal_(parameter, mean=-2.5, std=1)
        elif name.endswith("model.norm.weight") and "gemma" in config.model_type:
            # Of both signs, or the scaled embedding would make a tied head repeat its input.
            torch.nn.init.normal_(parameter, mean=-1 if "gemma3" in config.model_type else 0, std=1)
        elif "norm" in name and "linear_attn" not in name and config.model_type == "qwen3_5":  # which scale by 1 + w
            torch.nn.init.normal_(parameter, std=0.3)
        elif name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
        elif name.endswith("wpe.weight"):  # large, or greedy decoding settles on one token
            torch.nn.init.normal_(parameter, std=1)
        elif parameter.dim() == 1:
            torch.nn.init.normal_(parameter, mean=1, std=0.3)
        else:
            torch.nn.init.normal_(parameter, std=0.22)
    return model


def save_tokenizer(folder: Path) -> None:
    merges = [tuple(merge.split()) for merge in MERGES]
    names = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in merges]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=SPECIAL_TOKENS[PAD_ID],
        bos_token=SPECIAL_TOKENS[BOS_ID],
        eos_token=SPECIAL_TOKENS[EOS_ID],
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)


def random_ids(count: int) -> list[int]:
    return torch.randint(VOCABULARY_SIZE, (count,)).tolist()


def random_sequences() -> list[list[int]]:
    """Lengths 19, 75, 27 and 5. The first and third share 11 tokens; the last holds both ends of the vocabulary."""
    prefix = random_ids(11)
    edges = [BOS_ID, VOCABULARY_SIZE - 1, EOS_ID, PAD_ID, VOCABULARY_SIZE - 1]
    return [prefix + random_ids(8), random_ids(75), prefix + random_ids(16), edges]


def expected_tensors(model: PreTrainedModel, sequences: list[list[int]]) -> dict[str, torch.Tensor]:
    ids = [torch.tensor(sequence) for sequence in sequences]
    logits = torch.cat([model(sequence[None]).logits[0, :-1] for sequence in ids])
    next_token = torch.distributions.Categorical(logits=logits / TEMPERATURE)
    logprobs = next_token.log_prob(torch.cat([sequence[1:] for sequence in ids]))
    weights = torch.randn_like(logprobs)
    (logprobs * weights).sum().backward()
    # Other towers get no gradient, and Rille keeps Gemma 4's per-layer table frozen.
    gradients = {
        f"grad.{name}": parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None and "embed_tokens_per_layer" not in name
    }
    return {"logprobs": logprobs.detach(), "entropy": next_token.entropy().detach(), "weights": weights} | gradients


def greedy_case(model: PreTrainedModel) -> dict[str, list[int]]:
    """A prompt whose continuation does not stop early, is clear at each step, and does not just repeat itself."""
    for _ in range(100):
        prompt = random_ids(13)
        output = model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            do_sample=False,
            max_new_tokens=GREEDY_TOKENS,
            pad_token_id=PAD_ID,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[0, len(prompt) :].tolist()
        best, second = torch.cat(output.logits).topk(2).values.unbind(dim=1)
        if EOS_ID not in tokens and (best - second).min() > GREEDY_MARGIN and len(set(tokens)) >= GREEDY_TOKENS // 3:
            return {"prompt": prompt, "tokens": tokens}
    raise RuntimeError(f"no prompt has a useful greedy continuation under this {model.config.model_type} model")


def write_fixture(folder: Path, fixture: Fixture) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    random_model(fixture.config).to(fixture.stored_dtype).save_pretrained(folder, max_shard_size=fixture.shard_size)
    # The expected values come from the files, as a reader of the folder finds them.
    model = auto_class(fixture.config).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None  # Rille trains that row too
    sequences = random_sequences()
    save_file(expected_tensors(model, sequences), folder / "expected.safetensors")
    expected = {"temperature": TEMPERATURE, "sequences": sequences, "greedy": greedy_case(model)}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    for seed, (name, fixture) in enumerate(fixtures().items()):
        if name in sys.argv[1:] or not sys.argv[1:]:
            torch.manual_seed(seed)
            write_fixture(FOLDER / name, fixture)
    save_tokenizer(FOLDER / "llama")


if __name__ == "__main__":
    main()
