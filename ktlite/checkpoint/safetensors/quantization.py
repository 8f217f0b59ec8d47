"""What a config says about quantisation: its `quantization_config`, or ModelOpt's hf_quant_config.json.

Each matrix's own tensors decide its format, because the publishers' lists of layers are often wrong. So this only
refuses the methods that change the maths.
"""

from typing import Any, ClassVar

from msgspec import Struct

_METHODS = ("modelopt", "modelopt_fp4", "compressed-tensors", "quark", "fp8", "mxfp8")
_ALGORITHMS = (
    "NVFP4",
    "W4A16_NVFP4",
    "MXFP4",
    "MXFP8",
    "FP8",
    "FP8_PB_WO",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "MIXED_PRECISION",
)
_BLOCKS = ([128, 128], [1, 32])
_FP8_KINDS = ("e4m3", "float8_e4m3fn")

_HARMLESS_PATTERNS = {
    "which matrices have which format": """
        config_groups format quantized_layers group_size global_quant_config layer_quant_config layer_type_quant_config
        weight_per_tensor scale_fmt ignore ignored_layers exclude exclude_modules modules_to_*convert""",
    "how other engines round activations and the KV cache": """
        activation_scheme act_per_tensor kv_cache_* softmax_quant_spec""",
    "who wrote the files, and how to load them there": """
        producer version quantization_status global_compression_ratio quant_mode export dequantize""",
}


class Quantization(Struct, frozen=True):
    quant_method: str | None = None
    quant_algo: str | None = None  # ModelOpt's
    weight_block_size: list[int] | None = None
    fmt: str | None = None

    # Rotated weights need rotated inputs, and sparse ones are stored in another way.
    fixed: ClassVar[dict[str, Any]] = {
        "transform_config": {},
        "sparsity_config": {},
        "has_zero_point": False,
        "pre_quant_scale": False,
    }
    harmless: ClassVar = tuple(" ".join(_HARMLESS_PATTERNS.values()).split())

    def __post_init__(self) -> None:
        supported = {
            "quant_method": _METHODS,
            "quant_algo": _ALGORITHMS,
            "weight_block_size": _BLOCKS,
            "fmt": _FP8_KINDS,
        }
        for key, choices in supported.items():
            if (value := getattr(self, key)) is not None and value not in choices:
                raise ValueError(f"{key} is {value!r}, and only {', '.join(map(repr, choices))} are supported")


class ModelOptFile(Struct, frozen=True):
    """hf_quant_config.json, which older exports have in place of `quantization_config`."""

    quantization: Quantization | None = None

    harmless: ClassVar = ("producer",)
