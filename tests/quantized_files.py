"""Rewrites a folder of float weights in the layouts of real quantised releases.

Nothing here uses ktlite's decoders: the weights that it returns follow from the codes and scales that it chose.
"""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

E4M3 = torch.float8_e4m3fn
INDEX = "model.safetensors.index.json"
FP4_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def round_to_fp4(scaled):
    """The packed codes, and their values."""
    sizes = (scaled.abs()[..., None] - FP4_SIZES).abs().argmin(-1)
    codes = (sizes + 8 * (scaled < 0)).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, FP4_SIZES[sizes] * scaled.sign()


def round_to_fp8(scaled):
    codes = scaled.clamp(-448, 448).to(E4M3)
    return codes, codes.float()


def block_maxima(weights, height, width):
    padded = torch.nn.functional.pad(weights.abs(), (0, -weights.shape[1] % width, 0, -len(weights) % height))
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).amax((1, 3))


def spread(scales, weights, height, width):
    return scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(weights), : weights.shape[1]]


def divided(weights, factors):
    return torch.where(factors == 0, 0, weights / factors)


def nvfp4(weights, is_modelopt):
    whole = weights.abs().max().clamp_min(1e-12) / (6 * 448)
    scales = (block_maxima(weights, 1, 16) / 6 / whole).clamp(2**-9, 448).to(E4M3)
    if is_modelopt:
        factors = spread(scales.float() * whole, weights, 1, 16)
        others = {"weight_scale_2": whole, "input_scale": torch.tensor(0.37)}
    else:
        factors = spread(scales.float() / (1 / whole), weights, 1, 16)
        others = {"weight_global_scale": 1 / whole[None], "input_global_scale": torch.tensor([53.0])}
    codes, values = round_to_fp4(weights / factors)
    return {"weight" if is_modelopt else "weight_packed": codes, "weight_scale": scales, **others}, values * factors


def microscaled(weights, rounding, largest, codes_name, scales_name):
    exponents = (block_maxima(weights, 1, 32) / largest).log2().ceil().clamp_min(-127)
    factors = spread(torch.exp2(exponents), weights, 1, 32)
    codes, values = rounding(divided(weights, factors))
    return {codes_name: codes, scales_name: (exponents + 127).to(torch.uint8)}, values * factors


def fp8(weights, block, scales_name, dtype=torch.float32, shape=None):
    scales = (block_maxima(weights, *block).clamp_min(1e-10) / 448).to(dtype)
    factors = spread(scales.float(), weights, *block)
    codes, values = round_to_fp8(weights / factors)
    return {"weight": codes, scales_name: scales if shape is None else scales.reshape(shape)}, values * factors


def fp8_tensor(weights):
    tensors, values = fp8(weights, weights.shape, "weight_scale", shape=())
    return tensors | {"input_scale": torch.tensor(0.37)}, values


def fp8_block_modelopt(weights):
    return fp8(weights, (128, 128), "weight_scale", shape=(-(-len(weights) // 128), 1, -1, 1))


# Each gives a matrix's tensors by their suffixes, and the float32 weights that those mean.
LAYOUTS = {
    "nvfp4_modelopt": lambda weights: nvfp4(weights, is_modelopt=True),
    "nvfp4_ct": lambda weights: nvfp4(weights, is_modelopt=False),
    "mxfp4_ct": lambda weights: microscaled(weights, round_to_fp4, 6, "weight_packed", "weight_scale"),
    "mxfp4_quark": lambda weights: microscaled(weights, round_to_fp4, 6, "weight", "weight_scale"),
    "mxfp8_minimax": lambda weights: microscaled(weights, round_to_fp8, 448, "weight", "weight_scale_inv"),
    "mxfp8_ct": lambda weights: microscaled(weights, round_to_fp8, 448, "weight", "weight_scale"),
    "fp8_block_f32": lambda weights: fp8(weights, (128, 128), "weight_scale_inv"),
    "fp8_block_bf16": lambda weights: fp8(weights, (128, 128), "weight_scale_inv", torch.bfloat16),
    "fp8_block_ct": lambda weights: fp8(weights, (128, 128), "weight_scale", torch.bfloat16),
    "fp8_block_modelopt": fp8_block_modelopt,
    "fp8_tensor": fp8_tensor,
    "fp8_channel": lambda weights: fp8(weights, (1, weights.shape[1]), "weight_scale", torch.bfloat16),
}


def quantize_folder(source, target, layout_of, quantization_config=None):
    """`layout_of(module)` names a matrix's layout, or is None to leave it. Returns all weights, dequantised.

    A stack of experts is left as it is. The scales go to another file than their codes, as they may in a release.
    """
    originals = {name: each for file in sorted(source.glob("*.safetensors")) for name, each in load_file(file).items()}
    main, scales, weights = {}, {}, {}
    for name, tensor in originals.items():
        module = name.removesuffix(".weight")
        layout = layout_of(module) if module != name and tensor.dim() == 2 else None
        if layout is None:
            main[name] = tensor
            weights[name] = tensor.float() if tensor.is_floating_point() else tensor
            continue
        parts, weights[name] = LAYOUTS[layout](tensor.float())
        for suffix, part in parts.items():
            (scales if "scale" in suffix else main)[f"{module}.{suffix}"] = part.contiguous()
    _copy_settings(source, target, quantization_config)
    files = {"model-00001-of-00002.safetensors": main, "model-00002-of-00002.safetensors": scales}
    for file, tensors in files.items():
        save_file(tensors, target / file, {"format": "pt"})
    weight_map = {name: file for file, tensors in files.items() for name in tensors}
    (target / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return weights


def write_dequantized(source, folder, weights):
    """The folder that transformers can read, from what `quantize_folder` returned."""
    _copy_settings(source, folder, None)
    save_file(
        {name: each.contiguous() for name, each in weights.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return folder


def _copy_settings(source, target, quantization_config):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors", INDEX), dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    config.pop("quantization_config", None)
    if quantization_config:
        config["quantization_config"] = quantization_config
    (target / "config.json").write_text(json.dumps(config))
