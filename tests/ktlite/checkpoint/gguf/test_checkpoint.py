import hashlib
import os
import shutil

import numpy as np
import pytest

from ktlite.checkpoint.checkpoint import RELEASE_KEY
from ktlite.checkpoint.locate import locate
from ktlite.config import Config
from ktlite.engine.assembly import describe_model
from ktlite.errors import CheckpointError
from ktlite.models import open_model

STACK = "blk.1.ffn_up_exps.weight"
EXPERT = "model.layers.1.block_sparse_moe.experts.{}.up.weight"


def load(path):
    checkpoint = open_model(locate(str(path)))
    describe_model(checkpoint, Config())
    checkpoint.check_downloads()
    return {name: checkpoint.read(name).tobytes() for name in checkpoint.tensors}


def refusal(path):
    with pytest.raises(CheckpointError) as error:
        load(path)
    return str(error.value)


def overwrite(file, offset, data):
    with file.open("r+b") as stream:
        os.pwrite(stream.fileno(), data, offset)


@pytest.fixture
def file(granite_gguf, tmp_path):
    return granite_gguf.write(tmp_path / "one" / "m.gguf")


@pytest.fixture
def splits(granite_gguf, tmp_path):
    return sorted(granite_gguf.write(tmp_path / "my [models]" / "Q8_0" / "m.gguf", per_split=8).parent.iterdir())


def test_any_split_or_a_folder_names_the_model(file, splits):
    for name in ("mmproj-F16.gguf", "imatrix.gguf", "mtp-m.gguf", "._m.gguf", "config.json"):
        splits[0].with_name(name).touch()
    blob = shutil.copy(file, file.with_name("sha256-0a"))
    expected = load(file)
    for path in (*splits, splits[0].parent, splits[0].parents[1], blob):
        assert load(path) == expected


def test_a_folder_of_several_models_lists_them(file):
    other = shutil.copy(file, file.with_name("other.gguf"))
    assert refusal(file.parent).endswith(f"Name one:\n  {file}\n  {other}")


def test_safetensors_beside_a_gguf_file_win_if_they_have_a_config(file, granite_folder):
    folder = shutil.copytree(granite_folder, file.parent, dirs_exist_ok=True)
    assert open_model(locate(str(folder))).path == folder
    (folder / "config.json").unlink()
    assert locate(str(folder)) == file


def test_a_missing_short_renamed_or_foreign_split(splits, granite_gguf, tmp_path):
    third = splits[2].read_bytes()
    splits[2].unlink()
    assert f"{splits[2]} is missing: only 3 of 4" in refusal(splits[3])
    splits[2].write_bytes(third[:-100])
    assert f"{splits[2]} is cut short" in refusal(splits[0])
    shutil.copy(splits[1], splits[2])
    assert f"{splits[2]} is split 2 of 4, but its name makes it 3 of 4" in refusal(splits[0])
    assert "is split 1 of 4, but" in refusal(shutil.copy(splits[0], tmp_path / "alone.gguf"))
    for other, per_split in ((granite_gguf.changed(tensors={STACK: None}), 8), (granite_gguf, 9)):
        other.write(tmp_path / "other" / "m.gguf", per_split)
        shutil.copy(tmp_path / "other" / splits[2].name, splits[2])
        assert "a split of another model" in refusal(splits[0])


def test_a_mistyped_file_is_not_taken_for_a_repository():
    assert refusal("models/m.gguf").startswith("There is no file models/m.gguf")


@pytest.mark.parametrize(
    ("name", "start", "experts", "size", "shown"),
    [
        (EXPERT.format(3), 5000, 0, 1024, STACK),
        (EXPERT.format(3), 5000, 2, 0, STACK),
        (EXPERT.format(0), 0, 10, 0, STACK),
        ("model.layers.0.self_attn.q_proj.weight", 777, 0, 2000, "blk.0.attn_q.weight"),
        ("model.embed_tokens.weight", 100, 0, 4096, "token_embd.weight"),
    ],
)
def test_a_hole_is_named(file, name, start, experts, size, shown):
    stored = open_model(file).tensors[name]
    overwrite(file, stored.offset + start, bytes(experts * stored.size + size))
    assert f"has a hole of zeros in {shown}" in refusal(file)


@pytest.mark.parametrize("share", [0.01, 0.3, 0.9])
def test_an_unfilled_end_is_found_before_loading(file, share):
    size = file.stat().st_size
    os.truncate(file, int(size * (1 - share)))
    os.truncate(file, size)
    with pytest.raises(CheckpointError, match="has a hole"):
        open_model(file).check_downloads()


def test_a_dead_expert_and_dead_blocks_are_no_hole(file):
    tensors = open_model(file).tensors
    dead = tensors[EXPERT.format(9)]
    overwrite(file, dead.offset, bytes(dead.size))
    overwrite(file, tensors[EXPERT.format(2)].offset, bytes(2 * 34))
    assert load(file)[EXPERT.format(9)] == bytes(dead.size)


def test_a_scale_that_is_nan_is_named(file):
    overwrite(file, open_model(file).tensors[EXPERT.format(4)].offset + 5 * 34, np.float16("nan").tobytes())
    assert f"holds NaN or infinity in {STACK} ({EXPERT.format(4)})" in refusal(file)


