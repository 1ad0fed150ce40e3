"""A PEFT adapter that is served with its base. Its own tokenizer and templates, if it has any, replace the base's."""

import json
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

from raysponse.core.source.cache import Files, links_to
from raysponse.core.source.files import read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER_FILES = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*")


def is_adapter(names: Collection[str]) -> bool:
    """Whether these files are an adapter's and no model's. A trainer may save the base's config.json beside it."""
    weights = {name for name in names if name.endswith(".safetensors") and "/" not in name}
    if ADAPTER_CONFIG not in names or weights - {ADAPTER_WEIGHTS}:
        return False
    return bool(weights) or "config.json" not in names


def overlay(base: Path, adapter: Path) -> Files | None:
    """The base's files with the adapter's laid over them, or None if the adapter has none that would count."""
    own = _matching(links_to(adapter), (*_TOKENIZER_FILES, *_TEMPLATE_FILES, "generation_config.json"))
    own_config = read_json(adapter / _TOKENIZER_CONFIG)
    if not own and not own_config:
        return None
    files = links_to(base)
    replaced = _matching(files, _TOKENIZER_FILES) if "tokenizer.json" in own else {}
    if own_config.get("chat_template") or _matching(own, _TEMPLATE_FILES):
        replaced |= _matching(files, _TEMPLATE_FILES)
    kept = {name: file for name, file in files.items() if name not in replaced}
    config = read_json(base / _TOKENIZER_CONFIG) | own_config
    return {**kept, **own, _TOKENIZER_CONFIG: json.dumps(config).encode()}


def _matching(files: dict[str, Path], patterns: Collection[str]) -> dict[str, Path]:
    return {name: file for name, file in files.items() if any(fnmatch(name, pattern) for pattern in patterns)}
