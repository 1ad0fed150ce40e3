"""A cache's tensors as pages, which can be copied to the host and back."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from raysponse.backend.model.staging import to_device
from raysponse.engine.interface import PageContent, PageKind

Storage = dict[PageKind, list[torch.Tensor]]
"""Every tensor of a cache, viewed so that its first index is the page and its last is contiguous."""


class TensorPages:
    """Pages that are spread over several tensors, such as one for each layer."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = [tensor.view(torch.uint8) for tensor in tensors]
        self._device = tensors[0].device
        self._widths = [tensor[0].numel() for tensor in self._tensors]
        self.page_bytes = sum(self._widths)

    @torch.inference_mode()
    def copy(self, source: int, target: int) -> None:
        torch._foreach_copy_([each[target] for each in self._tensors], [each[source] for each in self._tensors])

    @torch.inference_mode()
    def read(self, indices: Sequence[int]) -> Callable[[], list[PageContent]]:
        index = self._index(indices)
        parts = [tensor.index_select(0, index).flatten(1) for tensor in self._tensors]
        gathered = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        on_host = gathered.to("cpu", non_blocking=True)
        done = torch.cuda.current_stream(self._device).record_event() if gathered.is_cuda else None

        def result() -> list[PageContent]:
            if done:
                done.synchronize()
            return [page.copy() for page in on_host.numpy()]  # So that each can be dropped by itself.

        return result

    @torch.inference_mode()
    def write(self, indices: Sequence[int], contents: Sequence[PageContent]) -> None:
        rows = to_device(torch.from_numpy(np.stack(contents)), self._device)
        index = self._index(indices)
        for tensor, part in zip(self._tensors, rows.split(self._widths, 1), strict=True):
            tensor.index_copy_(0, index, part.unflatten(1, tensor.shape[1:]))

    def _index(self, indices: Sequence[int]) -> torch.Tensor:
        return to_device(torch.tensor(indices), self._device)
