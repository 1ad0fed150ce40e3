"""Media to tokens and encodings, with what was done lately kept for each tenant."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import accumulate
from typing import Any, cast

import torch
import transformers
from cachetools import LRUCache

from raysponse.backend.media.features import ImageFeatures, tensor_bytes
from raysponse.backend.media.hooks import InputHook
from raysponse.backend.media.processor import Inputs, Processed, Processor, joined, on_device
from raysponse.core.errors import ApiError
from raysponse.core.job import Kind, Medium
from raysponse.core.logs import log_failure
from raysponse.engine.interface import PlacedMedium

TOKENS_KEPT = 1 << 20
PROCESSED_BYTES = 256 << 20
ENCODED_BYTES = 256 << 20


class ModelMedia:
    """A transformers model's MediaStep.

    Batched, an encoding is the medium's rows of the decoder's input. Otherwise it is the processor's output.
    """

    def __init__(self, model: transformers.PreTrainedModel, processor: Processor) -> None:
        self._model = model
        self._processor = processor
        self.decoder = InputHook(model.get_decoder())
        self._features = ImageFeatures(model)
        self.kinds: list[Kind] = []
        self.is_batched = True
        self._threads = torch.get_num_threads()
        self._tokens = _LockedCache(TOKENS_KEPT, len)
        self._processed = _LockedCache(PROCESSED_BYTES, lambda parts: tensor_bytes([part.inputs for part in parts]))
        self._encoded = _LockedCache(ENCODED_BYTES, tensor_bytes)

    def recall(self, tenant: str, medium: Medium) -> tuple[list[int] | None, object]:
        key = (tenant, medium.digest)
        encoded = self._encoded.get(key) if self.is_batched else None
        return self._tokens.get(key), encoded

    def expand(self, tenant: str, medium: Medium) -> list[int]:
        if medium.kind not in self.kinds:
            raise ApiError(f"This model takes no {medium.kind} input.", medium.param)
        tokens = [token for part in self._parts(tenant, medium) for token in part.tokens]
        self._tokens.put((tenant, medium.digest), tokens)
        return tokens

    def encode(self, tenant: str, media: Sequence[PlacedMedium]) -> None:
        torch.set_num_threads(self._threads)  # OpenMP keeps this for each thread.
        encode = self._embed if self.is_batched else self._parts
        for placed in media:
            placed.encoded = encode(tenant, placed.medium)
        key = _key(tenant, media)
        if not self.is_batched and self._encoded.get(key) is None:
            parts = [part for placed in media for part in cast(list[Processed], placed.encoded)]
            with _blamed_on(media[0].medium):
                features = self._image_features(parts)
            if features is not None:
                self._encoded.put(key, features)

    def features_given(self, tenant: str, media: Sequence[PlacedMedium]) -> AbstractContextManager[None]:
        """Within it, the model's forward skips its image encoder if `encode` has kept that work."""
        return self._features.given(self._encoded.get(_key(tenant, media)))

    @torch.inference_mode()
    def decoder_inputs(self, part: Processed) -> Inputs:
        """What the text decoder would be given. The model's own forward does the encoding, and is stopped there."""
        inputs = on_device({"input_ids": torch.tensor([part.tokens]), **part.inputs}, self._model)
        return self.decoder.intercept(lambda: self._model(**inputs, use_cache=False))

    @torch.inference_mode()
    def _image_features(self, parts: list[Processed]) -> object:
        if not any("pixel_values" in part.inputs for part in parts):
            return None
        tokens = [token for part in parts for token in part.tokens]
        starts = accumulate((len(part.tokens) for part in parts), initial=0)
        inputs = {"input_ids": torch.tensor([tokens]), **joined(list(zip(starts, parts, strict=False)), len(tokens))}
        forward = partial(self._model, **on_device(inputs, self._model), use_cache=False)
        return self._features.compute(partial(self.decoder.intercept, forward))

    def _parts(self, tenant: str, medium: Medium) -> list[Processed]:
        key = (tenant, medium.digest)
        parts: list[Processed] | None = self._processed.get(key)
        if parts is None:
            parts = self._processor.process(medium)
            self._processed.put(key, parts)
        return parts

    def _embed(self, tenant: str, medium: Medium) -> torch.Tensor:
        key = (tenant, medium.digest)
        rows: torch.Tensor | None = self._encoded.get(key)
        if rows is None:
            parts = self._parts(tenant, medium)
            with _blamed_on(medium):
                rows = torch.cat([self.decoder_inputs(part)["inputs_embeds"][0] for part in parts]).cpu()
            if len(rows) != sum(len(part.tokens) for part in parts):
                raise ApiError(f"The model can't take this {medium.kind}.", medium.param)
            self._encoded.put(key, rows)
        return rows


class _LockedCache:
    """An LRU cache by tenant and digest, which any thread may use."""

    def __init__(self, limit: int, size: Callable[[Any], int]) -> None:
        self._cache: LRUCache[tuple[str, bytes], Any] = LRUCache(limit, size)
        self._lock = threading.Lock()

    def get(self, key: tuple[str, bytes]) -> Any:
        with self._lock:
            return self._cache.get(key)

    def put(self, key: tuple[str, bytes], value: object) -> None:
        with self._lock, suppress(ValueError):  # It is larger than the whole cache.
            self._cache[key] = value


def _key(tenant: str, media: Sequence[PlacedMedium]) -> tuple[str, bytes]:
    return tenant, b"".join(placed.medium.digest for placed in media)


@contextmanager
def _blamed_on(medium: Medium) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log_failure("An encoder failed", error)
        raise ApiError(f"The model failed on this {medium.kind}.", medium.param, "server_error", 500) from error
