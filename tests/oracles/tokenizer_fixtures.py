"""Writes tests/fixtures/tokenizers: small tokenizers with each family's stages, and what transformers gives on them."""

import json
import random
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tokenizer_cases import AWKWARD, CHATS, SPACES_AND_CASES, answer, load_reference
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split
from transformers import AutoTokenizer

ROOT = Path(__file__).resolve().parents[1] / "fixtures" / "tokenizers"
END = "<|endoftext|>"
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|NUMBER| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CAPITALS, SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORDS = "|".join(
    [
        *(
            r"[^\r\n\p{L}\p{N}]?" + letters + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
            for letters in [f"{CAPITALS}*{SMALL}+", f"{CAPITALS}+{SMALL}*"]
        ),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
SPACE = "\u2581"

TURNS = """\
{% if tools is not none %}<|im_start|>tools {{ tools | tojson }}{{ eos_token }}
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{% if message.reasoning_content is defined %}<think>{{ message.reasoning_content }}</think>{% endif %}
{% if 'tool_calls' in message %}(calls){% endif %}
{{ message.content | trim }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""
LINES = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
)
PHI3_TURNS = """\
{% for message in messages %}<|{{ message.role }}|>
{{ message.content }}<|end|>
{% endfor %}
{% if add_generation_prompt %}<|assistant|>
{% endif %}"""
INSTRUCTIONS = (
    "{{ bos_token }}{% for message in messages %}{% if message.role == 'assistant' %} {{ message.content }}"
    "{{ eos_token }}{% else %}[INST] {{ message.content }}[/INST]{% endif %}{% endfor %}"
)


def train(missing: str = "", texts: list[str] = AWKWARD, **options: Any) -> Tokenizer:
    """The texts are not cut into words here, so merges span the places to cut, and a wrong cut changes the ids."""
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    absent = "".join(piece for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str(missing))
    trainer = trainers.BpeTrainer(
        vocab_size=620,
        initial_alphabet=[letter for letter in ByteLevel.alphabet() if letter not in absent],
        special_tokens=[options["unk_token"]] if "unk_token" in options else [],
        max_token_length=6,
        show_progress=False,
    )
    texts = [text.translate(dict.fromkeys(map(ord, missing))) for text in texts if "<|" not in text]
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def split_words(number: str) -> Sequence:
    words = Split(Regex(WORDS.replace("NUMBER", number)), "isolated")
    return Sequence([words, ByteLevel(add_prefix_space=False, use_regex=False)])


def describe(tokenizer: Tokenizer, merges_as_text: bool = False) -> dict[str, Any]:
    description = json.loads(tokenizer.to_str())
    if merges_as_text:
        description["model"]["merges"] = [" ".join(pair) for pair in description["model"]["merges"]]
    return description


def added_tokens_decoder(description: dict[str, Any]) -> dict[str, Any]:
    tokens = [dict(token) for token in description["added_tokens"]]
    return {str(token.pop("id")): token for token in tokens}


def gpt2() -> dict[str, Any]:
    """An early file: the model has no type, and only config.json tells which tokens are special."""
    tokenizer = train(continuing_subword_prefix="", end_of_word_suffix="")
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.add_special_tokens([AddedToken(END, normalized=True)])
    description = describe(tokenizer, merges_as_text=True)
    del description["model"]["type"], description["pre_tokenizer"]["use_regex"]
    return {"tokenizer.json": description, "config.json": {"model_type": "gpt2"}}


def smollm2() -> dict[str, Any]:
    tokenizer = train(missing="\x04\x06\x13\x14\x16\x1d")
    tokenizer.pre_tokenizer = Sequence([Digits(individual_digits=True), ByteLevel(add_prefix_space=False)])
    tokenizer.add_special_tokens([END, "<|im_start|>", "<|im_end|>"])
    description = describe(tokenizer, merges_as_text=True)
    settings = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    settings |= {"added_tokens_decoder": added_tokens_decoder(description), "chat_template": TURNS}
    return {"tokenizer.json": description, "tokenizer_config.json": settings}


def llama3() -> dict[str, Any]:
    description = describe(train(ignore_merges=True))
    # No merge leads to this token, so only ignore_merges finds it.
    description["model"]["vocab"]["\u0120crossed"] = len(description["model"]["vocab"])
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.pre_tokenizer = split_words(r"\p{N}{1,3}")
    tokenizer.add_special_tokens(["<|begin|>", END])
    bos = ("<|begin|>", tokenizer.token_to_id("<|begin|>"))
    add_bos = processors.TemplateProcessing(single="<|begin|> $A", special_tokens=[bos])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), add_bos])
    templates = [{"name": "default", "template": LINES}, {"name": "tool_use", "template": "{{ bos_token }}" + TURNS}]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": int(1e30), "chat_template": templates}
    return {
        "tokenizer.json": describe(tokenizer),
        "tokenizer_config.json": settings | {"clean_up_tokenization_spaces": True},
        "special_tokens_map.json": {"bos_token": {"content": "<|begin|>", "normalized": False}, "eos_token": END},
    }


def qwen2() -> dict[str, Any]:
    tokenizer = train()
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = split_words(r"\p{N}")
    tokenizer.post_processor = processors.ByteLevel()
    tokenizer.add_special_tokens([END, "<|im_start|>", "<|im_end|>"])
    description = describe(tokenizer)
    # These two are listed in tokenizer_config.json alone.
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ["<think>", "</think>"]])
    settings = {"tokenizer_class": "Qwen2Tokenizer", "bos_token": None, "eos_token": "<|im_end|>"}
    settings |= {"added_tokens_decoder": added_tokens_decoder(describe(tokenizer)), "chat_template": "overridden"}
    settings |= {"add_prefix_space": False}
    return {"tokenizer.json": description, "tokenizer_config.json": settings, "chat_template.jinja": TURNS}


def options() -> dict[str, Any]:
    """The options that the four families leave off."""
    tokenizer = train(missing="\x04\x06\x13", unk_token="<unk>", fuse_unk=True)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC()])
    patterns = [Split(".", "isolated"), Split(Regex(r"(?=[A-Z])|^l|e$|[\S]{9}"), "isolated", invert=True)]
    tokenizer.pre_tokenizer = Sequence([*patterns, Digits(), ByteLevel(add_prefix_space=True)])
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("<right>most", normalized=False),
            AddedToken("rille", single_word=True, normalized=False),
            AddedToken("\u0439\u043e\u0434", normalized=True),
            AddedToken("\u0451\u0436", normalized=False),
            AddedToken("a<l", normalized=True),
            AddedToken("two words\0"),
        ]
    )
    tokenizer.add_special_tokens(["<s>", "</s>"])
    ends = [(text, tokenizer.token_to_id(text)) for text in ["<s>", "</s>"]]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=ends)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    settings |= {"pad_token": "<pad>", "image_token": "<image>", "additional_special_tokens": ["<extra>"]}
    return {"tokenizer.json": describe(tokenizer), "tokenizer_config.json": settings}


def removed() -> dict[str, Any]:
    """Splits that drop their matches or, inverted as OLMo 2's is, all else; and empty tokens wherever one can stand."""
    tokenizer = train()
    drops_matches = Split(Regex(r"ll|(?=[A-Z])"), "removed")
    keeps_matches = Split(Regex(r" ?\p{L}+|\p{N}{0,3}"), "removed", invert=True)
    last = ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = Sequence([drops_matches, keeps_matches, last])
    tokenizer.add_special_tokens(["<|im_start|>", END])
    description = describe(tokenizer)
    vocab, (first, second) = description["model"]["vocab"], description["added_tokens"]
    vocab[""] = len(vocab)
    tokens = [first, first | {"content": ""}, second]
    description["added_tokens"] = [token | {"id": len(vocab) + i} for i, token in enumerate(tokens)]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "", "eos_token": END}
    return {"tokenizer.json": description, "tokenizer_config.json": settings}


def phi4() -> dict[str, Any]:
    """Ministral 3's pattern is much the same. For this model_type, AutoTokenizer ignores the class in the files."""
    tokenizer = train(texts=SPACES_AND_CASES[-1:] * 2 + AWKWARD)
    words = Split(Regex(CASED_WORDS), "removed", invert=True)
    tokenizer.pre_tokenizer = Sequence([words, ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.add_special_tokens([END, *(AddedToken(text, rstrip=True) for text in ["<|user|>", "<|end|>"])])
    settings = {"tokenizer_class": "GPT2Tokenizer", "eos_token": END}
    return model_files("phi3", describe(tokenizer), settings)


def qwen3_5() -> dict[str, Any]:
    """For this model_type, AutoTokenizer has its own pattern, which keeps marks with their letters."""
    files = qwen2()
    return model_files("qwen3_5", files["tokenizer.json"], files["tokenizer_config.json"] | {"chat_template": None})


def model_files(model_type: str, description: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    return {"tokenizer.json": description, "tokenizer_config.json": settings, "config.json": {"model_type": model_type}}


def train_with_fallback(specials: list[str], missing: bytes = b"", strips: bool = True) -> Tokenizer:
    """As converted from SentencePiece: special tokens and bytes come first, and rare characters have no token."""
    trained = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=160, limit_alphabet=60, max_token_length=6, show_progress=False)
    texts = [line for text in [*AWKWARD[:8], AWKWARD[-4]] for line in text.split("\t")]
    trained.train_from_iterator([SPACE + text.replace(" ", SPACE) for text in texts] + ["\u00e9\u6708" * 9], trainer)
    model = describe(trained)["model"]
    names = [*specials, *(f"<0x{byte:02X}>" for byte in range(256) if byte not in missing), *model["vocab"]]
    vocab, merges = {name: i for i, name in enumerate(names)}, [tuple(pair) for pair in model["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)] if strips else steps)
    tokenizer.add_special_tokens(specials)
    bos = specials[1]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, 1)])
    return tokenizer


LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
LLAMA_SETTINGS = LLAMA_TOKENS | {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True}


def train_like_llama2() -> Tokenizer:
    tokenizer = train_with_fallback(list(LLAMA_TOKENS.values()))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    return tokenizer


def llama2() -> dict[str, Any]:
    """And TinyLlama. LlamaTokenizer puts a Metaspace stage in the place of the file's normalizer."""
    description = describe(train_like_llama2(), merges_as_text=True)
    return model_files("llama", description, LLAMA_SETTINGS | {"chat_template": INSTRUCTIONS})


def phi3() -> dict[str, Any]:
    """Here the file's normalizer counts. The last token is as `add_tokens` makes one, to be found once normalized."""
    tokenizer = train_like_llama2()
    turns = [AddedToken(f"<|{name}|>", rstrip=True) for name in ["system", "user", "assistant", "end"]]
    tokenizer.add_special_tokens([END, *turns])
    tokenizer.add_tokens(["<think>"])
    tokenizer.post_processor = None
    return model_files("phi3", describe(tokenizer), LLAMA_SETTINGS | {"eos_token": END, "chat_template": PHI3_TURNS})


def mistral() -> dict[str, Any]:
    tokenizer = train_with_fallback([*LLAMA_TOKENS.values(), "[INST]", "[/INST]"])
    tokenizer.pre_tokenizer = Metaspace(prepend_scheme="first", split=False)
    settings = LLAMA_SETTINGS | {"legacy": True, "chat_template": INSTRUCTIONS}
    return model_files("mistral", describe(tokenizer), settings)


def gemma3() -> dict[str, Any]:
    """And Gemma 4. Runs of white space are added tokens, and <mask> is special only by its class."""
    specials = ["<eos>", "<bos>", "<pad>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
    tokenizer = train_with_fallback(specials, strips=False)
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.pre_tokenizer = Split(" ", "merged_with_previous")
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ["<mask>", "\n", "\n\n", SPACE * 2]])
    description = describe(tokenizer)
    settings = {"tokenizer_class": "GemmaTokenizer", "added_tokens_decoder": added_tokens_decoder(description)}
    return model_files("gemma3_text", description, settings)


def metaspace() -> dict[str, Any]:
    """What those families leave off: splitting at spaces, the Metaspace decoder, and bytes without a token."""
    tokenizer = train_with_fallback(list(LLAMA_TOKENS.values()), missing=b"\x04\xf0")
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace("%", "."), normalizers.NFC()])
    tokenizer.pre_tokenizer = Sequence([Metaspace(), Split(Regex("[,e]"), "merged_with_previous")])
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    tokenizer.add_tokens(["<think>"])
    return {"tokenizer.json": describe(tokenizer), "tokenizer_config.json": LLAMA_TOKENS}


