"""Finds out what a model asks of attention and of recurrence, and refuses whatever the paged path wouldn't honour."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers

from raysponse.backend.model.forward import Unsupported, Window
from raysponse.backend.paged.attention import Layer
from raysponse.backend.paged.mla import is_latent, keep_latents, with_latents
from raysponse.backend.paged.overrides import called_function, copy_with_attention, override_functions
from raysponse.backend.paged.recurrent import CONVOLUTION, DELTA_RULE, SCAN, StateSpec, StateSpecs
from raysponse.core.model_config import rope_settings

_ATTENTION_NAME = "raysponse_probe"
# A convolution is all that a "conv" layer looks back with. The other kinds follow it with a delta rule or a scan.
_RECURRENT_TYPES = {"conv", "linear_attention", "hybrid"}
_ATTENDING_TYPES = {"full_attention", "sliding_attention", "hybrid"}
_KNOWN_LAYER_TYPES = {*_RECURRENT_TYPES, *_ATTENDING_TYPES, "mlp", "moe"}
_STATIC_ROPE_TYPES = {"default", "linear", "llama3", "yarn", "proportional"}
# Models hand their own keyword arguments down to attention, where these mean nothing.
_HARMLESS_ARGUMENTS = {"position_ids", "use_cache", "return_dict", "output_attentions", "output_router_logits"}


@dataclass(frozen=True, slots=True)
class Layout:
    """What each of a model's layers must keep between steps, by the name of its module."""

    attention: dict[str, list[Layer]] = field(default_factory=dict)  # One for each time that the module attends.
    states: StateSpecs = field(default_factory=dict)

    @property
    def layers(self) -> list[Layer]:
        return [layer for visits in self.attention.values() for layer in visits]

    @property
    def sliding(self) -> list[str]:
        """The modules that need only window blocks. If all slide, the first is left out: blocks can't be empty."""
        names = [name for name, visits in self.attention.items() if all(layer.window for layer in visits)]
        return names[1:] if len(names) == len(self.attention) else names

    @property
    def state_bytes(self) -> int:
        return sum(spec.nbytes for specs in self.states.values() for spec in specs.values())

    def token_bytes(self, cache_dtype: torch.dtype) -> int:
        return sum(layer.token_bytes(cache_dtype) for layer in self.layers)

    def window(self, cache_dtype: torch.dtype) -> Window | None:
        layers = [layer for name in self.sliding for layer in self.attention[name]]
        if not layers:
            return None
        widest = max(layer.window or 0 for layer in layers)
        return Window(widest, sum(layer.token_bytes(cache_dtype) for layer in layers))


def probe(model: transformers.PreTrainedModel) -> Layout:
    """Runs a copy of the model on two tokens, and records its calls. Raises Unsupported for any that we don't know."""
    config = model.config.get_text_config(decoder=True)
    _check_config(config)
    if getattr(config, "kv_lora_rank", None) and not any(map(is_latent, model.modules())):
        raise Unsupported("its latent attention isn't laid out as DeepSeek's is")
    layer_types = getattr(config, "layer_types", None) or ()
    recurrent = [kind for kind in layer_types if kind in _RECURRENT_TYPES]

    copied = copy_with_attention(model, _ATTENTION_NAME)
    keep_latents(copied)
    recorder = _Recorder(copied)
    if recurrent:
        _install_recurrent_recorders(copied)
    tokens = torch.arange(2, device=model.device)[None]
    try:
        copied(input_ids=tokens, position_ids=tokens, logits_to_keep=tokens[0], use_cache=False, recorder=recorder)
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported("it doesn't leave attention to transformers' AttentionInterface") from error

    layout = recorder.layout
    calls = Counter(function for by_function in layout.states.values() for function in by_function)
    rule_count = len(recurrent) - recurrent.count("conv")
    if calls[CONVOLUTION] != len(recurrent) or calls[DELTA_RULE] + calls[SCAN] != rule_count:  # As in Mamba-1.
        raise Unsupported(f"its {' and '.join(sorted(set(recurrent)))} layers recur in a way that we don't know")
    without_attention = sum(kind not in _ATTENDING_TYPES for kind in layer_types)
    if len(layout.layers) < max(1, getattr(config, "num_hidden_layers", 1) - without_attention):
        raise Unsupported("not all its layers attend through transformers' AttentionInterface")
    return layout


