"""Which models and processors the kernels run."""

import os
from importlib import import_module

import torch
from transformers import PreTrainedConfig

from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError

INSTRUCTION_SETS = ("avx512_bf16", "avx512_vnni", "avx512", "avx2")
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
HEAD_SIZES = range(32, 257, 32)


def unsupported_reason(config: PreTrainedConfig, options: EngineOptions) -> str | None:
    """Why the kernels can't run this model here, as a phrase for the log."""
    return _unsupported_machine() or _unsupported_architecture(config) or _unsupported_precision(config, options)


def usable_instruction_sets() -> dict[str, int]:
    """The instruction sets that may be used here, best first, each with the side of its bricks."""
    ceiling = os.environ.get("RAYSPONSE_CPU_ISA") or INSTRUCTION_SETS[0]
    if ceiling not in INSTRUCTION_SETS:
        raise StartupError(f"RAYSPONSE_CPU_ISA is {ceiling!r}, and must be one of {', '.join(INSTRUCTION_SETS)}.")
    allowed = INSTRUCTION_SETS[INSTRUCTION_SETS.index(ceiling) :]
    present = import_module("raysponse.backend.cpu._kernels").instruction_sets()
    return {name: side for name, side in present.items() if name in allowed}


def head_size(config: PreTrainedConfig) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _unsupported_machine() -> str | None:
    try:
        return None if usable_instruction_sets() else "the processor has no AVX2"
    except ImportError:
        return "the kernels are not built (installing them takes x86-64 and a C compiler)"


def _unsupported_architecture(config: PreTrainedConfig) -> str | None:
    if config.model_type not in MODEL_TYPES:
        return f"the architecture is {config.model_type}"
    if config.hidden_act != "silu":
        return f"the activation is {config.hidden_act}"
    if head_size(config) not in HEAD_SIZES:
        return f"the head size is {head_size(config)}"
    unknown = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if unknown:
        return f"some layers are {min(unknown)}"
    if not getattr(config, "is_causal", True):
        return "the attention is not causal"
    rope = config.rope_parameters
    if rope["rope_type"] not in STATIC_ROPE_TYPES:
        return f"the rope type is {rope['rope_type']}"
    if rope.get("partial_rotary_factor", 1) != 1:
        return "the rope is partial"
    return None


def _unsupported_precision(config: PreTrainedConfig, options: EngineOptions) -> str | None:
    if options.dtype not in ("auto", "bfloat16"):
        return f"dtype is {options.dtype}"
    if options.dtype == "auto" and not options.quantize and config.dtype != torch.bfloat16:
        return "the checkpoint is not bfloat16 (set dtype to bfloat16 to round it)"
    return None
