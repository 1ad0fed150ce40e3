"""Which of the GGUF files in a folder or a repository are the model, judged by their names."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from raysponse.core.errors import StartupError

DEFAULT_QUANT = "Q4_K_M"
SETTINGS_FILE = "settings.json"  # In the folder that describes the model.
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_COMPANION = re.compile(r"mmproj|^(mtp-|imatrix[._]|\._)|[-._]imatrix\.gguf$", re.IGNORECASE)
_QUANT = re.compile(r"(?<![a-z0-9])(ud-)?([it]?q\d\w*|b?fp?\d\d|mxfp4\w*)$", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def model_names(names: Iterable[str]) -> list[str]:
    """One name for each model among these files: its only file, or its first part. Projectors and such don't count."""
    models = [name for name in names if is_gguf(name) and not _COMPANION.search(PurePosixPath(name).name)]
    return sorted({part_names(name)[0] for name in models})


def part_names(name: str) -> list[str]:
    """The names of all parts of the model that a file belongs to."""
    part = _PART.search(name)
    if not part or not int(part[2]):
        return [name]
    return [_PART.sub(f"-{number + 1:05}-of-{part[2]}", name) for number in range(int(part[2]))]


def choose(place: str, names: Iterable[str], quant: str | None) -> list[str]:
    """The files of the model with this quantization or file name. Without one, of the only model or the Q4_K_M."""
    models = model_names(names)
    if not models:
        raise StartupError(f"{place} has no GGUF model.")
    if not quant and len(models) == 1:
        return part_names(models[0])
    wanted = (quant or DEFAULT_QUANT).lower()
    exact = [name for name in models if wanted in (name.lower(), _quant(name).lower())]
    found = exact or [name for name in models if re.search(rf"(^|[-._/]){re.escape(wanted)}$", _stem(name).lower())]
    if len(found) == 1:
        return part_names(found[0])
    quants = [_quant(name) for name in models]
    choices = [own if quants.count(own) == 1 else name for name, own in zip(models, quants, strict=True)]
    problem = f"has {'more than one' if found else 'no'} {quant or DEFAULT_QUANT}"
    raise StartupError(f"{place} {problem}, so write {place}:QUANT with one of {', '.join(choices)}.")


def _stem(name: str) -> str:
    return _PART.sub("", name)[: -len(".gguf")]


def _quant(name: str) -> str:
    found = _QUANT.search(_stem(name))
    return found[0] if found else name
