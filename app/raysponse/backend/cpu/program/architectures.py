"""The architectures of the fused CPU path. Each is a value that says how it differs from Llama.

What transformers' modules show by themselves is read from them: sizes, biases, norms of heads, sinks, which layers have
experts or a delta rule. decoder.py composes the layers.
"""

from dataclasses import dataclass, replace
from typing import Literal

from transformers import PreTrainedConfig

from raysponse.backend.cpu.program.structs import Activation
from raysponse.backend.model.forward import Unsupported

ACTIVATIONS = {"silu": Activation.SILU, "gelu_pytorch_tanh": Activation.GELU_TANH}


@dataclass(frozen=True)
class Mlp:
    """The names of a gated MLP's modules. If `gate` is `up`, its first half is the gate."""

    module: str = "mlp"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    output_gate: str | None = None  # A module with one output, whose sigmoid scales the result.


@dataclass(frozen=True)
class Experts:
    """The names of a layer's experts and their router, and of the config's keys about them."""

    module: str = "mlp.experts"
    router: str = "mlp.gate"
    choices_key: str = "num_experts_per_tok"
    renormalizes_key: str | None = None  # Without one, the chosen experts' weights add up to 1.
    is_clamped: bool = False  # gpt-oss's SwiGLU.


@dataclass(frozen=True)
class Architecture:
    mlps: tuple[Mlp, ...] = (Mlp(),)  # A layer has whichever of these and of the experts its module holds.
    experts: Experts | None = None
    windows: Literal["none", "by_layer_type", "every_layer"] = "none"
    activation_key: str = "hidden_act"
    norm_offset: float = 0  # Added to the stored weights of each norm.
    norms_outputs: bool = False  # Attention and the MLP each have a norm after them too.
    fuses_qkv: bool = False
    gates_attention: bool = False  # q_proj also gives a gate for each of attention's results.
    scales_queries_by_position: bool = False
    has_multipliers: bool = False  # The config has one each for the embedding, the residuals and the logits.
    scales_embedding: bool = False  # By the square root of its width.
    caps_logits: bool = False


LLAMA = Architecture()
QWEN = Architecture(windows="by_layer_type")
MISTRAL = Architecture(windows="every_layer")
GRANITE = Architecture(has_multipliers=True)
GRANITE_MOE = replace(
    GRANITE,
    mlps=(Mlp("shared_mlp", "input_linear", "input_linear", "output_linear"),),
    experts=Experts("block_sparse_moe.experts", "block_sparse_moe.router"),
)
GEMMA3 = Architecture(
    windows="by_layer_type",
    activation_key="hidden_activation",
    norm_offset=1,
    norms_outputs=True,
    scales_embedding=True,
    caps_logits=True,
)
GEMMA4 = replace(GEMMA3, norm_offset=0, experts=Experts("experts", "router.proj", "top_k_experts"))
QWEN35 = Architecture(norm_offset=1, gates_attention=True)
SHARED_EXPERT = Mlp("mlp.shared_expert", output_gate="mlp.shared_expert_gate")

BY_MODEL_TYPE = {
    "llama": LLAMA,
    "smollm3": QWEN,
    "mistral": MISTRAL,
    "ministral": QWEN,
    "ministral3": replace(MISTRAL, scales_queries_by_position=True),
    "mixtral": replace(MISTRAL, experts=Experts()),
    "phi3": replace(MISTRAL, fuses_qkv=True, mlps=(Mlp("mlp", "gate_up_proj", "gate_up_proj"),)),
    "qwen2": QWEN,
    "qwen3": QWEN,
    "qwen3_moe": replace(MISTRAL, experts=Experts(renormalizes_key="norm_topk_prob")),
    "qwen3_5_text": QWEN35,
    "qwen3_5_moe_text": replace(QWEN35, mlps=(SHARED_EXPERT,), experts=Experts()),
    "granite": GRANITE,
    "granitemoe": GRANITE_MOE,
    "granitemoeshared": GRANITE_MOE,
    "granitemoehybrid": GRANITE_MOE,  # Those without Mamba layers.
    "gemma3_text": GEMMA3,
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4,
    "gpt_oss": replace(QWEN, experts=Experts(router="mlp.router", is_clamped=True)),
}


def architecture_of(config: PreTrainedConfig) -> Architecture:
    """`config` is the language model's. It raises Unsupported for one that the kernels don't have."""
    if config.model_type not in BY_MODEL_TYPE:
        raise Unsupported(f"the architecture is {config.model_type}")
    return BY_MODEL_TYPE[config.model_type]
