"""A PEFT LoRA adapter, merged into any base checkpoint as its rows are read."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from raysponse.backend.weights.checkpoint import Checkpoint, Expert
from raysponse.backend.weights.files import FLOATS, FileTensor, file_tensors
from raysponse.backend.weights.matrix import Quantized, StoredMatrix, as_floats
from raysponse.backend.weights.names import Converted, ModelNames, OneExpert, Renamed
from raysponse.backend.weights.weight import Weight, read_into, read_whole
from raysponse.core.errors import StartupError
from raysponse.core.model_config import Config
from raysponse.core.source.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from raysponse.core.source.files import refuse_lfs_pointer
from raysponse.core.source.model_source import ModelSource

# Settings that are applied, that the tensors' names show anyway, or that matter only to training. Any other that is
# set may change what the adapter computes.
_KNOWN_SETTINGS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("bias", "lora_bias", "use_dora", "fan_in_fan_out", "ensure_weight_tying"),
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "merge_weights", "runtime_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "loftq_config"),
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # Others, such as PiSSA, alter the base as well.
_PREFIX = "base_model.model."
_LORA_TENSOR = re.compile(r"(?P<module>.+)\.lora_(?P<part>[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector)")

_Place = Renamed | OneExpert


def adapter_settings(folder: Path) -> Config:
    """An adapter's config. One that isn't plain LoRA or DoRA is refused."""
    settings = ModelSource(folder).read_json(ADAPTER_CONFIG)
    if settings.get("peft_type") != "LORA":
        raise _refusal(folder, f"its peft_type is {settings.get('peft_type')}")
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise _refusal(folder, f"its init_lora_weights is {settings['init_lora_weights']}, which may alter the base")
    for key in sorted(settings.keys() - _KNOWN_SETTINGS):
        if settings[key]:
            raise _refusal(folder, f"it sets {key}")
    return settings


@dataclass(frozen=True)
class _Update:
    """What is added to a matrix: `scale` times the product of two thin ones."""

    down: FileTensor  # LoRA's A: [rank, inputs]
    up: FileTensor  # Its B: [outputs, rank]
    scale: float
    is_transposed: bool  # Whether the matrix is [inputs, outputs], as in an embedding or a Conv1D.
    magnitudes: FileTensor | None  # DoRA gives each output's weights a length of its own.

    def added_to(self, rows: torch.Tensor, start: int, end: int) -> torch.Tensor:
        left = self.up.cached()
        right = self.down.cached()
        if self.is_transposed:
            left = self.down.cached().T
            right = self.up.cached().T
        merged = torch.addmm(rows, left[start:end].float(), right.float(), alpha=self.scale)
        if self.magnitudes:
            merged *= (self.magnitudes.cached()[start:end] / merged.norm(dim=1))[:, None]
        return merged


class LoraCheckpoint:
    """It computes what peft does without merging, so an update to only one of two tied matrices unties them."""

    def __init__(self, base: Checkpoint, folder: Path, model: PreTrainedModel) -> None:
        self._base = base
        self._folder = folder
        self._model = model
        self._settings = adapter_settings(folder)
        self._names = ModelNames(model)
        self._updates: dict[_Place, _Update] = {}
        self._bias_updates: dict[str, tuple[FileTensor, float]] = {}
        self._replacements: dict[str, Weight] = {}
        self._matrices: dict[str, StoredMatrix] = {}

        modules: dict[str, dict[str, FileTensor]] = defaultdict(dict)
        for name, tensor in _adapter_tensors(folder).items():
            lora = _LORA_TENSOR.fullmatch(name.removeprefix(_PREFIX))
            if lora:
                modules[lora["module"]][lora["part"]] = tensor
            else:
                self._add_replacement(name.removeprefix(_PREFIX), tensor)
        for module, parts in modules.items():
            self._add_update(module, parts)
        if not self._updates and not self._replacements:
            raise _refusal(folder, "it changes none of this model's weights")

    @cached_property
    def description(self) -> str:
        return f"{self._base.description} with a LoRA adapter"

    def tensor(self, name: str) -> torch.Tensor:
        if Renamed(name) in self._updates:
            return read_whole(self.matrix(name))
        tensor = self._replacements[name].whole() if name in self._replacements else self._base.tensor(name)
        if name in self._bias_updates:
            update, scale = self._bias_updates[name]
            return tensor.float() + scale * update.whole().float()
        experts = [place for place in self._updates if isinstance(place, OneExpert) and place.name == name]
        if experts:
            tensor = tensor.to(torch.float32, copy=True)
        for place in experts:
            module = name.rpartition(".")[0]
            matrix = getattr(self.expert(module, place.expert), place.role)
            read_into(self._names.experts[module].view(tensor, place.role, place.expert), matrix)
        return tensor

    def matrix(self, name: str) -> StoredMatrix:
        if name not in self._matrices:
            original = self._replacements[name].rows if name in self._replacements else self._base.matrix(name)
            self._matrices[name] = self._merged(original, Renamed(name))
        return self._matrices[name]

    def expert(self, module: str, index: int) -> Expert:
        layout = self._names.experts[module]
        original = self._base.expert(module, index)
        places = [OneExpert(f"{module}.{layout.parameter(role)}", role, index) for role in layout.roles]
        return original._replace(**{place.role: self._merged(getattr(original, place.role), place) for place in places})

    def _merged(self, original: StoredMatrix, place: _Place) -> StoredMatrix:
        if place not in self._updates:
            return original
        return StoredMatrix(original.outputs, original.inputs, partial(self._read, original, self._updates[place]))

    def _read(self, original: StoredMatrix, update: _Update, start: int, end: int) -> torch.Tensor:
        """The sum is rounded once, as peft's merge rounds it: to the base's type, unless the model's is finer."""
        rows = original.read(start, end)
        merged = update.added_to(as_floats(rows), start, end)
        if self._model.dtype != torch.bfloat16:
            return merged
        return merged.to(torch.bfloat16 if isinstance(rows, Quantized) else rows.dtype)

    def _add_replacement(self, stored: str, tensor: FileTensor) -> None:
        """A whole parameter: of `modules_to_save`, a trained bias, or an embedding that was saved along."""
        place = self._place_of(stored.replace(".base_layer.", ".").replace(".modules_to_save.", "."))
        if place is None:
            return
        module, _, parameter = place.name.rpartition(".")
        if module in self._names.experts and self._names.experts[module].roles_in(parameter):
            raise _refusal(self._folder, f"it replaces experts, in {stored}")
        self._check(tensor, tuple(self._names.state[place.name].shape))
        weight = Weight.plain(tensor)
        self._replacements[place.name] = weight
        if ".base_layer." in stored:  # peft loads this into the base's own parameter, which may be tied.
            for pair in self._model.all_tied_weights_keys.items():
                for twin in pair if place.name in pair else ():
                    self._replacements.setdefault(twin, weight)

    def _add_update(self, module: str, parts: dict[str, FileTensor]) -> None:
        place = self._place_of(f"{module}.weight")
        if place is None:
            return
        owner = place.name.rpartition(".")[0]
        target = self._names.state[place.name]
        if isinstance(place, OneExpert):
            target = self._names.experts[owner].view(target, place.role, 0)
        is_embedding = isinstance(self._model.get_submodule(owner), torch.nn.Embedding)
        is_transposed = is_embedding or isinstance(self._model.get_submodule(owner), Conv1D)
        is_dora = bool(self._settings.get("use_dora"))
        if target.ndim != 2 or (is_dora and is_transposed):
            raise _refusal(self._folder, f"it has {'DoRA' if is_dora else 'LoRA'} on {module}, which isn't a Linear")

        outputs, inputs = target.T.shape if is_transposed else target.shape
        rank, scale = self._rank_and_scale(module)
        down, up = ("embedding_A", "embedding_B") if is_embedding else ("A.weight", "B.weight")
        shapes: dict[str, tuple[int, ...]] = {down: (rank, inputs), up: (outputs, rank)}
        if is_dora:
            shapes["magnitude_vector"] = (outputs,)
        if "B.bias" in parts and f"{owner}.bias" in self._names.state:
            shapes["B.bias"] = (outputs,)
            self._bias_updates[f"{owner}.bias"] = (parts["B.bias"], scale)
        for part in sorted(parts.keys() ^ shapes.keys()):
            raise _refusal(self._folder, f"it {'lacks' if part in shapes else 'has an extra'} {module}.lora_{part}")
        for part, shape in shapes.items():
            self._check(parts[part], shape)
        self._updates[place] = _Update(parts[down], parts[up], scale, is_transposed, parts.get("magnitude_vector"))

    def _rank_and_scale(self, module: str) -> tuple[int, float]:
        try:
            rank = int(_setting_for(module, self._settings.get("rank_pattern"), self._settings["r"]))
            alpha = _setting_for(module, self._settings.get("alpha_pattern"), self._settings["lora_alpha"])
            return rank, alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError, re.error) as error:
            raise _refusal(self._folder, f"its rank or alpha is malformed: {error!r}") from error

    def _place_of(self, stored: str) -> _Place | None:
        """None for a tensor that no logit depends on, such as one of a tower that isn't loaded."""
        wrapped = re.sub(r"^model\.", "model.language_model.", stored)  # It may have been trained without the towers.
        place = self._names.place_of(stored) or self._names.place_of(wrapped)
        if isinstance(place, Converted):
            raise _refusal(self._folder, f"it changes {stored}, which transformers splits or merges")
        if place is None and not self._names.is_unused(stored):
            raise StartupError(f"The adapter in {self._folder} changes {stored}, which its base model doesn't have.")
        return place

    def _check(self, tensor: FileTensor, shape: tuple[int, ...]) -> None:
        if tensor.dtype not in FLOATS or tensor.shape != shape:
            raise StartupError(
                f"{tensor.name} in {self._folder} is {tensor.dtype} {tensor.shape}, "
                f"and the adapter's config and its base model imply floats of {shape}."
            )


def _adapter_tensors(folder: Path) -> dict[str, FileTensor]:
    file = folder / ADAPTER_WEIGHTS
    if not file.exists():
        raise StartupError(f"The adapter in {folder} has no {ADAPTER_WEIGHTS}.")
    refuse_lfs_pointer(file)
    try:
        safe_open(file, framework="numpy")
    except SafetensorError as error:
        raise StartupError(f"{file} is truncated or damaged, so download it again ({error}).") from None
    return file_tensors([file])


def _setting_for(module: str, patterns: dict[str, float] | None, default: float) -> float:
    """The value of the first pattern that matches the end of the module's name."""
    matching = (value for pattern, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(matching, default)


def _refusal(folder: Path, cause: str) -> StartupError:
    return StartupError(
        f"The native engine can't apply the adapter in {folder} ({cause}): merge it into its base with peft first."
    )
