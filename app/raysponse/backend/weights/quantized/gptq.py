"""GPTQ: consecutive inputs share a word, and an index may scatter each group over the inputs."""

import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from raysponse.backend.weights.files import FLOATS
from raysponse.backend.weights.quantized.format import (
    Format,
    Tensors,
    expect,
    misfit,
    prefixes_before,
    refusal,
    take_beside,
)
from raysponse.backend.weights.quantized.integers import BITS, IntegerWeight, unpacked
from raysponse.backend.weights.weight import Weight
from raysponse.core.model_config import Config

_WORD_BITS = 32
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class _Settings(NamedTuple):
    group: int
    is_v1: bool  # The first version stores each zero less one.
    is_symmetric: bool


def gptq_format(folder: Path, settings: Config) -> Format:
    if settings.get("bits") not in BITS:
        raise refusal(folder, f"it is GPTQ of {settings.get('bits')} bits")
    layouts = {str(settings[key]).lower() for key in ("checkpoint_format", "format") if settings.get(key)}
    if settings.get("is_marlin_format"):
        layouts.add("marlin")
    if layouts not in (set(), {"gptq"}, {"gptq_v2"}):
        raise refusal(folder, f"it is GPTQ in the {' and '.join(sorted(layouts))} layout")
    overrides = (settings.get("dynamic") or {}).values()
    is_symmetric = bool(settings.get("sym")) and all(override.get("sym", True) for override in overrides)
    stated_group = int(settings.get("group_size", -1))
    stated = _Settings(stated_group, "gptq_v2" not in layouts, is_symmetric)
    is_scattered = settings.get("desc_act") and not settings.get("static_groups") and stated_group > 0
    is_expanded = is_scattered or (settings["bits"] == 8 and not is_symmetric)
    return Format("GPTQ", partial(_decode, stated), held_bits=16 if is_expanded else settings["bits"])


def _decode(settings: _Settings, tensors: Tensors) -> dict[str, Weight]:
    modules = prefixes_before(".qweight", tensors)
    return {f"{module}.weight": _GptqWeight(tensors, module, settings).weight() for module in modules}


class _GptqWeight(IntegerWeight):
    def __init__(self, tensors: Tensors, module: str, settings: _Settings) -> None:
        self._settings = settings
        self._words = tensors.pop(f"{module}.qweight")
        self._zeros = take_beside(tensors, f"{module}.qzeros", self._words)
        self._scales = take_beside(tensors, f"{module}.scales", self._words)
        group_index = tensors.pop(f"{module}.g_idx", None)
        if self._words.dtype != "I32" or len(self._words.shape) != 2 or not all(self._words.shape):
            raise misfit(self._words)
        word_count, outputs = self._words.shape
        bits = self._zeros.width * _WORD_BITS // outputs  # A module may have other bits than the config's.
        if bits not in BITS:
            raise misfit(self._zeros)
        inputs = word_count * _WORD_BITS // bits
        group = settings.group if settings.group > 0 else inputs
        group_count = self._scales.row_count if group_index else math.ceil(inputs / group)
        expect(self._zeros, ("I32",), (group_count, math.ceil(outputs * bits / _WORD_BITS)))
        expect(self._scales, FLOATS, (group_count, outputs))
        super().__init__((outputs, inputs), bits, group, group_count, group_index)

    def codes(self, start: int, end: int) -> torch.Tensor:
        if self._contradicts_config:
            cause = f"its config says that it is symmetric, and {self._zeros.name} says otherwise"
            raise refusal(self._zeros.file.parent, cause)
        return unpacked(self._words.cached()[:, start:end].T, self.bits)

    def scales(self, start: int, end: int) -> torch.Tensor:
        return self._scales.cached()[:, start:end].T.float()

    def zeros(self, start: int, end: int) -> torch.Tensor:
        per_word = _WORD_BITS // self.bits
        first_word = start // per_word
        words = self._zeros.cached()[:, first_word : math.ceil(end / per_word)]
        if self._settings.is_v1:  # To whole words, since GPTQModel subtracts from those, and a zero of 0 borrows.
            words = words + _ONE_IN_EACH_FIELD[self.bits]
        return unpacked(words, self.bits).T[start - first_word * per_word :][: end - start]

    @property
    def _contradicts_config(self) -> bool:
        """As it does if the config names the wrong version, which would shift every weight by one step."""
        return self._settings.is_symmetric and not self.is_symmetric
