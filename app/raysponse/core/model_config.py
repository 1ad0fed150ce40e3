"""Values of a model's config.json that take more than a look-up: the context length, and defaults that it omits.

transformers' config classes import torch where it is installed, and the ingress must not. So this file is also a
script, which runs them in a process of its own with torch hidden.
"""

import json
import os
import subprocess
import sys
from functools import cache
from typing import Any

Config = dict[str, Any]

CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")
UNSTATED_CONTEXT_TOKENS = 8192  # Recurrent and ALiBi models have no limit of their own.
PRESCALED_ROPE_TYPES = ("llama3", "longrope", "su")  # With these, the stated length already counts the factor.


def context_length(config: Config) -> int:
    """The longest sequence that a language model takes, with rope scaling counted as vLLM counts it."""
    model_type = str(config.get("model_type"))
    stated = stated_context_length(config) or UNSTATED_CONTEXT_TOKENS
    if model_type.startswith("cohere"):  # Command R states its real length under this key.
        stated = config.get("model_max_length") or stated
    if model_type.startswith("gemma3"):  # Its length is scaled already, though its rope is linear.
        return stated
    lengths = [_scaled_length(stated, rope) for rope in rope_settings(config)]
    return max(lengths, default=stated)


def stated_context_length(config: Config) -> int | None:
    lengths = [config.get(key) for key in CONTEXT_KEYS]
    return next((int(length) for length in lengths if length and length > 0), None)


def rope_settings(config: Config) -> list[Config]:
    """A model's rope parameters, each with its `rope_type`. It has one set, one for each layer type, or none."""
    settings = config.get("rope_scaling") or config.get("rope_parameters") or {}
    by_layer_type = [each for each in settings.values() if isinstance(each, dict)]
    return [{"rope_type": rope.get("type", "default")} | rope for rope in by_layer_type or [settings] if rope]


def _scaled_length(stated: int, rope: Config) -> int:
    factor = rope.get("factor")
    if not factor or rope["rope_type"] in PRESCALED_ROPE_TYPES:
        return stated
    if rope["rope_type"] == "yarn":
        return int((rope.get("original_max_position_embeddings") or stated) * factor)
    return int(stated * factor)


def text_config_with_defaults(config: Config) -> Config:
    """The language model's config as transformers completes it. It is empty if transformers doesn't know the model."""
    if "model_type" not in config:
        return {}
    return dict(json.loads(_completed(json.dumps(config))))


@cache
def _completed(config_json: str) -> str:
    if "torch" in sys.modules:
        return _complete_here(config_json)
    command = [sys.executable, "-P", __file__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRANSFORMERS_VERBOSITY": "error"}
    return subprocess.check_output(command, input=config_json, text=True, env=environment)


def _complete_here(config_json: str) -> str:
    from transformers import AutoConfig

    try:
        config = AutoConfig.for_model(**json.loads(config_json))
        return config.get_text_config(decoder=True).to_json_string(use_diff=False)
    except Exception:  # vLLM serves models that transformers can't read. The native engine refuses them at load.
        return "{}"


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    print(_complete_here(sys.stdin.read()))
