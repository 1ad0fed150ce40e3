"""A model in GGUF files: where its tensors lie, and its description as the files of a transformers folder."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGMLQuantizationType, LlamaFileType

from raysponse.core.errors import StartupError
from raysponse.core.gguf.architectures import ARCHITECTURES
from raysponse.core.gguf.header import GgufTensor, read_header
from raysponse.core.gguf.metadata import Metadata
from raysponse.core.gguf.names import SETTINGS_FILE
from raysponse.core.gguf.tokenizer import PATTERN_IS_RIGHT, read_vocabulary
from raysponse.core.model_config import Config

Open = Callable[[Path], AbstractContextManager[BinaryIO]]
Description = dict[str, bytes]  # Files, by their paths in a folder.

_DTYPES = {GGMLQuantizationType.F32: "float32", GGMLQuantizationType.F16: "float16"}
_GENERATION_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_SETTINGS_KEYS = {"penalty_last_n": "repeat_last_n"} | {
    name: name for name in ("xtc_probability", "xtc_threshold", "mirostat", "mirostat_tau", "mirostat_eta")
}


@dataclass(frozen=True)
class GgufModel:
    """The weights of a model in one GGUF file or several. Those of a model on the hub may not be downloaded yet."""

    files: tuple[Path, ...]
    architecture: str
    file_type: str  # Q4_K_M, BF16.
    block_count: int  # Its layers, and any for multi-token prediction after them.
    tensors: Mapping[str, GgufTensor]  # Without those that went into the config.

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.byte_count for tensor in self.tensors.values())


def read_gguf(model: str, files: Sequence[Path], open_file: Open) -> tuple[GgufModel, Description]:
    """Reads each file's header, and no weights."""
    values, tensors = _read_headers(model, files, open_file)
    section = partial(Metadata, model, values=values, tensors=tensors, read_floats=partial(_read_floats, open_file))
    try:
        architecture = _architecture(section("general."))
        metadata = section(f"{architecture}.")
        config = ARCHITECTURES[architecture].config(metadata)
        metadata.finish()
        section("prism.").finish()  # These say that the weights are stored rotated.
        commonest = _commonest_type(tensors)
        config["dtype"] = _DTYPES.get(commonest, "bfloat16")
        description = _describe(config, section("tokenizer."), section("general.sampling."), architecture)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(f"{model} can't be served, since its metadata is damaged ({error!r}).") from error
    weights = {name: tensor for name, tensor in tensors.items() if name not in metadata.used_tensors}
    file_types = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
    file_type = file_types.get(values.get("general.file_type", -1)) or commonest.name
    return GgufModel(tuple(files), architecture, file_type, metadata.get("block_count"), weights), description


def _read_headers(model: str, files: Sequence[Path], open_file: Open) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    headers = []
    for file in files:
        with open_file(file) as stream:
            headers.append(read_header(stream, file))
    values = headers[0].metadata
    part_count = values.get("split.count") or 1
    if part_count != len(files):
        raise StartupError(f"{model} is split in {part_count} parts, whose names must end in -0000N-of-0000M.gguf.")
    listed = [tensor for header in headers for tensor in header.tensors]
    tensors = {tensor.name: tensor for tensor in listed}
    if len(tensors) != len(listed) or values.get("split.tensors.count", len(listed)) != len(listed):
        raise StartupError(f"{model} repeats or lacks some tensors, so download all of it again.")
    return values, tensors


def _architecture(general: Metadata) -> str:
    kind = general.get("type", "model")
    if kind != "model":
        raise general.refusal(f"its type is {kind}, and not model")
    name = str(general.get("architecture"))
    if name not in ARCHITECTURES:
        raise general.refusal(f"its architecture ({name}) is not one of {', '.join(ARCHITECTURES)}")
    return name


def _read_floats(open_file: Open, tensor: GgufTensor) -> list[float]:
    if tensor.type != GGMLQuantizationType.F32:
        raise ValueError(f"{tensor.name} is not F32")
    with open_file(tensor.file) as stream:
        stream.seek(tensor.offset)
        return list(np.frombuffer(stream.read(tensor.byte_count), "<f4").tolist())


def _commonest_type(tensors: Mapping[str, GgufTensor]) -> GGMLQuantizationType:
    sizes: Counter[GGMLQuantizationType] = Counter()
    for tensor in tensors.values():
        sizes[tensor.type] += tensor.byte_count
    return sizes.most_common(1)[0][0]


def _describe(config: Config, tokens: Metadata, sampling: Metadata, architecture: str) -> Description:
    vocabulary = read_vocabulary(tokens, architecture)
    tokenizer = vocabulary.tokenizer
    config = config | {
        "bos_token_id": vocabulary.roles.get("bos"),
        "eos_token_id": vocabulary.roles.get("eos"),
        "pad_token_id": None,  # A class's default may lie outside the vocabulary.
    }
    generation = {name: sampling.get(key, None) for key, name in _GENERATION_KEYS.items()}
    generation["eos_token_id"] = vocabulary.end_tokens
    special_tokens = {f"{role}_token": tokenizer.id_to_token(token) for role, token in vocabulary.roles.items()}
    objects = {
        "config.json": config,
        "generation_config.json": {name: value for name, value in generation.items() if value is not None},
        SETTINGS_FILE: _settings(sampling, tokens),
        "tokenizer_config.json": special_tokens | PATTERN_IS_RIGHT,
    }
    texts = {name: json.dumps(content, indent=2) for name, content in objects.items()}
    texts |= {"tokenizer.json": tokenizer.to_str()} | _templates(tokens)
    tokens.finish()
    sampling.finish()
    return {name: text.encode() for name, text in texts.items()}


def _settings(sampling: Metadata, tokens: Metadata) -> Config:
    settings = {name: sampling.get(key, None) for key, name in _SETTINGS_KEYS.items()}
    settings["samplers"] = [name for name in sampling.get("sequence", "").split(";") if name] or None
    settings["logit_bias"] = {str(token): -100 for token in tokens.get("ggml.suppress_tokens", [])} or None
    return {name: value for name, value in settings.items() if value is not None}


def _templates(tokens: Metadata) -> dict[str, str]:
    templates = {"chat_template.jinja": tokens.get("chat_template", "")}
    for name in tokens.get("chat_templates", []):
        file_name = re.sub(r"\W", "_", name)
        templates[f"additional_chat_templates/{file_name}.jinja"] = tokens.get(f"chat_template.{name}")
    return {name: template for name, template in templates.items() if template}
