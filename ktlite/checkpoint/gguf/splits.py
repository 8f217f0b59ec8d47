"""A model's GGUF files, found and held against each other."""

import os
from pathlib import Path

from ktlite.checkpoint.files import Stamp, names_in, opened
from ktlite.checkpoint.gguf.header import MAGIC, Header, read_header
from ktlite.checkpoint.gguf.metadata import Metadata
from ktlite.checkpoint.gguf.names import find_models, is_gguf_name, only_model, prefers_safetensors, split_names
from ktlite.checkpoint.stored import Stored
from ktlite.errors import CheckpointError

_SAME_MODEL = "Download all the splits of one model, and keep their names."


def first_split(path: Path) -> Path | None:
    """Of the GGUF model that a file belongs to, or that a folder holds. None for a checkpoint of another kind."""
    if path.is_dir():
        if prefers_safetensors(names_in(path)):
            return None
        # Repositories keep the splits of each quantisation in a folder.
        models = find_models(str(file.relative_to(path)) for file in [*path.glob("*"), *path.glob("*/*")])
        return path / only_model(models, path, f"{path}/") if models else None
    if is_gguf_name(path.name):
        return path.with_name(split_names(path.name)[0])
    if not path.is_file():
        return None
    with opened(path) as stream:  # stores such as Ollama's name their files by a hash
        return path if stream.read(len(MAGIC)) == MAGIC else None


class Splits:
    """Only the first has the metadata, and it may have no tensors. A model in one file is its own first split."""

    def __init__(self, first: Path) -> None:
        files = [first.with_name(name) for name in split_names(first.name)]
        if len(files) > 1 and (missing := [file for file in files if not os.path.lexists(file)]):
            raise CheckpointError(
                f"{missing[0]} is missing: only {len(files) - len(missing)} of {len(files)} splits are there. "
                f"{_SAME_MODEL}"
            )
        headers = [read_header(file) for file in files]
        self.first = first
        self.metadata = Metadata(headers[0].metadata, first)
        self.stamps: dict[Path, Stamp] = {header.file: header.stamp for header in headers}
        self.tensors: dict[str, Stored] = {}  # under GGUF's names
        for number, header in enumerate(headers):
            _check_place(header, number, headers)
            if twice := header.tensors.keys() & self.tensors.keys():
                raise CheckpointError(
                    f"{self.tensors[min(twice)].file} and {header.file} both hold {min(twice)}, "
                    f"so one is a split of another model. {_SAME_MODEL}"
                )
            self.tensors |= header.tensors
        total = self.metadata.get("split.tensors.count", int, len(self.tensors))
        if len(files) > 1 and total != len(self.tensors):
            raise CheckpointError(
                f"The splits of {first} hold {len(self.tensors)} tensors instead of {total}, "
                f"so one is a split of another model. {_SAME_MODEL}"
            )


def _check_place(header: Header, number: int, headers: list[Header]) -> None:
    metadata = Metadata(header.metadata, header.file)
    own_number = metadata.get("split.no", int, 0)
    own_count = metadata.get("split.count", int, 0) or 1  # merging splits leaves a count of 0
    if (own_number, own_count) != (number, len(headers)):
        raise CheckpointError(
            f"{header.file} is split {own_number + 1} of {own_count}, but its name makes it "
            f"{number + 1} of {len(headers)}. {_SAME_MODEL}"
        )
    if header.metadata.get("split.tensors.count") != headers[0].metadata.get("split.tensors.count"):
        raise CheckpointError(f"{header.file} is a split of another model than {headers[0].file.name}. {_SAME_MODEL}")
