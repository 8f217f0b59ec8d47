"""Which files make up one model, by their names. They may lie in a folder or in a repository."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from ktlite.checkpoint.files import CONFIG
from ktlite.errors import CheckpointError

_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!00000)\d{5})(?P<suffix>\.gguf)", re.IGNORECASE | re.DOTALL)
# Hidden files, and those that accompany a model: vision projectors, importance matrices and draft heads.
_NO_MODEL = re.compile(r"^(\.|imatrix|mtp-|dspark-)|mmproj|\.imatrix\.", re.IGNORECASE)


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def prefers_safetensors(names: Collection[str]) -> bool:
    """Whether these files make up the publisher's release, which then wins over any GGUF file among them."""
    return CONFIG in names and any(name.endswith(".safetensors") for name in names)


def split_names(name: str) -> list[str]:
    """Of all the splits that belong with this one, or only the name itself if it is no split's."""
    split = _SPLIT.fullmatch(name)
    if not split:
        return [name]
    stem, count, suffix = split.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def find_models(names: Iterable[str], quant: str = "") -> list[str]:
    """The first file of each GGUF model among `names`, or of each that has `quant` as whole words in its name."""
    words = re.compile(rf"(^|[-._/]){re.escape(quant)}($|[-./])", re.IGNORECASE)
    models = set()
    for name in filter(is_gguf_name, names):
        if name == quant:
            return split_names(name)[:1]
        if not _NO_MODEL.search(PurePosixPath(name).name) and (not quant or words.search(name)):
            models.add(split_names(name)[0])
    return sorted(models)


def ends_with_quant(name: str, quant: str) -> bool:
    """True for IQ1_M in NAME-IQ1_M.gguf and in its splits, but not in NAME-IQ1_M-XL.gguf."""
    split = _SPLIT.fullmatch(name)
    stem = split["stem"] if split else name[: -len(".gguf")]
    return stem.lower().endswith(quant.lower()) or name.endswith(quant)


def only_model(models: Collection[str], place: object, prefix: str) -> str:
    """`prefix` turns a file's name into what the user has to type."""
    if len(models) > 1:
        raise CheckpointError(f"{place} stands for {len(models)} GGUF models. Name one:{listed(models, prefix)}")
    (model,) = models
    return model


def listed(models: Iterable[str], prefix: str) -> str:
    return "".join(f"\n  {prefix}{model}" for model in models)
