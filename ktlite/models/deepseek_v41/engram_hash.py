"""The numbers of Engram's hash. None is stored: they follow from the config and the tokenizer."""

import math
from itertools import count, islice

import numpy as np
from tokenizers import Regex, Tokenizer, normalizers

from ktlite.models.deepseek_v41.config import TextConfig

_SEED_FACTOR = 10007


def token_classes(tokenizer: Tokenizer) -> np.ndarray:
    """Tokens that differ only in case, accents and white space share a class. Classes are numbered as they appear."""
    fold = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
        ]
    )
    strip = normalizers.Strip()
    numbers: dict[str | None, int] = {}
    classes = []
    for token in range(tokenizer.get_vocab_size()):
        text = tokenizer.decode([token], skip_special_tokens=False)
        if "\ufffd" in text:  # part of a character
            key = tokenizer.id_to_token(token)
        elif (key := fold.normalize_str(text)) != " ":
            key = strip.normalize_str(key) or text
        classes.append(numbers.setdefault(key, len(numbers)))
    return np.array(classes, np.int64)


def multipliers(config: TextConfig) -> np.ndarray:
    """[tables, n]: odd, and so small that a product with a class fits int64."""
    limit = np.iinfo(np.int64).max // config.engram_compressed_vocab_size // 2
    generators = [np.random.default_rng(_SEED_FACTOR * layer) for layer in config.engram_layer_ids]
    return 2 * np.array([each.integers(0, limit, config.engram_max_ngram_size, np.int64) for each in generators]) + 1


def primes(least: int, tables: int, columns: int) -> np.ndarray:
    """[tables, columns]: the number of rows in each column's range."""
    rising = (n for n in count(max(least, 2)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    return np.array(list(islice(rising, tables * columns)), np.int64).reshape(tables, columns)


def ngram_sizes(config: TextConfig) -> np.ndarray:
    """Of each of a table's columns."""
    return np.arange(2, config.engram_max_ngram_size + 1).repeat(config.engram_n_heads)
