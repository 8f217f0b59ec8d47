import gzip
import json
from itertools import product

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ktlite.experts.prefill import PrefillExperts
from ktlite.family.synthetic import Role
from ktlite.models.deepseek_v41.config import TextConfig
from ktlite.tools.synthetic import write_checkpoint
from ktlite.tools.synthetic.description import families, model_config
from ktlite.tools.synthetic.safetensors_files import shards_of
from tests.ktlite.engine.harness import DEVICES, running

IDS = list(range(500, 530))


def stored_at_full_depth(width, draft=None):
    config = model_config(width, None, None, None, draft)
    shards = shards_of(families()[config["model_type"]].parts(config, draft))
    return config, {name: tensor[:2] for shard in shards.values() for name, tensor in shard.items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("width", "draft"), [("v4.1-tiny", "dspark"), ("m2.5-tiny", None), ("m3-tiny", None), ("qwen-tiny", "mtp")]
)
def test_it_counts_and_replays_the_trace(tmp_path, monkeypatch, device, width, draft):
    config = model_config(width, None, None, None)
    sizes = families()[config["model_type"]].sizes(config)
    trace = np.random.default_rng(0).random((50, sizes.scored_layers, 12)).argsort()[..., : sizes.top_k]
    np.savez(tmp_path / "trace.npz", experts=trace)
    folder = write_checkpoint(
        tmp_path / "model", width, experts=12, trace=tmp_path / "trace.npz", draft=draft, draft_accuracy=1
    )
    with running(folder, device=device, precision="fast", speculate=draft or "off", gpu_experts=12) as harness:
        scores = []
        start = PrefillExperts.start
        monkeypatch.setattr(PrefillExperts, "start", lambda *given: scores.append(given[3].cpu()) or start(*given))
        assert harness.generate(IDS, 16, prompt_logprobs=True) == list(range(530, 546))
        status = harness.engine.status()
    chosen = torch.stack(scores[: sizes.scored_layers], 1).topk(sizes.top_k).indices.sort().values
    np.testing.assert_array_equal(chosen, np.sort(trace[np.array(IDS) % 50]))
    assert status.accepted_tokens == status.drafted_tokens and bool(status.drafted_tokens) == bool(draft)


@pytest.mark.parametrize(
    ("width", "asked", "expected"),
    [
        ("tiny", None, 0.7),
        ("v4.1-tiny", 0.5, 0.5),
        ("m2.5-tiny", 0.3, 0.3),
        ("m3-tiny", 0.9, 0.9),
        ("qwen-tiny", None, 0.7),
    ],
)
def test_a_router_on_the_input_of_the_layer_before_is_right_as_often_as_asked(
    tmp_path, monkeypatch, width, asked, expected
):
    config = model_config(width, None, None, None)
    family = families()[config["model_type"]]
    top_k = family.sizes(config).top_k
    write_checkpoint(tmp_path, width, guess_accuracy=asked)
    stored = {name: each for file in tmp_path.glob("*.safetensors") for name, each in load_file(file).items()}
    routers = [stored[name].float() for name, part in family.parts(config, None).items() if part.role is Role.ROUTER]
    with running(tmp_path, precision="fast", speculate="off", gpu_experts=32) as harness:
        calls = []
        start = PrefillExperts.start
        monkeypatch.setattr(
            PrefillExperts, "start", lambda *given: calls.append((given[2].clone(), given[3].clone())) or start(*given)
        )
        assert harness.generate(list(range(500, 628)), 1, prompt_logprobs=True) == [628]
    inputs, logits = zip(*calls[: len(routers)], strict=True)
    guessed = torch.stack([x.float() @ router.T for x, router in zip(inputs, routers[1:], strict=False)]).topk(top_k)
    chosen = torch.stack(logits[1:]).topk(top_k)
    right = (guessed.indices[..., None] == chosen.indices[..., None, :]).any(-1)
    assert right.float().mean().item() == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("width", "draft", "release"),
    [
        ("m3", None, "minimax-m3/mxfp4"),
        ("m2.5", None, "minimax-m2/nvfp4"),
        ("qwen-397b", "mtp", "qwen3.5/397b-nvfp4"),
        ("qwen-35b", "mtp", "qwen3.5/35b-fp8"),
    ],
)
def test_full_depth_has_the_published_tensors(shared_data, width, draft, release):
    """But for those of images, and the scales of other engines' KV caches."""
    published = {
        pattern.format(l=layer, e=expert): (tuple(entry["shape"]), entry["dtype"])
        for pattern, entry in json.loads((shared_data / release / "tensors.json").read_text()).items()
        if not any(word in pattern for word in ("visual", "vision", "projector", "patch_merge", "k_scale", "v_scale"))
        for layer, expert in product(entry.get("l", [0]), range(entry.get("experts", 1)))
    }
    _, tensors = stored_at_full_depth(width, draft)
    assert not tensors.items() ^ published.items()


def test_v41_at_full_depth_lacks_only_images_and_most_rows_of_its_tables(shared_data):
    folder = shared_data / "deepseek-v4.1/flash"
    config, tensors = stored_at_full_depth("v4.1", "dspark")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    smaller = {key: config["text_config"][key] for key in text if key.startswith("engram") and "vocab" in key}
    smaller["engram_num_embeddings"] = config["text_config"]["engram_num_embeddings"]
    assert msgspec.convert(config["text_config"], TextConfig) == msgspec.convert(text | smaller, TextConfig)
    published = {
        name: (tuple(tensor["shape"]), tensor["dtype"])
        for header in json.loads(gzip.decompress((folder / "manifest.json.gz").read_bytes())).values()
        for name, tensor in header["tensors"].items()
        if not name.startswith(("vision.", "aligner.", "image_")) and not name.endswith("bias_vl")
    }
    differing = {name for name, _ in tensors.items() ^ published.items()}
    assert differing == {f"layers.{layer}.engram.embed.{part}" for layer in (1, 14) for part in ("weight", "scale")}
