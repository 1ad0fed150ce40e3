"""Which of a model's modules hold its large matrices, and only multiply by them or look rows up in them."""

from torch import nn
from transformers import PreTrainedModel

from raysponse.backend.weights.experts import ExpertLayout

# Small projections that decide much, so that rounding them would cost accuracy and save nothing.
_ROUTERS_AND_GATES = {"router", "gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba"}
_READ_DIRECTLY = {"kv_b_proj", "dt_proj"}  # By latent attention, and by Mamba-1.


def matrix_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The language model's linear layers, tables of tokens and experts, by name. Towers have none."""
    text_modules = {*model.get_decoder().modules(), model.get_output_embeddings()}
    embedding = model.get_input_embeddings()
    found = {}
    for name, module in model.named_modules():
        parts = name.split(".")
        if module not in text_modules or (_ROUTERS_AND_GATES | _READ_DIRECTLY).intersection(parts):
            continue
        is_linear = type(module) is nn.Linear  # A subclass may do anything with its weight.
        is_table = isinstance(module, nn.Embedding) and (module is embedding or parts[-1].startswith("embed_tokens"))
        if is_linear or is_table or ExpertLayout.of(module):
            found[name] = module
    return found


def tower_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The outermost modules that text doesn't pass through, by name: encoders of media, and their projectors."""
    text_roots = (model.get_decoder(), model.get_output_embeddings())

    def towers_in(parent: nn.Module, prefix: str) -> dict[str, nn.Module]:
        found = {}
        for name, child in parent.named_children():
            if not any(module in text_roots for module in child.modules()):
                found[prefix + name] = child
            elif child not in text_roots:
                found |= towers_in(child, f"{prefix}{name}.")
        return found

    is_text_only = model.config.get_text_config(decoder=True) is model.config
    return {} if is_text_only or model in text_roots else towers_in(model, "")
