"""Random Qwen3.5 and MiniMax-M3 checkpoints that can see, prompts with pictures, and transformers' logits."""

import hashlib
import json
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from ktlite.messages import Picture, Span
from tests.checkpoints import Draws, random_ids
from tests.ktlite.models.minimax.checkpoints import transformers_model, write_m3
from tests.ktlite.models.qwen3_5.checkpoints import Reference, write_qwen

IMAGE_TOKEN = 299
MEAN = [0.4, 0.5, 0.6]
STD = [0.3, 0.25, 0.2]
QWEN_VISION = {
    "depth": 2,
    "hidden_size": 48,
    "num_heads": 2,
    "intermediate_size": 40,
    "patch_size": 16,
    "num_position_embeddings": 25,
    "out_hidden_size": 128,
    "deepstack_visual_indexes": [],
}
# RoPE leaves two channels of each head alone, as at the true width.
M3_VISION = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 2,
    "intermediate_size": 40,
    "layer_norm_eps": 0.01,
    "rope_theta": 100.0,
    "img_token_compression_config": {"image_token_compression_method": "patch_merge", "spatial_merge_size": 2},
}


def layers(draw, prefix, shapes):
    """Linear layers and norms, each with a bias."""
    tensors = {}
    for name, shape in shapes.items():
        weight = draw.norm(*shape) if len(shape) == 1 else draw.dense(shape[0], int(np.prod(shape[1:]))).view(shape)
        tensors[f"{prefix}{name}.weight"] = weight
        tensors[f"{prefix}{name}.bias"] = draw.normal(shape[0], scale=0.2).bfloat16()
    return tensors


