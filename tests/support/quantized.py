"""Rewrites a folder of float safetensors in a quantized format, rounding to nearest.

`quantize_folder(folder, FORMATS["awq"])` returns the weights that the new files stand for, by their former names.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

FP8_MAX = 448.0
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
PROJECTIONS = r"(_proj|\.w[123]|_linear)\.weight$"


class Writer(NamedTuple):
    settings: dict
    encode: Callable  # From a weight's name and floats, to the tensors that are stored and the floats that they mean.
    file: str = "config.json"
    targets: str = PROJECTIONS


def quantize_folder(folder, writer, skipped=()):
    file = folder / "model.safetensors"
    stored = {}
    meant = {}
    for name, tensor in load_file(file).items():
        parts = {name: tensor}
        meant[name] = tensor
        if re.search(writer.targets, name) and not any(part in name for part in skipped):
            parts, meant[name] = writer.encode(name, tensor.float())
        stored |= {key: part.clone(memory_format=torch.contiguous_format) for key, part in parts.items()}
    meant = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in meant.items()}
    save_file(stored, file)
    settings = writer.settings
    if writer.file == "config.json":
        settings = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / writer.file).write_text(json.dumps(settings))
    return meant


def block_maxima(weight, block):
    """The largest magnitude in each block of a matrix, and the same again for each weight."""
    outputs, inputs = weight.shape[-2:]
    height = block[0] or outputs
    width = block[1] or inputs
    padded = pad(weight.abs(), (0, -inputs % width, 0, -outputs % height))
    maxima = padded.unflatten(-1, (-1, width)).amax(-1).unflatten(-2, (-1, height)).amax(-2).clamp(min=1e-8)
    return maxima, maxima.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :outputs, :inputs]


def fp8(name, weight, block, suffix="_scale_inv", activation_scale=None):
    """A size of None in `block` is the whole dimension."""
    maxima, for_each = block_maxima(weight, block)
    values = (weight / (for_each / FP8_MAX)).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    scales = maxima / FP8_MAX
    stored = {name: values, name + suffix: scales.squeeze() if block == (None, None) else scales}
    if activation_scale:
        stored[name.removesuffix("weight") + activation_scale] = torch.tensor(0.5)
    meant = values.float() * (for_each / FP8_MAX)
    return stored, meant.bfloat16() if (block[1] or weight.shape[-1]) % 32 else meant


def integers(weight, bits, group, symmetric, scale_dtype=torch.float16):
    """Codes [outputs, inputs], scales and zeros [outputs, groups], and the floats that they mean."""
    groups = weight.unflatten(-1, (-1, group or weight.shape[-1]))
    top = 2**bits - 1
    high = groups.abs().amax(-1) if symmetric else groups.amax(-1).clamp(min=0)
    low = -high if symmetric else groups.amin(-1).clamp(max=0)
    scales = ((high - low) / top).clamp(min=1e-6).to(scale_dtype)
    zeros = torch.full_like(high, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
    meant = (codes - zeros[..., None]) * scales[..., None]
    return codes.flatten(-2).long(), scales, zeros.long(), meant.flatten(-2)


def words(codes, bits):
    """Packs the last dimension into int32, lowest field first."""
    fields = pad(codes, (0, -codes.shape[-1] % (32 // bits))).unflatten(-1, (-1, 32 // bits))
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def awq(name, weight, group=32):
    codes, scales, zeros, meant = integers(weight, 4, group, symmetric=False)

    def packed(values):
        return words(values.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    module = name.removesuffix("weight")
    return {f"{module}qweight": packed(codes), f"{module}qzeros": packed(zeros), f"{module}scales": scales.T}, meant


def gptq(name, weight, bits, group, symmetric, version=1, scattered=False):
    inputs = weight.shape[1]
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) if scattered else torch.arange(inputs)
    codes, scales, zeros, meant = integers(weight[:, order], bits, group, symmetric)
    back = order.argsort()
    module = name.removesuffix("weight")
    stored = {
        f"{module}qweight": words(codes[:, back], bits).T,
        f"{module}qzeros": words(zeros.T - int(version == 1), bits),
        f"{module}scales": scales.T,
        f"{module}g_idx": (back // (group or inputs)).int(),
    }
    return stored, meant[:, back].bfloat16() if scattered else meant


def pack_quantized(name, weight, bits, group, symmetric):
    codes, scales, zeros, meant = integers(weight, bits, group, symmetric, torch.bfloat16)
    stored = {f"{name}_packed": words(codes, bits), f"{name}_scale": scales, f"{name}_shape": torch.tensor(codes.shape)}
    if not symmetric:
        stored[f"{name}_zero_point"] = words(zeros.T, bits).T
    return stored, meant


def int8(name, weight):
    codes, scales, _, meant = integers(weight, 8, None, True, torch.bfloat16)
    return {name: (codes - 128).to(torch.int8), f"{name}_scale": scales}, meant


def fp4_pairs(scaled):
    codes = (scaled[..., None] - FP4_VALUES).abs().argmin(-1)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8), FP4_VALUES[codes]


def mxfp4(name, weight):
    blocks = weight.mT.unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1).clamp(min=1e-8) / 6).log2().ceil()
    pairs, values = fp4_pairs(blocks / exponents.exp2()[..., None])
    meant = (values * exponents.exp2()[..., None]).flatten(-2).mT
    return {f"{name}_blocks": pairs, f"{name}_scales": (exponents + 127).to(torch.uint8)}, meant


def modelopt_nvfp4(name, weight):
    groups = weight.unflatten(-1, (-1, 16))
    overall = weight.abs().max() / (6 * FP8_MAX)
    scales = (groups.abs().amax(-1) / 6 / overall).clamp(2**-9, FP8_MAX).to(torch.float8_e4m3fn)
    factors = (scales.float() * overall)[..., None]
    pairs, values = fp4_pairs(groups / factors)
    stored = {name: pairs.flatten(-2), f"{name}_scale": scales, f"{name}_scale_2": overall}
    return stored, (values * factors).flatten(-2)


def gptq_writer(bits=4, group=32, symmetric=True, version=1, scattered=False):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group or -1, "sym": symmetric}
    settings |= {"desc_act": scattered, "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
    encode = partial(gptq, bits=bits, group=group, symmetric=symmetric, version=version, scattered=scattered)
    return Writer(settings, encode)


def awq_writer(group=32):
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return Writer(settings, partial(awq, group=group))


def fp8_writer(block=(32, 32)):
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    return Writer(settings, partial(fp8, block=block))


def compressed_writer(layout, encode, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    settings = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return Writer(settings | {"quantization_status": "compressed", "ignore": ["lm_head"]}, encode)


def packed_writer(bits=4, group=32, symmetric=True):
    encode = partial(pack_quantized, bits=bits, group=group, symmetric=symmetric)
    weights = {"type": "int", "num_bits": bits, "strategy": "group", "group_size": group, "symmetric": symmetric}
    return compressed_writer("pack-quantized", encode, **weights)


def modelopt_writer(algorithm, encode):
    return Writer({"quantization": {"quant_algo": algorithm}}, encode, "hf_quant_config.json")


FORMATS = {
    "fp8": fp8_writer(),
    "fp8-static": Writer(
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        partial(fp8, block=(None, None), activation_scale="activation_scale"),
    ),
    "modelopt-fp8": modelopt_writer(
        "FP8", partial(fp8, block=(None, None), suffix="_scale", activation_scale="input_scale")
    ),
    "modelopt-nvfp4": modelopt_writer("NVFP4", modelopt_nvfp4),
    "awq": awq_writer(),
    "gptq": gptq_writer(),
    "gptq-asymmetric": gptq_writer(symmetric=False),
    "gptq-v2-8bit": gptq_writer(bits=8, group=None, symmetric=False, version=2),
    "gptq-scattered": gptq_writer(scattered=True),
    "compressed-int4": packed_writer(),
    "compressed-int4-asymmetric": packed_writer(symmetric=False),
    "compressed-int8": compressed_writer("int-quantized", int8, type="int", num_bits=8, strategy="channel"),
    "compressed-fp8": compressed_writer(
        "float-quantized", partial(fp8, block=(1, None), suffix="_scale"), type="float", num_bits=8, strategy="channel"
    ),
}
MXFP4 = Writer({"quant_method": "mxfp4"}, mxfp4, targets=r"experts\.(gate_up|down)_proj$")  # For gpt-oss.
