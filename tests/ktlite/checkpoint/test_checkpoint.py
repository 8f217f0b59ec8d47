"""Checkpoints as people really have them."""

import gzip
import json
import os
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ktlite.checkpoint import open_checkpoint
from ktlite.checkpoint.locate import locate
from ktlite.errors import CheckpointError
from ktlite.models import family_module, family_of
from tests.ktlite.checkpoint.editing import INDEX, edit_header, edit_json, edit_tensors, flip_last_bit, write_sparse

SHARD, CONFIG = "model-00003-of-00004.safetensors", "config.json"
SINK, NORM = "layers.1.attn.attn_sink", "layers.1.attn_norm.weight"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 3500000000\n"


@pytest.fixture
def folder(v4_folder, tmp_path):
    return shutil.copytree(v4_folder, tmp_path / "my models" / "V4 [copy] é")


def describe(folder):
    checkpoint = open_checkpoint(locate(str(folder), family_of))
    return checkpoint, family_module(checkpoint.config, "model").describe(checkpoint)


def refusal(folder):
    with pytest.raises(CheckpointError) as error:
        describe(folder)
    assert "\n" not in str(error.value)
    return str(error.value)


def remove(folder, *patterns):
    for pattern in patterns:
        for file in folder.glob(pattern):
            file.unlink()


def dangle(file):
    file.unlink()
    file.symlink_to("../../blobs/0123")


def make_pipe(file):
    file.unlink()
    os.mkfifo(file)


