"""Makes LongRoPE's frequencies independent of a sequence's length."""

import transformers

from raysponse.backend.model.hf_model import context_tokens
from raysponse.core.engine_options import EngineOptions


def pin_longrope(config: transformers.PreTrainedConfig, options: EngineOptions) -> None:
    """Changes a config so that LongRoPE's short and long factors are both the set that suits the served context.

    transformers switches sets when a sequence passes the original length, which makes its cached keys wrong. Like
    llama.cpp and vLLM, we use the long set at every position if the context is longer than that, and else the short.
    """
    own_length = context_tokens(config)
    served_length = min(own_length, options.context_tokens or own_length)
    parameters = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    by_layer_type = [each for each in parameters.values() if isinstance(each, dict)]
    for rope in by_layer_type or [parameters]:
        if rope.get("rope_type") != "longrope":
            continue
        chosen = "long" if served_length > rope["original_max_position_embeddings"] else "short"
        for setting in ("factor", "mscale"):
            if f"{chosen}_{setting}" in rope:
                rope[f"short_{setting}"] = rope[f"long_{setting}"] = rope[f"{chosen}_{setting}"]
