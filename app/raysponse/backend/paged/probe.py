"""Finds out what a model asks of attention and of recurrence, and refuses whatever the paged path wouldn't honour."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

from raysponse.backend.paged.attention import Layer
from raysponse.backend.paged.fusion import swapped
from raysponse.backend.paged.mla import is_latent, latent_swaps, with_latents
from raysponse.backend.paged.recurrent import CONVOLUTION, DELTA_RULE, State, recurrent_sources, recurrent_swaps

_NAME = "raysponse_survey"
# What each kind of recurrent layer must call. Mamba's are "linear_attention" too, but follow another rule.
_RECURRENT_CALLS = {"conv": [CONVOLUTION], "linear_attention": [CONVOLUTION, DELTA_RULE]}
_KNOWN_LAYER_TYPES = {"full_attention", "sliding_attention", *_RECURRENT_CALLS}
# Models hand their own keyword arguments down to attention, where these mean nothing.
_BYSTANDERS = {"position_ids", "use_cache", "return_dict", "output_attentions", "output_router_logits"}


class Unsupported(Exception):
    """The model can't take the paged path. The message completes "not on the paged path: ..."."""


@dataclass(frozen=True, slots=True)
class _Mask:
    """Stands in for a mask. A model that edits its masks fails on it, as it should."""

    window: int | None


class Survey(NamedTuple):
    """One entry for each call in a forward pass, in order."""

    layers: list[Layer]
    states: list[State]


def survey(model: transformers.PreTrainedModel) -> Survey:
    config = model.config.get_text_config(decoder=True)
    _check_config(config)
    transformers.AttentionInterface.register(_NAME, with_latents(_record))
    transformers.AttentionMaskInterface.register(_NAME, _describe_mask)
    layers, states = found = Survey([], [])
    swaps = latent_swaps(model)
    if getattr(config, "kv_lora_rank", None) and not swaps:
        raise Unsupported("its latent attention isn't laid out as DeepSeek's is")
    if recurrent := [kind for kind in getattr(config, "layer_types", None) or () if kind in _RECURRENT_CALLS]:
        recorders = partial(_record_convolution, states), partial(_record_delta_rule, states)
        swaps += recurrent_swaps(recurrent_sources(model), *recorders)
    tokens = torch.arange(2, device=model.device)[None]
    try:
        with attention_named(_NAME, model), swapped(swaps):
            model(input_ids=tokens, position_ids=tokens, logits_to_keep=tokens[0], use_cache=False, surveyed=layers)
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported("it doesn't leave attention to transformers' AttentionInterface") from error
    expected_calls = Counter(call for kind in recurrent for call in _RECURRENT_CALLS[kind])
    if Counter(state.function for state in states) != expected_calls:
        raise Unsupported(f"its {' and '.join(sorted(set(recurrent)))} layers recur in a way that we don't know")
    if len(layers) < max(1, getattr(config, "num_hidden_layers", 1) - len(recurrent)):
        raise Unsupported("not all its layers attend through transformers' AttentionInterface")
    return found


@contextmanager
def attention_named(name: str, model: transformers.PreTrainedModel) -> Iterator[None]:
    config = model.config.get_text_config(decoder=True)
    own, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = own


def rope_settings(config: transformers.PreTrainedConfig) -> list[dict[str, Any]]:
    """A model has one set, one for each layer type, or none."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [each for each in (settings, *settings.values()) if isinstance(each, dict) and "rope_type" in each]


def _check_config(config: transformers.PreTrainedConfig) -> None:
    """These show only on long inputs, or not in the calls to attention at all."""
    if unknown := set(getattr(config, "layer_types", None) or ()) - _KNOWN_LAYER_TYPES:
        raise Unsupported(f"it has {' and '.join(sorted(unknown))} layers")
    for setting in "attention_chunk_size", "attn_temperature_tuning", "index_topk", "alibi":
        if getattr(config, setting, None):
            raise Unsupported(f"its config sets {setting}")
    for rope in rope_settings(config):
        if rope["rope_type"] not in {"default", "linear", "llama3", "yarn", "proportional"}:
            raise Unsupported(f"its {rope['rope_type']} rotary embedding may change with the sequence's length")


def _describe_mask(local_size: int | None = None, use_vmap: bool = False, **_: object) -> _Mask:
    if use_vmap:
        raise Unsupported("it adds a pattern of its own to the causal mask")
    return _Mask(local_size)


def _record(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    *,
    surveyed: list[Layer],
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: object,
) -> tuple[torch.Tensor, None]:
    _refuse_unknown("attention", others)
    # The mask decides the window: some models, such as Qwen2-MoE, never pass `sliding_window`.
    if not isinstance(attention_mask, _Mask) or sliding_window not in (None, attention_mask.window):
        raise Unsupported("it makes its own attention mask")
    if dropout or is_causal is False or not getattr(module, "is_causal", True):
        raise Unsupported("its attention isn't plainly causal")
    if key.shape != value.shape or (key.shape[0], key.shape[2]) != (1, 2) or query.shape[2] != 2:
        raise Unsupported("its keys and values aren't one pair of equal size for each token")
    _, heads, _, head_size = query.shape
    if s_aux is not None and not (isinstance(s_aux, torch.nn.Parameter) and s_aux.shape == (heads,)):
        raise Unsupported("its attention sinks aren't one weight for each head")
    sinks, scale = None if s_aux is None else s_aux.detach(), scaling or head_size**-0.5
    surveyed.append(
        Layer(heads, key.shape[1], head_size, scale, attention_mask.window, softcap, sinks, is_latent(module))
    )
    return query.transpose(1, 2).contiguous(), None


def _record_convolution(
    states: list[State],
    convolution: torch.nn.Conv1d,
    inputs: torch.Tensor,
    cache: None,
    layer_index: int,
    activation: str | None = None,
    **others: object,
) -> torch.Tensor:
    _refuse_unknown("convolution", others, "surveyed", "state_idx")
    channels, _, width = convolution.weight.shape
    states.append(State(CONVOLUTION, (width - 1, channels), inputs.dtype))
    return inputs


def _record_delta_rule(
    states: list[State],
    own: object,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    **others: object,
) -> tuple[torch.Tensor, None]:
    _refuse_unknown("delta rule", others, "surveyed", "g", "beta", "use_qk_l2norm_in_kernel", "output_final_state")
    if not others.get("use_qk_l2norm_in_kernel"):
        raise Unsupported("its delta rule doesn't normalize queries and keys")
    states.append(State(DELTA_RULE, (value.shape[2], key.shape[3], value.shape[3]), torch.float32))
    return value, None


def _refuse_unknown(part: str, arguments: dict[str, object], *known: str) -> None:
    if unknown := {name for name, given in arguments.items() if given is not None} - _BYSTANDERS - set(known):
        raise Unsupported(f"its {part} takes {' and '.join(sorted(unknown))}")