# A fixture, what to change in its tokenizer_config.json, and another model_type.
CLASS_CASES: list[tuple[str, dict[str, Any], str]] = [
    ("llama2", {"legacy": True}, "llama"),
    ("llama2", {"add_prefix_space": False}, "llama"),
    ("llama2", {"add_bos_token": False, "add_eos_token": True}, "llama"),
    ("llama2", {"tokenizer_class": "LlamaTokenizerFast"}, "llama"),
    ("llama2", {"tokenizer_class": None}, "llama"),
    ("llama2", {"add_prefix_space": False}, "mistral"),
    ("llama2", {"tokenizer_class": "GemmaTokenizer"}, "gemma4"),
    ("llama2", {"tokenizer_class": None}, "gemma3"),
    ("mistral", {}, "llama"),
    ("mistral", {"fix_mistral_regex": True}, "mistral"),
    ("llama3", {"tokenizer_class": "LlamaTokenizerFast"}, "llama"),
    ("phi4", {"tokenizer_class": "LlamaTokenizerFast", "fix_mistral_regex": True}, "mistral3"),
    ("qwen3_5", {"tokenizer_class": None}, "qwen3_5_text"),
    ("qwen3_5", {"tokenizer_class": "TokenizersBackend", "add_prefix_space": True}, "qwen3_5"),
]


