"""A model's sizes, without its weights."""

import re
import tempfile
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
import msgspec

from ktlite.checkpoint.checkpoint import Checkpoint
from ktlite.checkpoint.files import INDEX
from ktlite.checkpoint.locate import locate
from ktlite.config import Config
from ktlite.engine.assembly import describe_model
from ktlite.errors import CheckpointError
from ktlite.layers.family import Architecture


def describe_without_weights(config: Config) -> Architecture:
    """Of a Hugging Face id, only the config and the headers are fetched. So its weights cannot be read."""
    if Path(config.model).expanduser().exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", config.model):
        return describe_model(Checkpoint(locate(config.model)), config)
    # As in `serve`, a whole copy in the cache is used as it is.
    if isinstance(cached := hub.try_to_load_from_cache(config.model, "config.json"), str):
        with suppress(CheckpointError):
            return describe_model(Checkpoint(Path(cached).parent), config)
    with tempfile.TemporaryDirectory(prefix="ktlite-") as folder:
        return describe_model(Checkpoint(_fetch_headers(config.model, Path(folder))), config)


def _fetch_headers(model: str, folder: Path) -> Path:
    try:
        hub.hf_hub_download(model, "config.json", local_dir=folder)
        metadata = hub.get_safetensors_metadata(model)
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise CheckpointError(
            f"There is no folder {model}, and Hugging Face did not deliver its headers: {reason} "
            "Check the name and the connection; a gated model needs `hf auth login`."
        ) from error
    # The files get names of our own, since the index's are not ours to trust.
    names = {file: f"{number}.safetensors" for number, file in enumerate(metadata.files_metadata)}
    weight_map = {tensor: names[file] for tensor, file in metadata.weight_map.items()}
    (folder / INDEX).write_bytes(msgspec.json.encode({"weight_map": weight_map}))
    for file, contents in metadata.files_metadata.items():
        header = {
            name: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": tensor.data_offsets}
            for name, tensor in contents.tensors.items()
        }
        write_hollow(folder / names[file], header)
    return folder


def write_hollow(file: Path, header: dict[str, dict]) -> None:
    """A safetensors file whose data is a hole, which takes no room."""
    text, size = msgspec.json.encode(header), max((entry["data_offsets"][1] for entry in header.values()), default=0)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        stream.truncate(8 + len(text) + size)