def resume_from_the_start(file):
    data = file.read_bytes()
    file.write_bytes(data[: len(data) // 2] + data)


def header(**fields):
    return lambda file: edit_header(file, lambda entries: entries[SINK].update(fields))


def place(name):
    return lambda file: edit_json(file, lambda index: index["weight_map"].update({SINK: name}))


def tensors(change):
    return lambda file: edit_tensors(file, change)


def settings(**fields):
    return lambda file: edit_json(file, lambda config: config.update(fields))


DAMAGE = {
    "missing shard": (SHARD, os.unlink, "is missing", "Download"),
    "truncated shard": (SHARD, lambda file: os.truncate(file, file.stat().st_size - 1), "cut short", "Download"),
    "truncated header": (SHARD, lambda file: os.truncate(file, 100), "cut short", "Download"),
    "empty shard": (SHARD, lambda file: os.truncate(file, 0), "cut short", "Download"),
    "preallocated shard": (SHARD, lambda file: file.write_bytes(bytes(9999)), "broken header", "Download"),
    "badly resumed shard": (SHARD, resume_from_the_start, "is too long", "Download"),
    "error page": (SHARD, lambda file: file.write_text("<!DOCTYPE html>"), "no safetensors file", "Download"),
    "pointer for a shard": (SHARD, lambda file: file.write_text(POINTER), "Git LFS pointer", "git lfs pull"),
    "pointer for the index": (INDEX, lambda file: file.write_text(POINTER), "Git LFS pointer", "git lfs pull"),
    "dangling shard": (SHARD, dangle, "blobs/0123", "cp -rL"),
    "dangling index": (INDEX, dangle, "blobs/0123", "cp -rL"),
    "dangling config": (CONFIG, dangle, "blobs/0123", "cp -rL"),
    "pipe": (SHARD, make_pipe, "is missing", "Download"),
    "renamed GGUF": (SHARD, lambda file: file.write_bytes(b"GGUF\3\0\0\0" + bytes(99)), "GGUF", "Name that file"),
    "header of no text": (SHARD, lambda file: file.write_bytes(b'\6\0\0\0\0\0\0\0{"\xff":1'), "broken", "Download"),
    "negative offset": (SHARD, header(data_offsets=[-24, 0]), "broken header", "Download"),
    "overlap": (SHARD, header(data_offsets=[8, 32]), "overlaps", "Download"),
    "shape without its bytes": (SHARD, header(shape=[7]), SINK, "Download"),
    "unknown type": (SHARD, header(dtype="F6_E3M2"), "F6_E3M2", "publisher's own"),
    "missing tensor": (SHARD, tensors(lambda all: all.pop(NORM)), NORM, "Download"),
    "extra tensor": (SHARD, tensors(lambda all: all.update(lora_a=torch.ones(2))), "lora_a", "publisher's own"),
    "misshapen tensor": (SHARD, tensors(lambda all: all.update({SINK: torch.ones(2, 3)})), "[2, 3]", "publisher's"),
    "tensor twice": (SHARD, tensors(lambda all: all.update({"norm.weight": torch.ones(2)})), "both hold", "Remove"),
    "index that climbs out": (INDEX, place(f"../other/{SHARD}"), "outside its folder", "publisher's own"),
    "absolute index": (INDEX, place(f"/models/{SHARD}"), "outside its folder", "publisher's own"),
    "index of numbers": (INDEX, place(3), "not an index", "Download"),
    "index without a map": (INDEX, lambda file: file.write_text("{}"), "weight_map", "Download"),
    "missing config": (CONFIG, os.unlink, "is missing", "Download"),
    "truncated config": (CONFIG, lambda file: os.truncate(file, 99), "not a JSON object", "Download"),
    "bottomless config": (CONFIG, lambda file: file.write_text('{"a":' * 99999), "not a JSON object", "Download"),
    "config without a key": (CONFIG, lambda file: edit_json(file, lambda c: c.pop("o_groups")), "o_groups", "Use"),
    "config with a bad value": (CONFIG, settings(hidden_size="wide"), "hidden_size", "publisher's own"),
    "config of another size": (CONFIG, settings(hidden_size=512), "embed.weight", "publisher's own"),
    "V3": (CONFIG, settings(model_type="deepseek_v3"), "unsupported architecture", "deepseek_v4, deepseek_v41"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_refusal_names_the_file_the_cause_and_the_remedy(folder, case):
    name, damage, *words = DAMAGE[case]
    damage(folder / name)
    message = refusal(folder)
    assert all(word in message for word in (str(folder), name, *words)), message


def test_without_an_index_what_is_missing_is_still_named(folder):
    remove(folder, INDEX)
    edit_tensors(folder / SHARD, lambda all: all.pop(NORM))
    assert f"{SHARD} lacks the tensor {NORM}" in refusal(folder)
    remove(folder, SHARD)
    assert f"{SHARD} is missing" in refusal(folder)
    remove(folder, "*.safetensors")
    assert "Download the weights" in refusal(folder)


def test_a_base_model_is_refused_for_its_experts(folder):
    def as_in_base(all):
        for name, tensor in all.items():
            if name.endswith(".scale"):
                all[name] = torch.ones(2, 3)
            elif ".experts." in name:
                all[name] = torch.zeros(len(tensor), 2 * tensor.shape[1]).to(torch.float8_e4m3fn)

    for file in folder.glob("*.safetensors"):
        edit_tensors(file, as_in_base)
    message = refusal(folder)
    assert all(word in message for word in ("experts.0.w1.weight", "F8_E4M3", "unsupported", "base models"))


def test_the_folder_that_was_meant_is_suggested(folder):
    assert f"Did you mean {folder}?" in refusal(folder.parent)
    assert "Name the folder" in refusal(folder / SHARD)
    assert "There is no folder" in refusal(folder / "typo")


def test_no_code_is_run(folder, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Marker()))
    (folder / "modeling.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    settings(auto_map={"AutoConfig": "modeling.Config"})(folder / CONFIG)
    describe(folder)
    place("pytorch_model.bin")(folder / INDEX)
    assert "no safetensors file" in refusal(folder)
    remove(folder, "model[.-]*")
    assert "pytorch_model.bin looks like a pickle" in refusal(folder)
    assert not (tmp_path / "ran").exists()


def as_snapshot(folder):
    (folder.parent / "blobs").mkdir()
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(folder.parent / "blobs" / str(number))
        file.symlink_to(f"../blobs/{number}")


def sharded(*files, index=False):
    def reshard(folder):
        everything = all_tensors(folder)
        remove(folder, "model*")
        places = {name: files[number % len(files)] for number, name in enumerate(everything)}
        for file in files:
            (folder / file).parent.mkdir(exist_ok=True)
            save_file({name: everything[name] for name in places if places[name] == file}, folder / file)
        (folder / "._model.safetensors").write_text("left by macOS")
        if index:
            (folder / INDEX).write_text(json.dumps({"weight_map": places}))

    return reshard


def all_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


LAYOUTS = {
    "snapshot of relative links": as_snapshot,
    "single file": sharded("model.safetensors"),
    "single file of another name": sharded("weights.safetensors"),
    "shards without an index": sharded("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"),
    "shards that count from 0": sharded("part-0-of-2.safetensors", "part-1-of-2.safetensors"),
    "scattered tensors": sharded("a.safetensors", "b c.safetensors", "more/d.safetensors", index=True),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_layouts_give_the_same_bytes(v4_folder, folder, layout):
    LAYOUTS[layout](folder)
    checkpoint, expected = describe(folder)[0], all_tensors(v4_folder)
    assert checkpoint.tensors.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(torch.from_numpy(checkpoint.read(name)), tensor.view(torch.uint8)), name


def test_the_blob_behind_a_damaged_link_is_named(folder):
    as_snapshot(folder)
    blob = (folder / SHARD).resolve()
    os.truncate(blob, 100)
    assert f"Delete {blob} and download" in refusal(folder)


def replace_with_twin(file):
    twin = shutil.copy2(file, file.with_name("twin"))
    flip_last_bit(twin)
    twin.replace(file)


@pytest.mark.parametrize("change", [flip_last_bit, replace_with_twin, lambda file: os.truncate(file, 100)])
def test_a_file_that_changes_while_loading_is_refused(folder, change):
    checkpoint = open_checkpoint(folder)
    checkpoint.read(SINK)
    change(folder / SHARD)
    with pytest.raises(CheckpointError, match=f"{SHARD} changed while it was being loaded"):
        checkpoint.read(NORM)


def test_dense_weights_ask_for_no_huge_pages(tmp_path):
    (tmp_path / CONFIG).write_text("{}")
    table = torch.ones(4096, 1024, dtype=torch.bfloat16)
    save_file({"embed.weight": table}, tmp_path / "model.safetensors")
    data = open_checkpoint(tmp_path).read("embed.weight")
    assert torch.equal(torch.from_numpy(data), table.view(torch.uint8))
    middle = data.ctypes.data + data.size // 2
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = (flags.split() for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16))
    assert "hg" not in flags


@pytest.mark.parametrize(
    ("release", "count", "size", "experts"),
    [  # the published figures
        ("flash", 69_187, 159_609_485_896, 43 * 256),
        ("flash-0731", 72_317, 166_878_536_440, 43 * 256),
        ("pro", 145_116, 864_704_792_696, 61 * 384),
    ],
)
def test_every_tensor_of_a_real_release_is_accounted_for(shared_data, tmp_path, release, count, size, experts):
    source = shared_data / "deepseek-v4" / release
    shutil.copyfile(source / CONFIG, tmp_path / CONFIG)
    manifest = json.loads(gzip.decompress((source / "manifest.json.gz").read_bytes()))
    for name, entry in manifest.items():
        write_sparse(tmp_path / name, entry["tensors"])
    places = {tensor: name for name, entry in manifest.items() for tensor in entry["tensors"]}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))

    checkpoint, architecture = describe(tmp_path)
    assert (len(checkpoint.tensors), sum(each.size for each in checkpoint.tensors.values())) == (count, size)
    shape = architecture.experts
    routed = [each.size for name, each in checkpoint.tensors.items() if name.startswith("l") and ".experts." in name]
    assert (shape.count, shape.total_bytes) == (experts, sum(routed))
    last = architecture.read_expert(shape.layers - 1, shape.per_layer - 1)
    assert sum(plane.size for matrix in last for plane in matrix.planes) == shape.mean_bytes