def class_case(base: str, changes: dict[str, Any], model_type: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(ROOT / base, Path(temporary) / base))
        settings = folder / "tokenizer_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | changes))
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        reference = AutoTokenizer.from_pretrained(folder)
    texts = ["the</s>the<s> q\u0307\u0323", " the"]
    cases = [{"given": {"text": text}, "expected": answer(reference, {"text": text})} for text in texts]
    return {"base": base, "settings": changes, "model_type": model_type, "vocab_size": len(reference), "cases": cases}


OPTION_TEXTS = [
    "a \t\u3000<left> b<right> \n\u00a0c <right>most <right>  <left>a<left>a<l",
    "rille rilles _rille \u00e9rille (rille) rille\u0301 2rille \u24b6rille rille",
    "\u0439\u043e\u0434 \u0438\u0306\u043e\u0434 \u0451\u0436 \u0435\u0308\u0436",
    "two words\0 two words <pad><image><extra><s>\x04\x06 \x13<unk>",
]


def write(folder: Path, files: dict[str, Any], texts: list[str]) -> None:
    folder.mkdir(parents=True)
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False) + "\n"
        (folder / name).write_text(text, encoding="utf-8")
    reference = load_reference(folder)
    draw = random.Random(0)
    # Random ids cut characters apart, and some lie past the vocabulary.
    cases: list[dict[str, Any]] = [{"ids": draw.choices(range(len(reference) + 20), k=40)} for _ in range(3)]
    cases += [{"text": text} for text in texts] + (CHATS if reference.chat_template else [])
    head = {"vocab_size": len(reference), "bos_id": reference.bos_token_id, "eos_id": reference.eos_token_id}
    lines = [head] + [{"given": case, "expected": answer(reference, case)} for case in cases]
    (folder / "expected.jsonl").write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))


def main() -> None:
    shutil.rmtree(ROOT, ignore_errors=True)
    for family in [gpt2, smollm2, llama3, qwen2, removed]:
        write(ROOT / family.__name__, family(), AWKWARD)
    write(ROOT / "options", options(), AWKWARD + OPTION_TEXTS)
    for family in [phi4, qwen3_5, llama2, phi3, mistral, gemma3, metaspace]:
        write(ROOT / family.__name__, family(), AWKWARD[:4] + AWKWARD[7::3] + SPACES_AND_CASES)
    lines = [json.dumps(class_case(*case), separators=(",", ":")) + "\n" for case in CLASS_CASES]
    (ROOT / "classes.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
