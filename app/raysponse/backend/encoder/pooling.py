"""From each token's hidden state to one vector for a text."""

from functools import partial

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from raysponse.core.errors import StartupError
from raysponse.core.source.encoder import EncoderSpec, Stage

ACTIVATIONS = {"Identity": nn.Identity, "Tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU, "Sigmoid": nn.Sigmoid}


class Pooler:
    """The pooling and the stages after it, in float32."""

    def __init__(self, spec: EncoderSpec, device: torch.device) -> None:
        self._modes = spec.pooling
        self._pools_prompt = spec.pools_prompt
        normalize = partial(nn.functional.normalize, dim=-1)
        self._stages = [_dense(stage).to(device) if stage.kind == "Dense" else normalize for stage in spec.stages]

    def __call__(self, hidden: Tensor, lengths: Tensor, prompt_lengths: Tensor) -> Tensor:
        """`hidden` is [texts, tokens, width], padded on the right."""
        starts = torch.zeros_like(lengths) if self._pools_prompt else prompt_lengths
        vectors = torch.cat([_pool(mode, hidden.float(), starts, lengths) for mode in self._modes], dim=-1)
        for stage in self._stages:
            vectors = stage(vectors)
        return vectors


def _pool(mode: str, hidden: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    texts = torch.arange(len(hidden), device=hidden.device)
    if mode == "cls":
        return hidden[texts, starts.minimum(ends - 1)]
    if mode == "lasttoken":
        return hidden[texts, ends - 1]
    positions = torch.arange(hidden.shape[1], device=hidden.device)
    counted = ((positions >= starts[:, None]) & (positions < ends[:, None]))[..., None]
    if mode == "max":
        return hidden.masked_fill(~counted, -torch.inf).amax(1)
    weights = counted * (positions[:, None] + 1.0 if mode == "weightedmean" else 1.0)
    total = weights.sum(1).clamp(min=1e-9)
    return (hidden * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _dense(stage: Stage) -> nn.Module:
    config = stage.config
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    reads_vector = config.get("module_input_name", "sentence_embedding") == "sentence_embedding"
    if activation not in ACTIVATIONS or config.get("use_residual") or not reads_vector:
        raise StartupError(f"{stage.folder} is a kind of Dense module that is not supported.")
    try:
        weights = load_file(stage.folder / "model.safetensors")
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{stage.folder} has no model.safetensors that can be read ({error}).") from None
    outputs, inputs = weights["linear.weight"].shape
    linear = nn.Linear(inputs, outputs, bias="linear.bias" in weights)
    linear.load_state_dict({name.removeprefix("linear."): weight for name, weight in weights.items()})
    return nn.Sequential(linear, ACTIVATIONS[activation]())