@pytest.mark.parametrize("damaged", [0, 2])
def test_each_split_is_held_against_its_sha256(splits, tmp_path, monkeypatch, damaged):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (blobs := tmp_path / "blobs").mkdir()
    for split in splits:
        split.symlink_to(split.rename(blobs / hashlib.sha256(split.read_bytes()).hexdigest()))
    load(splits[0])
    data = splits[damaged].read_bytes()
    overwrite(splits[damaged], data.find(b"[PAD") if damaged == 0 else len(data) // 2, b"?!")
    assert f"{splits[damaged]} does not match the publisher's SHA-256" in refusal(splits[0])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "llama", "'llama', an unsupported architecture"),
        ("tokenizer.ggml.pre", "tekken", "'tekken', an unknown pre-tokenizer"),
        ("tokenizer.ggml.model", "llama", "tokenizer.ggml.model is 'llama'"),
        ("granitemoe.attention.clamp_kqv", 8.0, "sets granitemoe.attention.clamp_kqv, which ktlite does not follow"),
        ("granitemoe.rope.scaling.type", "yarn", "granitemoe.rope.scaling.type is 'yarn'"),
        ("granitemoe.rope.dimension_count", 16, "granitemoe.rope.dimension_count is 16, and only 32"),
        ("granitemoe.residual_scale", float("nan"), "granitemoe.residual_scale is nan"),
        ("granitemoe.expert_count", None, "granitemoe.expert_count is missing"),
        ("granitemoe.expert_count", 2**31 - 1, "granitemoe.expert_count has a bad value"),
        ("granitemoe.expert_count", 9, "which is not 9 experts"),
        ("granitemoe.block_count", 2**31 - 1, "no tensor of blk.2"),
        ("granitemoe.block_count", 1, "holds blk.1."),
        ("granitemoe.feed_forward_length", 64, "blk.0.ffn_gate_exps.weight"),
        ("deepseek4.expert_gating_func", 2, "deepseek4.expert_gating_func is 2"),
        ("deepseek4.swiglu_clamp_exp", [10.0, 7.0, 10.0], "is not the same in every layer"),
        ("deepseek4.swiglu_clamp_shexp", [0.0] * 3, "deepseek4.swiglu_clamp_shexp differs"),
        ("deepseek4.rope.scaling.yarn_log_multiplier", 0.1, "sets deepseek4.rope.scaling.yarn_log_multiplier"),
    ],
)
def test_a_key_that_is_not_followed_is_named(v4_gguf, granite_gguf, tmp_path, key, value, message):
    model = v4_gguf if key.startswith("deepseek4") else granite_gguf
    assert message in refusal(model.changed({key: value}).write(tmp_path / "m.gguf"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("blk.0.attn_kv.weight", "blk.0.attn_kv_latent.weight", "dialect of an early port"),
        ("blk.0.attn_kv.weight", "blk.0.attn_kv.bias", "holds blk.0.attn_kv.bias, for which the model has no use"),
    ],
)
def test_another_dialect_is_refused(v4_gguf, tmp_path, old, new, message):
    assert message in refusal(
        v4_gguf.changed(tensors={old: None, new: v4_gguf.tensors[old]}).write(tmp_path / "m.gguf")
    )


def test_antirez_s_dialect_is_the_same_model(v4_gguf, tmp_path):
    keys = {"swiglu_clamp_shexp": None, "vocab_size": 300, "nextn_predict_layers": 1}
    keys["attention.compress_ratios"] = [0, 4, 128, 0]
    other = v4_gguf.changed({f"deepseek4.{key}": value for key, value in keys.items()}).write(tmp_path / "ds4.gguf")
    assert open_model(other).config == open_model(v4_gguf.write(tmp_path / "mainline.gguf")).config
    assert describe_model(open_model(other), Config()).draft_head is None


def test_granite_s_fused_tensors_are_the_same_model(granite_gguf, file, tmp_path):
    tensors = {}
    for fused, parts in {"attn_qkv": "attn_q attn_k attn_v", "ffn_gate_up_exps": "ffn_gate_exps ffn_up_exps"}.items():
        names = [f"blk.1.{part}.weight" for part in parts.split()]
        arrays, kinds = zip(*(granite_gguf.tensors[name] for name in names), strict=True)
        tensors |= dict.fromkeys(names) | {f"blk.1.{fused}.weight": (np.concatenate(arrays, -2), kinds[0])}
    assert load(granite_gguf.changed(tensors=tensors).write(tmp_path / "fused.gguf")) == load(file)


@pytest.mark.parametrize(
    ("name", "keys", "release"),
    [
        ("V4.gguf", {"deepseek4.attention.compress_ratios": [0, 4, 128, 0]}, "first"),
        ("sha256-ab07319c", {}, "first"),
        ("V4.gguf", {"deepseek4.attention.compress_ratios": [0, 4, 128, 0, 0, 0]}, "0731"),
        ("V4.gguf", {"general.name": "DeepSeek V4 Flash 0731"}, "0731"),
        ("V4.gguf", {"quantize.imatrix.file": "gguf/Flash-0731-chat.dat"}, "0731"),
        ("V4-imatrix-0731.gguf", {}, "0731"),
    ],
)
def test_any_sign_of_0731_counts_unless_the_user_says_otherwise(v4_gguf, tmp_path, name, keys, release):
    file = v4_gguf.changed(keys, dict.fromkeys(v4_gguf.tensors)).write(tmp_path / name)
    releases = [open_model(file, asked).config[RELEASE_KEY] for asked in ("auto", "first", "0731")]
    assert releases == [release, "first", "0731"]
