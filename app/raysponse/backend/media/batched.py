"""Media in the batch: their rows overwrite the decoder's input, on any path and wherever that path lays them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
import transformers

from raysponse.backend.cpu.forward import FusedForward
from raysponse.backend.media.encoder import ModelMedia
from raysponse.backend.media.hooks import InputHook
from raysponse.backend.media.processor import Inputs
from raysponse.backend.model.forward import Carried, Forward
from raysponse.backend.model.pages import Storage
from raysponse.engine.interface import Capacity, Span


class BatchedMediaForward:
    """A Forward that puts media's embeddings into the batch of another.

    The inner path reads -1 - n in place of a medium's token, n being its row in a table of this step. So a position
    makes a row a medium's, and a placeholder that is drafted or written is a token like any other.
    """

    def __init__(self, inner: Forward, model: transformers.PreTrainedModel, media: ModelMedia) -> None:
        self._inner = inner
        self._model_hook = InputHook(model)
        self.media = media

    @property
    def capacity(self) -> Capacity:
        return self._inner.capacity

    def logits(self, spans: Sequence[Span], carried: Carried | None = None) -> torch.Tensor:
        if not any(span.media for span in spans):
            return self._inner.logits(spans, carried)
        table = _MediaRows(self.media)
        marked = [replace(span, tokens=_MarkedTokens(span, table)) if span.media else span for span in spans]
        with self._model_hook.calling(table.unmark), self.media.decoder.calling(table.overwrite):
            return self._inner.logits(marked, carried)

    def storage(self) -> Storage:
        return self._inner.storage()

    def release(self, key: int) -> None:
        self._inner.release(key)


class FusedMediaForward:
    """A Forward that gives media's embeddings to the fused CPU path, which takes them beside the tokens."""

    def __init__(self, inner: FusedForward, model: transformers.PreTrainedModel, media: ModelMedia) -> None:
        self._inner = inner
        # Granite's decoder scales whatever embeddings it is given, and the kernels take them as they are.
        self._scale = getattr(model.get_decoder(), "embedding_multiplier", 1)
        self.media = media

    @property
    def capacity(self) -> Capacity:
        return self._inner.capacity

    def logits(self, spans: Sequence[Span], carried: Carried | None = None) -> torch.Tensor:
        rows: list[int] = []
        embeddings = []
        first_row = 0
        for span in spans:
            for position, encoded in _encoded_within(self.media, span, span.start, span.end):
                row = first_row + position - span.start
                rows += range(row, row + len(encoded))
                embeddings.append(encoded)
            first_row += span.end - span.start
        given = (rows, torch.cat(embeddings) * self._scale) if rows else None
        return self._inner.logits(spans, carried, given)

    def storage(self) -> Storage:
        return self._inner.storage()

    def release(self, key: int) -> None:
        self._inner.release(key)


def _encoded_within(media: ModelMedia, span: Span, start: int, end: int) -> Iterator[tuple[int, torch.Tensor]]:
    """The embeddings that each of a sequence's media has between two positions, after the position of the first."""
    for placed in span.media:
        first = max(start, placed.start)
        last = min(end, placed.end)
        if first < last:
            if placed.encoded is None:  # Its blocks were cached when it came, and are gone.
                media.encode(span.job.tenant, [placed])
            yield first, cast(torch.Tensor, placed.encoded)[first - placed.start : last - placed.start]


class _MediaRows:
    """One step's table of media embeddings."""

    def __init__(self, media: ModelMedia) -> None:
        self._media = media
        self._rows: list[torch.Tensor] = []
        self._marks = torch.empty(0)

    def mark(self, span: Span, start: int, end: int) -> list[int]:
        tokens = list(span.tokens[start:end])
        for position, encoded in _encoded_within(self._media, span, start, end):
            mark = -1 - sum(map(len, self._rows))
            self._rows.append(encoded)
            first = position - start
            tokens[first : first + len(encoded)] = range(mark, mark - len(encoded), -1)
        return tokens

    def unmark(self, inputs: Inputs) -> None:
        if self._rows:
            self._marks = inputs["input_ids"]
            inputs["input_ids"] = self._marks.clamp(min=0)

    def overwrite(self, inputs: Inputs) -> None:
        if self._rows:
            embeds = inputs["inputs_embeds"]
            is_medium = self._marks < 0
            embeds[is_medium] = torch.cat(self._rows).to(embeds)[-1 - self._marks[is_medium]]


class _MarkedTokens(Sequence[int]):
    """A span's tokens, marked as slices are read, since the safe path may read more than the span, or nothing."""

    def __init__(self, span: Span, table: _MediaRows) -> None:
        self._span = span
        self._table = table

    def __len__(self) -> int:
        return len(self._span.tokens)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            start, end, _ = index.indices(len(self))
            return self._table.mark(self._span, start, end)
        return self._span.tokens[index]