def rewrite(folder, tensors=(), **config):
    """Adds or replaces tensors and keys of the config. None removes a tensor."""
    merged = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()} | dict(tensors)
    save_file({name: each for name, each in merged.items() if each is not None}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return folder


def write_seeing_qwen(folder):
    draw = Draws(1)
    ends = {"patch_embed.proj": (48, 3, 2, 16, 16), "merger.norm": (48,)}
    ends |= {"merger.linear_fc1": (192, 192), "merger.linear_fc2": (128, 192)}
    block = {"norm1": (48,), "norm2": (48,), "attn.qkv": (144, 48), "attn.proj": (48, 48)}
    block |= {"mlp.linear_fc1": (40, 48), "mlp.linear_fc2": (48, 40)}
    tensors = layers(draw, "model.visual.", ends) | {"model.visual.pos_embed.weight": draw.normal(25, 48).bfloat16()}
    for number in range(2):
        tensors |= layers(draw, f"model.visual.blocks.{number}.", block)
    # Random linear attention magnifies the features' rounding fortyfold, unless they outweigh what it adds to them.
    tensors["model.visual.merger.linear_fc2.weight"] *= 8
    return rewrite(write_qwen(folder), tensors, vision_config=QWEN_VISION, image_token_id=IMAGE_TOKEN)


def write_seeing_m3(folder):
    draw = Draws(1)
    tower = "vision_tower.vision_model."
    block = {f"self_attn.{part}_proj": (64, 64) for part in ("q", "k", "v", "out")}
    block |= {"layer_norm1": (64,), "layer_norm2": (64,), "mlp.fc1": (40, 64), "mlp.fc2": (64, 40)}
    tensors = layers(draw, tower, {"pre_layrnorm": (64,)})
    tensors[f"{tower}embeddings.patch_embedding.weight"] = draw.normal(64, 3, 2, 14, 14, scale=0.03)
    tensors |= layers(draw, "multi_modal_projector.", {"linear_1": (56, 64), "linear_2": (160, 56)})
    tensors |= layers(draw, "patch_merge_mlp.", {"linear_1": (56, 640), "linear_2": (160, 56)})
    for number in range(2):
        tensors |= layers(draw, f"{tower}encoder.layers.{number}.", block)
    config = {"vision_config": M3_VISION, "projector_hidden_size": 56, "image_token_index": IMAGE_TOKEN}
    return rewrite(write_m3(folder), tensors, **config)


def span_of(pixels, start, length):
    """`pixels` are uint8 [height, width, 3]."""
    picture = Picture(width=pixels.shape[1], height=pixels.shape[0], pixels=pixels.tobytes())
    digest = hashlib.sha256(repr(pixels.shape).encode() + picture.pixels).digest()
    return Span(start=start, length=length, digest=digest, picture=picture)


class Prompt(NamedTuple):
    ids: list[int]
    spans: list[Span]

    @classmethod
    def of(cls, side, *parts):
        """A part is a length of text, or a picture's rows and columns of tokens and its seed."""
        ids, spans = [], []
        for part in parts:
            if isinstance(part, int):
                ids += [token % IMAGE_TOKEN for token in random_ids(part, len(ids))]
            else:
                rows, columns, seed = part
                pixels = np.random.default_rng(seed).integers(0, 256, (rows * side, columns * side, 3), np.uint8)
                spans.append(span_of(pixels, len(ids), rows * columns))
                ids += [IMAGE_TOKEN] * (rows * columns)
        return cls(ids, spans)


def image_inputs(prompt, patch):
    """As transformers' processors make them: cell by cell, and each patch as (channel, frame, y, x)."""
    patches, grids = [], []
    for span in prompt.spans:
        picture = span.picture
        pixels = torch.tensor(np.frombuffer(picture.pixels, np.uint8)).view(picture.height, picture.width, 3)
        image = ((pixels / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(2, 0, 1)
        rows, columns = picture.height // patch, picture.width // patch
        cut = image.reshape(3, rows // 2, 2, patch, columns // 2, 2, patch).permute(1, 4, 2, 5, 0, 3, 6)
        patches.append(cut.reshape(rows * columns, 3, 1, -1).repeat(1, 1, 2, 1).flatten(1))
        grids.append([1, rows, columns])
    return {"pixel_values": torch.cat(patches), "image_grid_thw": torch.tensor(grids)} if patches else {}


def _mend_old_m3(model):
    """Unlike 5.27, transformers 5.17 lacks RoPE's third axis, and lets one image's patches see another's."""
    rope = model.vision_tower.rotary_emb
    pairs = M3_VISION["hidden_size"] // M3_VISION["num_attention_heads"] // 6
    rope.inv_freq = rope.config.rope_parameters["rope_theta"] ** (-torch.arange(pairs) / pairs)
    rope.recomposition_frequencies = lambda angles: angles.flatten(1).repeat(1, 2)
    encode = model.get_image_features

    def encode_each(pixel_values, image_grid_thw, **_):
        images = pixel_values.split(image_grid_thw.prod(1).tolist())
        outputs = [encode(image, grid[None]) for image, grid in zip(images, image_grid_thw, strict=True)]
        outputs[0].pooler_output = torch.cat([each.pooler_output for each in outputs])
        return outputs[0]

    model.get_image_features = encode_each


class M3Reference:
    side = 28

    def __init__(self, folder):
        self.model = transformers_model(folder)
        if "2D" in self.model.model.vision_tower.rotary_emb.__doc__:
            _mend_old_m3(self.model.model)

    def logits(self, prompt):
        return self.model(input_ids=torch.tensor([prompt.ids]), use_cache=False, **image_inputs(prompt, 14)).logits[0]


class QwenReference:
    side = 32

    def __init__(self, folder):
        from transformers import Qwen3_5MoeConfig, Qwen3_5MoeForConditionalGeneration

        self.text = Reference(folder)
        config = Qwen3_5MoeConfig(**json.loads((folder / "config.json").read_text()))
        model = Qwen3_5MoeForConditionalGeneration(config)
        self.model = self.text._filled(model, lambda name: name.replace(".language_model", ""))

    def inputs(self, prompt):
        ids = torch.tensor([prompt.ids])
        return {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE_TOKEN).int(), **image_inputs(prompt, 16)}

    def logits(self, prompt):
        self.model.model.rope_deltas = None
        return self.model(use_cache=False, **self.inputs(prompt)).logits[0]

    def draft_logits(self, prompt, count):
        """The MTP head's, which reads a picture's embeddings at their own three positions."""
        inputs = self.inputs(prompt)
        positions, _ = self.model.model.get_rope_index(
            inputs["input_ids"], mm_token_type_ids=inputs["mm_token_type_ids"], image_grid_thw=inputs["image_grid_thw"]
        )
        outputs = self.model.model(use_cache=False, output_hidden_states=True, position_ids=positions, **inputs)
        following = outputs.hidden_states[0][0, 1:]
        return self.text.drafts_from(following, outputs.last_hidden_state[0, :-1], positions[..., 1:], count)
