"""Texts and conversations that tokenizers get wrong, and transformers as the reference for them."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase

AWKWARD = [
    "",
    " ",
    "The rover crossed the rille, and the crew logged the depth.",
    " it's what they've seen; we'll go, I'd say, and I'm sure you're right, aren't you",
    "IT'S WHAT THEY'VE SEEN; WE'LL GO, I'D SAY. it'\u017fo it'\u00df it'\ufb06 'Lla 'rEd 'Sun \u212a's",
    "depth  1234567 m,   3.14159 or 1,000,000 on 2031-07-20 at 09:05",
    "\u00bd \u00b2\u00b3 \u2167 \u0663\u0664\u0665\u0666 \uff11\uff12  \u3007  \U0001d7d8\U0001d7d9",
    "two  three   four    \ttab\t\tend  ",
    "line\nline\n\nline \n line\r\nline\r\r\n\n  \n.\n\n",
    "a\u00a0\u00a0b\u0085\u0085c\u2028\u2028d\u3000\u3000e\u1680 f\x0b\x0cg\u2003 h",
    "a \u180e\u180e's \u200b\u200b's \ufeff's \x1c\x1d\x1e\x1f's",
    "nul\0inside\0\0 and \x01\x04\x06\x13\x14\x16\x7f control bytes th\x04e",
    "caf\u00e9 cafe\u0301 \u212b A\u030a \u2126 \ufb01 \u0958 \u0344 \u1e9b\u0323",
    "q\u0307\u0323 q\u0323\u0307 a\u0301\u0328\u0301\u0316 \u0301 \u0f73\u0f71\u0f72",
    "\ud55c\uae00 \u1112\u1161\u11ab\u1100\u1173\u11af \uac00\u11a7 \u1100\u1161\u11a7\u11a8",
    "a\u0345\u1df8\u0301 a\u07fd\u0323 \U00011935\U00011930 \U00011938 \U000105d2\u0307",
    "\U00031350's \U0002ebf0's \ua7cb's  \U00011f50  \U00016130  \U00011de0 \U00011f50's",
    "\u6708\u9762\u306e\u8c37\u3002\u041b\u0443\u043d\u0430, \u0642\u0645\u0631 \u091a\u093e\u0901\u0926",
    "\U0001f469\u200d\U0001f680\U0001f44d\U0001f3fd \U0001f1f3\U0001f1f4 \u2764\ufe0f!",
    "\ufffd \uffff \ue000 \U00040000 \U000e0041 \U0010ffff",
    "\u0120the \u010a \u0100 \u00ad",
    "if (x[i] <= y_2) { return -1; } // $5 @home #tag ...?!",
    "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa ababababababababa ==========",
    "<|endoftext|>",
    "a<|endoftext|>b <|endoftext|> c<|endoftext|><|endoftext|>\n<|endoftext <|<|endoftext|>\u0338",
    "<|im_start|>user\nthe rille<|im_end|>\n<|im_start|>assistant\n<think>\n",
]

# For tokenizers that write a space as U+2581, and for patterns that tell capitals from small letters and marks.
SPACES_AND_CASES = [
    "\u2581the \u2581 \u2581\u2581rille\u2581",
    "<s>the<s> the </s>\n<s></s>  the<unk>",
    "<|user|>\n the rille<|end|> \n<|assistant|>\nthe[INST] the[/INST]the",
    "<bos><start_of_turn>user\n\n\nthe   rille<end_of_turn>\n<mask> <eos>",
    "<0x41> <0xE2>\t\u20ac\t\x04\u20ac\x04\x04the",
    "theRille's THERille'S \u01c5a \u02b0A a/\n/b \ua7cba\ua7cdA\U0001e030a \U00011f00a\u0897A\U00011f02",
]

TOOL = {
    "type": "function",
    "function": {"name": "depth", "parameters": {"type": "object", "properties": {"at": {"type": "string"}}}},
}
QUESTION = {"role": "user", "content": "How deep is the rille?"}
CHATS: list[dict[str, Any]] = [
    {"messages": [QUESTION], "options": {}},
    {"messages": [QUESTION], "options": {"add_generation_prompt": True}},
    {"messages": [QUESTION], "options": {"add_generation_prompt": True, "enable_thinking": False}},
    {"messages": [QUESTION], "options": {"tools": [TOOL]}},
    {"messages": [QUESTION], "options": {"tools": []}},
    {
        "messages": [
            {"role": "system", "content": " Be brief.\n"},
            {"role": "user", "content": "{{ 1 }} {% if %} cafe\u0301 \U0001f680\0"},
            {"role": "assistant", "content": "", "reasoning": "Look it up.", "tool_calls": None},
            QUESTION,
        ],
        "options": {"add_generation_prompt": True},
    },
]


def load_reference(folder: Path) -> PreTrainedTokenizerBase:
    """AutoTokenizer, but for GPT-2's and Qwen2's classes with the pre-tokenizer that tokenizer.json states.

    transformers 5 builds the stages of a GPT2Tokenizer from code, and so drops the Digits stage of SmolLM2.
    """
    reference = AutoTokenizer.from_pretrained(folder)
    if type(reference).__name__ in ["GPT2Tokenizer", "Qwen2Tokenizer"]:
        reference.backend_tokenizer.pre_tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).pre_tokenizer
    return reference


def answer(reference: PreTrainedTokenizerBase, case: dict[str, Any]) -> dict[str, Any]:
    """What transformers gives for a text, a list of ids or a conversation."""
    if "messages" in case:
        text = reference.apply_chat_template(case["messages"], tokenize=False, **case["options"])
        return {"text": text, "ids": reference.encode(text, add_special_tokens=False)}
    ids = reference.encode(case["text"], verbose=False) if "text" in case else case["ids"]
    return {"ids": ids, "text": reference.decode(ids), "plain": reference.decode(ids, skip_special_tokens=True)}
