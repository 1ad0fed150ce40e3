"""Which of the kernels' instruction sets this processor runs."""

import os
from importlib import import_module
from typing import NamedTuple

from raysponse.backend.model.forward import Unsupported
from raysponse.core.errors import StartupError

INSTRUCTION_SETS = ("avx512_bf16", "avx512_vnni", "avx512", "avx2", "neon")


class InstructionSet(NamedTuple):
    name: str
    side: int  # The outputs in a panel, and the positions in a cache block.
    tile_rows: int
    multiplies_bytes: bool  # Whether one instruction multiplies and sums 8-bit weights and inputs.


def best_instruction_set() -> InstructionSet:
    """The best that may be used here. It raises Unsupported if there is none."""
    ceiling = os.environ.get("RAYSPONSE_CPU_ISA") or INSTRUCTION_SETS[0]
    if ceiling not in INSTRUCTION_SETS:
        raise StartupError(f"RAYSPONSE_CPU_ISA is {ceiling!r}, and must be one of {', '.join(INSTRUCTION_SETS)}.")
    try:
        kernels = import_module("raysponse.backend.cpu._kernels")
    except ImportError:
        raise Unsupported(
            "the kernels are not built (installing them takes x86-64 or 64-bit Arm, and a C compiler)"
        ) from None
    allowed = INSTRUCTION_SETS[INSTRUCTION_SETS.index(ceiling) :]
    usable = kernels.instruction_sets()
    for fields in usable:
        if fields[0] in allowed:
            return InstructionSet(*fields)
    if ceiling == "neon" and usable:
        raise StartupError("RAYSPONSE_CPU_ISA is 'neon', and this is not an Arm processor.")
    raise Unsupported("the processor has neither AVX2 nor NEON with dot products")
