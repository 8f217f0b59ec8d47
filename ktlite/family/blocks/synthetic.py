"""The synthetic checkpoints of families that name their tensors as transformers does."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from ktlite.checkpoint.checkpoint import Expected
from ktlite.family.synthetic import Layout, Part, Role, role_by_ending

NVFP4 = Layout("weight", "U8", "weight_scale", "F8_E4M3", (1, 16), "weight_scale_2", "input_scale")  # ModelOpt's
MXFP4 = Layout("weight_packed", "U8", "weight_scale", "U8", (1, 32))  # compressed-tensors'
MXFP8 = Layout("weight", "F8_E4M3", "weight_scale", "U8", (1, 32))
BLOCK_FP8 = Layout("weight", "F8_E4M3", "weight_scale_inv", "BF16", (128, 128))

_ENDINGS = {
    "embed_tokens.weight": Role.EMBEDDING,
    "lm_head.weight": Role.HEAD,
    ".gate.weight": Role.ROUTER,
    **dict.fromkeys(("o_proj.weight", "out_proj.weight", "down_proj.weight", "w2.weight"), Role.QUIET),
    "bias": Role.ZEROS,
}


def parts_of(
    tensors: Mapping[str, Expected], endings: Mapping[str, Role], storage_of: Callable[[str], str | Layout]
) -> dict[str, Part]:
    """`endings` give the roles of the norms and other particular tensors. Routers count in the order of `tensors`."""
    routers = count()
    endings = {**endings, **_ENDINGS}
    parts = {}
    for name, expected in tensors.items():
        role = role_by_ending(name, endings)
        parts[name] = Part(expected.shape, storage_of(name), role, next(routers) if role is Role.ROUTER else 0)
    for name, router in list(parts.items()):
        if router.role is Role.ROUTER:
            layer_name = name.rsplit(".", 3)[0]
            norm = f"{layer_name}.post_attention_layernorm.weight"
            parts[norm] = parts[norm]._replace(layer=router.layer, feeds_router=True)
    return parts


def nvfp4_config(*plain: str) -> dict[str, Any]:
    """ModelOpt's `quantization_config`. `plain` are wildcards for the modules that it leaves as they are."""
    numbers = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": NVFP4.block[1]}
    return {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": numbers, "input_activations": numbers}},
        "ignore": ["lm_head", *plain],
    }


def modelopt_files(config: dict[str, Any]) -> dict[str, Any]:
    """Some engines read this file in place of the config's key."""
    given = config["quantization_config"]
    if given["quant_method"] != "modelopt":
        return {}
    quantization = {"quant_algo": "NVFP4", "group_size": NVFP4.block[1], "exclude_modules": given["ignore"]}
    return {"hf_quant_config.json": {"quantization": quantization | {"kv_cache_quant_algo": None}}}