def _check_config(config: transformers.PreTrainedConfig) -> None:
    """Refuses features that show only on long inputs, or not in the calls to attention at all."""
    unknown = set(getattr(config, "layer_types", None) or ()) - _KNOWN_LAYER_TYPES
    if unknown:
        raise Unsupported(f"it has {' and '.join(sorted(unknown))} layers")
    for setting in ("attention_chunk_size", "attn_temperature_tuning", "index_topk", "alibi"):
        if getattr(config, setting, None):
            raise Unsupported(f"its config sets {setting}")
    for rope in rope_settings(config.to_dict()):
        is_pinned = rope["rope_type"] == "longrope" and rope["short_factor"] == rope["long_factor"]
        if rope["rope_type"] not in _STATIC_ROPE_TYPES and not is_pinned:
            raise Unsupported(f"its {rope['rope_type']} rotary embedding may change with the sequence's length")


class _Recorder:
    """Fills a Layout with the calls that a model's modules make."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.layout = Layout()
        self._names = {module: name for name, module in model.named_modules()}

    def add_attention(self, module: torch.nn.Module, layer: Layer) -> None:
        self.layout.attention.setdefault(self._names[module], []).append(layer)

    def add_state(self, module: torch.nn.Module, function: str, spec: StateSpec) -> None:
        by_function = self.layout.states.setdefault(self._names[module], {})
        if function in by_function:
            raise Unsupported("a layer recurs more than once")
        by_function[function] = spec


@dataclass(frozen=True, slots=True)
class _Mask:
    """Stands in for a mask. A model that edits its masks fails on it, as it should."""

    window: int | None


def _describe_mask(local_size: int | None = None, use_vmap: bool = False, **_: object) -> _Mask:
    if use_vmap:
        raise Unsupported("it adds a pattern of its own to the causal mask")
    return _Mask(local_size)


def _record_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    *,
    recorder: _Recorder,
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
    layer = Layer(
        heads=heads,
        kv_heads=key.shape[1],
        head_size=head_size,
        scale=scaling or head_size**-0.5,
        window=attention_mask.window,
        cap=softcap,
        sinks=None if s_aux is None else s_aux.detach(),
        is_latent=is_latent(module),
    )
    recorder.add_attention(module, layer)
    return query.transpose(1, 2).contiguous(), None


def _install_recurrent_recorders(model: torch.nn.Module) -> None:
    for module in model.modules():
        if called_function(module, CONVOLUTION):
            convolution = partial(_record_convolution, module)
            delta_rule = partial(_record_delta_rule, module)
            override_functions(module, {CONVOLUTION: convolution, DELTA_RULE: delta_rule, SCAN: _record_scan})


def _record_convolution(
    module: torch.nn.Module,
    convolution: torch.nn.Conv1d,
    inputs: torch.Tensor,
    cache: None,
    layer_index: int,
    activation: str | None = None,
    *,
    recorder: _Recorder,
    **others: object,
) -> torch.Tensor:
    _refuse_unknown("convolution", others, "state_idx", "position_embeddings")
    channels, _, width = convolution.weight.shape
    recorder.add_state(module, CONVOLUTION, StateSpec((width - 1, channels), inputs.dtype))
    return inputs


def _record_delta_rule(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    recorder: _Recorder,
    **others: object,
) -> tuple[torch.Tensor, None]:
    _refuse_unknown("delta rule", others, "g", "beta", "use_qk_l2norm_in_kernel", "output_final_state")
    if not others.get("use_qk_l2norm_in_kernel"):
        raise Unsupported("its delta rule doesn't normalize queries and keys")
    _, _, heads, value_size = value.shape
    recorder.add_state(module, DELTA_RULE, StateSpec((heads, key.shape[3], value_size), torch.float32))
    return value, None


def _record_scan(
    mixer: Any,
    inputs: torch.Tensor,
    keys: torch.Tensor,
    queries: torch.Tensor,
    time_steps: torch.Tensor,
    cache: None,
    *,
    recorder: _Recorder,
    **others: object,
) -> torch.Tensor:
    _refuse_unknown("scan", others, "position_embeddings")
    shape = (mixer.n_groups, mixer.num_heads // mixer.n_groups, mixer.head_dim, mixer.ssm_state_size)
    recorder.add_state(mixer, SCAN, StateSpec(shape, torch.float32))
    return inputs


def _refuse_unknown(part: str, arguments: dict[str, object], *known: str) -> None:
    given = {name for name, value in arguments.items() if value is not None}
    unknown = given - _HARMLESS_ARGUMENTS - set(known)
    if unknown:
        raise Unsupported(f"its {part} takes {' and '.join(sorted(unknown))}")


transformers.AttentionInterface.register(_ATTENTION_NAME, with_latents(_record_attention))
transformers.AttentionMaskInterface.register(_ATTENTION_NAME, _describe_mask)
