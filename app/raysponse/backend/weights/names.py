"""From the names in a checkpoint to those in transformers' model."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from raysponse.backend.weights.experts import expert_layouts

# Tensors that no logit depends on, if the model has no place for them.
_UNUSED_TENSORS = re.compile(
    r"""
    (^|\.)(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask|_extra_state)$  # Buffers.
    | (^|\.)(attn|attention)\.bias$  # A causal mask, despite its name.
    | (^|\.)(mtp\w*|v_head)\.  # Heads for multi-token prediction, and for training.
    | ^(model\.|thinker\.)?(  # Towers, and what joins them to the language model.
        (vision|audio|video|image|speech)_\w+ | visual | embed_(vision|audio) | \w*_projector | talker | \w+2wav
    )(\.|$)
    """,
    re.VERBOSE,
)
_EXPERT_INDEX = re.compile(r"\.(\d+)\.\w+\.weight$")
_SEPARATE_EXPERT = re.compile(r"(?P<module>.+)\.(?P<index>\d+)\.(?P<role>gate|up|down)_proj\.weight")


class Renamed(NamedTuple):
    """A stored tensor that is one of the model's."""

    name: str


class OneExpert(NamedTuple):
    """A stored matrix that is one expert's part of a stacked parameter."""

    name: str
    role: str
    expert: int


class Converted(NamedTuple):
    """A stored tensor that transformers merges, splits or reorders. `name` is the first that it helps to fill."""

    name: str
    names: tuple[str, ...]
    converter: WeightConverter
    pattern: str


Place = Renamed | OneExpert | Converted


class ModelNames:
    """Renames a checkpoint's tensors as transformers does when it loads them into a model."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.state = model.state_dict()
        self.experts = expert_layouts(model)
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._model = model

    def place_of(self, stored: str) -> Place | None:
        """Where a stored tensor goes, or None if the model has no place for it."""
        name, pattern = self._rename(stored)
        if name not in self.state:
            return Renamed(stored) if stored in self.state else self._separate_expert(stored)
        if pattern is None:
            return Renamed(name)
        converter = next(each for each in self._converters if pattern in each.source_patterns)
        parts = converter.target_patterns
        names = tuple(name.replace(parts[0], part) for part in parts)
        converted = Converted(name, names, converter, pattern)
        return self._merged_expert(stored, converted) or converted

    def is_unused(self, stored: str) -> bool:
        """Whether no logit depends on a tensor that has no place."""
        return self._is_unused(stored) or self._is_unused(self._rename(stored)[0])

    def is_optional(self, name: str) -> bool:
        return _matches(name, self._model._keys_to_ignore_on_load_missing or ())

    def _rename(self, stored: str) -> tuple[str, str | None]:
        return rename_source_key(stored, self._renamings, self._converters, self._model.base_model_prefix, self.state)

    def _merged_expert(self, stored: str, place: Converted) -> OneExpert | None:
        """Recognizes the converter that only stacks experts, so that they can be read one by one."""
        module, _, parameter = place.name.rpartition(".")
        layout = self.experts.get(module)
        index = _EXPERT_INDEX.search(stored)
        if not layout or not index or layout.is_transposed or layout.is_interleaved:
            return None
        roles = layout.roles_in(parameter)
        patterns = place.converter.source_patterns
        steps = [(type(step), getattr(step, "dim", None)) for step in place.converter.operations]
        if len(roles) != len(patterns) or steps != [(MergeModulelist, 0), (Concatenate, 1)][: len(roles)]:
            return None
        return OneExpert(place.name, roles[patterns.index(place.pattern)], int(index[1]))

    def _separate_expert(self, stored: str) -> OneExpert | None:
        """Quantizers store experts one by one even for a model whose own checkpoints stack them."""
        match = _SEPARATE_EXPERT.fullmatch(stored)
        if not match:
            return None
        module = self._rename(f"{match['module']}.down_proj")[0].removesuffix(".down_proj")
        layout = self.experts.get(module)
        if not layout or match["role"] not in layout.roles:
            return None
        return OneExpert(f"{module}.{layout.parameter(match['role'])}", match["role"], int(match["index"]))

    def _is_unused(self, name: str) -> bool:
        if _UNUSED_TENSORS.search(name) or _matches(name, self._model._keys_to_ignore_on_load_unexpected or ()):
            return True
        # DeepSeek and GLM store their multi-token prediction layers after the last real one.
        config = self._model.config.get_text_config(decoder=True)
        layer = re.search(r"\blayers\.(\d+)\.", name)
        extra_layers = getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None)
        return bool(layer and extra_layers and 0 <= int(layer[1]) - config.num_hidden_layers < extra_layers)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
