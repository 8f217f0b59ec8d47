"""Writing and changing checkpoints' files byte by byte, as no library would."""

import json
import os

from safetensors.torch import load_file, save_file

INDEX = "model.safetensors.index.json"


def edit_json(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


def edit_tensors(file, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)


def edit_header(file, change):
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def write_sparse(file, tensors):
    """All-zero tensors that take no room on the disk."""
    text = json.dumps(tensors, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        stream.truncate(8 + len(text) + max(entry["data_offsets"][1] for entry in tensors.values()))


def write_zeros(file, offset, length):
    with file.open("r+b") as stream:
        stream.seek(offset)
        stream.write(bytes(length))


def flip_last_bit(file):
    """The value stays finite, and the file keeps its size and its modification time."""
    status = file.stat()
    data = bytearray(file.read_bytes())
    data[-2] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
