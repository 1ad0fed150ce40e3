"""What a model's layers need to know of the step that they are computing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from raysponse.backend.paged.attention import Attend, Layer, Store


class StateGroup(NamedTuple):
    """Spans of one length, whose recurrent states advance together. All of a step's decodes are one group."""

    rows: Tensor  # [sequence, token], in the flat batch.
    slots: Tensor  # [sequence], in the pool of states.


# Advances states of [slot, head, key, value] in place, and returns [token, head, value]. After the groups it takes
# queries and keys [token, key head, key], values, and log decays and rates [token, head]. With rates it is the gated
# delta rule, and without them Mamba-2's scan.
Recur = Callable[[Tensor, Sequence[StateGroup], Tensor, Tensor, Tensor, Tensor, Tensor | None], Tensor]


class LayerCache(NamedTuple):
    layer: Layer
    keys_and_values: Tensor  # [2, slot, kv head, size]
    pool: int  # 0 for blocks, and 1 for window blocks.


@dataclass(frozen=True, slots=True)
class Step:
    """One pass over a flat batch. transformers hands it down to every layer, as the keyword argument `paged_step`."""

    caches: dict[object, list[LayerCache]]  # By attention module.
    slots: Sequence[Tensor]  # For each pool, where each token's key and value go in a cache.
    store: Store
    attends: Sequence[Attend]  # For each pool.
    state_groups: list[StateGroup]
    _visits: dict[object, int] = field(default_factory=dict)

    def cache_of(self, module: object) -> LayerCache:
        """An attention module's cache. In a model that loops over its layers, a module has one for each visit."""
        visit = self._visits.get(module, 0)
        self._visits[module] = visit + 1
        return self.caches[module][visit]
