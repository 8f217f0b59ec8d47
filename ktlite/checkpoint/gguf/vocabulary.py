"""The tokenizer, chat template and sampling defaults, from a GGUF file's metadata."""

from pathlib import Path
from typing import Annotated, Any

from gguf import TokenType
from msgspec import Meta
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ktlite.checkpoint.checkpoint import Template
from ktlite.checkpoint.files import damaged
from ktlite.checkpoint.gguf.metadata import Metadata

_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"""
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
)
_QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
)
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MINIMAX = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
# A file has only the name of its pre-tokenizer. These are the patterns that cut a text, in turn; none means GPT-2's.
# Granite's is called refact, for which llama.cpp splits digits first. Granite's own tokenizer does not.
_PRE_TOKENIZERS = {
    "joyai-llm": _DEEPSEEK,
    "deepseek-v3": _DEEPSEEK,
    "refact": (),
    "gpt-2": (),
    "qwen35": _QWEN,
    "minimax-m2": _MINIMAX,
}
_WITH_NFC = ("qwen35", "minimax-m2")  # the publishers' tokenizers compose accents first, although llama.cpp does not

_NO_TOKENIZER = ("none", "no_vocab")
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_TEMPLATE_TOKENS = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class Vocabulary:
    """A tokenizer of an unknown kind is refused at once, although it is built only when asked for."""

    def __init__(self, metadata: Metadata, file: Path) -> None:
        self._file = file
        self._metadata = metadata
        self._keys = keys = metadata.under("tokenizer.ggml")
        self.tokens: list[str] = keys.get("tokens", list[str], [])
        self._has_tokenizer = keys.get("model", str, "none") not in _NO_TOKENIZER
        if self._has_tokenizer:
            keys.fix({"model": "gpt2"})
            self._merges = keys.get("merges", list[str], [])
            self._patterns = self._pre_tokenizer_patterns()

    def tokenizer(self) -> Tokenizer | None:
        if not self._has_tokenizer:
            return None
        kinds = self._keys.get("token_type", list[int], [TokenType.NORMAL] * len(self.tokens))
        if not self.tokens or len(kinds) != len(self.tokens):
            raise damaged(self._file, f"has {len(self.tokens)} tokens and {len(kinds)} token types")
        # Unused ids only pad the model's vocabulary, under names that the converter made up.
        ids = {token: number for number, token in enumerate(self.tokens) if kinds[number] != TokenType.UNUSED}
        if len(ids) + kinds.count(TokenType.UNUSED) != len(self.tokens):
            raise damaged(self._file, "has a tokenizer that lists a token twice")
        try:
            tokenizer = Tokenizer(models.BPE(ids, [tuple(merge.split(" ")) for merge in self._merges]))
        except Exception as error:  # the library raises nothing narrower
            raise damaged(self._file, f"has no readable tokenizer ({error})") from None
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self._patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not cuts)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes]) if cuts else to_bytes
        if self._keys.get("pre", str, "default") in _WITH_NFC:
            tokenizer.normalizer = normalizers.NFC()
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_tokens(
            [
                AddedToken(token, special=kind in _SPECIAL, normalized=False)
                for token, kind in zip(self.tokens, kinds, strict=True)
                if kind in _SPECIAL or kind == TokenType.USER_DEFINED
            ]
        )
        tokenizer.post_processor = self._post_processor()
        return tokenizer

    def chat_template(self) -> Template | None:
        source = self._metadata.get("tokenizer.chat_template", str, None)
        if source is None:
            return None
        ids = {variable: self._keys.get(f"{role}_token_id", int, -1) for variable, role in _TEMPLATE_TOKENS.items()}
        tokens = {variable: self.tokens[token] for variable, token in ids.items() if 0 <= token < len(self.tokens)}
        return Template(source, tokens, self._metadata.get("tokenizer.chat_template.tool_use", str, None))

    def generation_config(self) -> dict[str, Any]:
        sampling = self._metadata.under("general.sampling")
        config = {name: sampling.get(key, int | float, None) for key, name in _SAMPLING.items()}
        ends = (self._keys.get(f"{role}_token_id", int, None) for role in ("eos", "eot", "eom"))
        config["eos_token_id"] = sorted({token for token in ends if token is not None})
        return {name: value for name, value in config.items() if value is not None}

    def _pre_tokenizer_patterns(self) -> tuple[str, ...]:
        name = self._keys.get("pre", str, "default")
        if name == "default" and not self._merges:  # each byte is a token, wherever the text is cut
            return ()
        if name not in _PRE_TOKENIZERS:
            known = ", ".join(_PRE_TOKENIZERS)
            raise self._keys.refusal("pre", f"is {name!r}, an unknown pre-tokenizer (ktlite has {known})")
        return _PRE_TOKENIZERS[name]

    def _post_processor(self) -> processors.TemplateProcessing:
        added = [role for role in ("bos", "eos") if self._keys.get(f"add_{role}_token", bool, False)]
        known = Annotated[int, Meta(ge=0, lt=len(self.tokens))]
        return processors.TemplateProcessing(
            single=[piece for piece in ("bos", "$A", "eos") if piece == "$A" or piece in added],
            special_tokens=[(role, self._keys.get(f"{role}_token_id", known)) for role in added],
        )
