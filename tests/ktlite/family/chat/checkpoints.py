"""The text files of checkpoints, with no weights: small invented ones, and the real ones where they are at hand."""

import gzip
import json
import re
from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from ktlite.family.chat import tokenizer as chat_tokenizer

V4_SPECIAL = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"]
V4_UNFLAGGED = ["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜"]
V41_UNFLAGGED = [*V4_UNFLAGGED, "<｜System｜>"]
GRANITE_SPECIAL = ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"]
GRANITE_TEMPLATE = """
{%- macro turn(role, text) %}<|start_of_role|>{{ role }}<|end_of_role|>{{ text + eos_token + '\\n' }}{% endmacro %}
{%- if tools %}{{ turn('tools', tools | tojson(indent=2)) }}{% endif %}
{%- for message in messages %}{{ turn(message.role, message.content) }}{% endfor %}
{%- if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"""

_CORPUS = """The quick brown fox reads the file, and then it answers.\n\nGrüße aus Köln 🙂 你好.\n\n
<tool_calls>\n<invoke name="read_file">\n<parameter name="path" string="true">a.py</parameter>\n</invoke>\n
[{"name": "grep", "arguments": {"pattern": "TODO", "limit": 20, "globs": ["*.py"], "ignore_case": false}}]"""


def write_files(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def small_v4(folder):
    config = {"model_type": "deepseek_v4", "eos_token_id": 1, "dspark_block_size": 5}
    return write_files(folder, config=config, tokenizer=small_tokenizer(tuple(V4_SPECIAL), tuple(V4_UNFLAGGED)))


def small_v41(folder):
    config = {"model_type": "deepseek_v41", "eos_token_id": 1}
    return write_files(folder, config=config, tokenizer=small_tokenizer(tuple(V4_SPECIAL), tuple(V41_UNFLAGGED)))


def small_granite(folder, template=GRANITE_TEMPLATE):
    return write_files(
        folder,
        config={"model_type": "granitemoe", "eos_token_id": 0},
        tokenizer=small_tokenizer(tuple(GRANITE_SPECIAL), ()),
        tokenizer_config={"chat_template": template, "eos_token": GRANITE_SPECIAL[0]},
    )


def word_level(folder, size=100):
    """Like the benchmarks' replay checkpoint: words, and no chat tokens."""
    words = {"type": "WordLevel", "vocab": {f"w{i}": i for i in range(size)}, "unk_token": "w2"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
    return write_files(folder, config={"model_type": "deepseek_v4", "eos_token_id": 1}, tokenizer=tokenizer)


def real_v4(folder, shared_data, release="flash-0731"):
    data = shared_data / "deepseek-v4"
    return write_files(
        folder,
        config=(data / release / "config.json").read_text(),
        generation_config=(data / "generation_config.json").read_text(),
        tokenizer=gzip.decompress((data / "tokenizer.json.gz").read_bytes()).decode(),
    )


def real_v41(folder, shared_data):
    data = shared_data / "deepseek-v4.1"
    return write_files(
        folder,
        config=(data / "flash/config.json").read_text(),
        tokenizer=gzip.decompress((data / "tokenizer.json.gz").read_bytes()).decode(),
    )


def real_granite():
    return Path(snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct", allow_patterns=["*.json"]))


def tokenizer_of(folder):
    return chat_tokenizer.Tokenizer(Tokenizer.from_file(str(folder / "tokenizer.json")))


def vocab_size(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()


def spelt_out(tokenizer, text):
    """Tokens for a reply as no tokenizer would choose them: one for each character, but for the control tokens."""
    parts = re.findall("|".join([*map(re.escape, tokenizer.controls), "."]), text, re.DOTALL)
    return [token for part in parts for token in tokenizer.encode_raw(part)]


@cache
def small_tokenizer(special, unflagged):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=380, special_tokens=list(special), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.add_tokens([AddedToken(spelling, special=False) for spelling in unflagged])
    return tokenizer.to_str()
