"""The source of Python's standard library as token ids, to train on and to score."""

import re
import sysconfig
import zlib
from pathlib import Path

import torch

HELD_OUT = ("argparse", "configparser", "difflib", "doctest", "inspect", "mailbox", "pickle", "tarfile")
_LIBRARY = Path(sysconfig.get_path("stdlib"))
_PACKAGES = ("asyncio", "email", "http", "importlib", "json", "logging", "multiprocessing", "urllib", "xml")
_WORD = re.compile(rb" ?[A-Za-z]+| ?\d+|\s+| ?\S")
_SPECIAL_IDS = 2


def token_ids(text, vocabulary):
    """A word's id is its hash, so that no tokenizer needs training, and a rare name is still the same each time."""
    return [_SPECIAL_IDS + zlib.crc32(word) % (vocabulary - _SPECIAL_IDS) for word in _WORD.findall(text)]


def training_ids(vocabulary):
    files = [file for file in _LIBRARY.glob("*.py") if file.stem not in HELD_OUT]
    files += [file for package in _PACKAGES for file in _LIBRARY.glob(f"{package}/**/*.py")]
    return torch.tensor(token_ids(b"".join(file.read_bytes() for file in sorted(files)), vocabulary))


def held_out_windows(vocabulary, length):
    """[modules, length], from the middle of each module that training does not see."""
    modules = [token_ids((_LIBRARY / f"{name}.py").read_bytes(), vocabulary) for name in HELD_OUT]
    return torch.tensor([ids[len(ids) // 2 :][:length] for ids in modules])
