"""What the synthetic checkpoints of V4 and V4.1 have in common."""

from collections.abc import Mapping
from typing import Any

from ktlite.checkpoint.checkpoint import FLOATS, Expected
from ktlite.family.synthetic import Layout, Part, Role, Sizes, identity_size, role_by_ending
from ktlite.models.deepseek.config import MOST_DRAFTS

DSPARK_BLOCKS = 3
# Counting from <think> gives one word of reasoning, and then an answer of words alone.
CONTROLS = {
    0: "<｜begin▁of▁sentence｜>",
    1: "<｜end▁of▁sentence｜>",
    2: "<｜User｜>",
    3: "<｜Assistant｜>",
    4: "｜DSML｜",
    5: "<think>",
    7: "</think>",
}

_OUTSIDE_LAYERS = {"embed.weight": Role.EMBEDDING, "head.weight": Role.HEAD}
_ENDINGS = {
    "ffn.gate.weight": Role.ROUTER,
    "tid2eid": Role.HASH_TABLE,
    "e_proj.weight": Role.DRAFT_EMBEDDING,
    **dict.fromkeys(("markov_w1.weight", "markov_head.embed.weight"), Role.MARKOV_IN),
    **dict.fromkeys(("markov_w2.weight", "markov_head.head.weight"), Role.MARKOV_OUT),
    "confidence_head.proj.weight": Role.CONFIDENCE,
    **dict.fromkeys(("w2.weight", "wo_b.weight", "h_proj.weight", "engram.wkv.weight"), Role.QUIET),
    **dict.fromkeys(("norm.weight", "q_weight", "k_weight"), Role.ONES),
    "_scale": Role.TENTHS,
    **dict.fromkeys(("_base", ".bias", ".bias_vl"), Role.ZEROS),
}
_IN_FLOAT32 = ("attn_sink", ".ape", ".bias", ".bias_vl")


def sizes_of(config: dict[str, Any]) -> Sizes:
    return Sizes(
        layers=config["num_hidden_layers"],
        scored_layers=config["num_hidden_layers"] - config.get("num_hash_layers", 0),
        experts=config["n_routed_experts"],
        top_k=config["num_experts_per_tok"],
        hidden=config["hidden_size"],
        inter=config["moe_intermediate_size"],
        vocabulary=config["vocab_size"],
        positions=config["max_position_embeddings"],
    )


def dspark_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "dspark_block_size": MOST_DRAFTS,
        "dspark_noise_token_id": config["vocab_size"] - 481,
        "dspark_target_layer_ids": list(range(config["num_hidden_layers"]))[-3:],
        "dspark_markov_rank": min(identity_size(config["hidden_size"]), 256),
    }


def parts_of(tensors: Mapping[str, Expected], sizes: Sizes) -> dict[str, Part]:
    """From the tensors that the family expects, where each quantised matrix has a `.scale`."""
    parts = {}
    for name, (shape, dtypes, *_) in tensors.items():
        if name.endswith(".scale"):
            continue
        role = _OUTSIDE_LAYERS.get(name) or role_by_ending(name, _ENDINGS)
        storage: str | Layout = dtypes[0]
        if scales := tensors.get(name.removesuffix("weight") + "scale"):
            shape = (shape[0], shape[1] if dtypes[0] == "F8_E4M3" else 2 * shape[1])
            block = (shape[0] // scales.shape[0], shape[1] // scales.shape[1])
            storage = Layout("weight", dtypes[0], "scale", "F8_E8M0", block)
        elif dtypes == FLOATS and ("hc_" in name or name.endswith(_IN_FLOAT32)):
            storage = "F32"
        feeds_router = name.endswith(".ffn_norm.weight")
        layer = _scored_layer(name, sizes) if role is Role.ROUTER or feeds_router else 0
        parts[name] = Part(shape, storage, role, layer, feeds_router)
    return parts


def _scored_layer(name: str, sizes: Sizes) -> int:
    group, number, *_ = name.split(".")
    layer = sizes.layers + int(number) if group == "mtp" else int(number)
    return layer - (sizes.layers - sizes.scored_layers)
