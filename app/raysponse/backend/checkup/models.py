"""Models with real shapes and random weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "8b": (128256, 4096, 14336, 32, 32, 8),
    "1b": (128256, 2048, 8192, 16, 32, 8),
    "tiny": (512, 64, 128, 2, 4, 2),
}


def random_model(model_type: str, shape: str, device: torch.device, **settings: object) -> PreTrainedModel:
    """In the dtype that a replica would choose for the device."""
    sizes = dict(zip(_SIZES, SHAPES[shape], strict=True))
    config = AutoConfig.for_model(model_type, max_position_embeddings=8192, eos_token_id=None, **sizes | settings)
    has_bfloat16 = device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if has_bfloat16 else torch.float16)
    evaluating: PreTrainedModel = model.eval().requires_grad_(False)
    return evaluating


def random_tokens(count: int, vocabulary_size: int) -> list[int]:
    return torch.randint(vocabulary_size, (count,)).tolist()
