"""What travels between the ingress and the replica of an encoder: a model that embeds or reranks."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from raysponse.core.job import Failed, Heartbeat

EncoderTask = Literal["embed", "rerank"]
Task = Literal["generate", "embed", "rerank"]
Role = Literal["query", "document"]
Floats = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Row:
    """One input of the model: a text, or a query with a document."""

    tokens: list[int]
    prompt_tokens: int = 0  # The leading tokens that are the model's prompt. Some models leave them out of the pooling.
    second_segment: int | None = None  # Where the tokens of type 1 begin.


@dataclass(frozen=True, slots=True)
class EncodeJob:
    rows: list[Row]
    tenant: str = ""
    fingerprint: str = ""  # Of the model that it was tokenized for. No other runs it.
    is_batch: bool = False  # Nobody waits for it, so it runs on what the others leave.


@dataclass(frozen=True, slots=True)
class Encoded:
    outputs: Floats  # For each row its vector, or its one logit.


@dataclass(frozen=True, slots=True)
class EncoderInfo:
    """What a replica has loaded. It answers with this, and nothing else, to a job that was made for another.

    It holds all that an ingress needs. So an ingress reads none of the model's files, and starts without them.
    """

    task: EncoderTask
    fingerprint: str  # Of all that decides the outputs, on any machine: vectors with the same one can be compared.
    context_tokens: int
    dimensions: int
    vocabulary_size: int
    prompts: dict[str, str]  # By role, and under "" for a text that has none.
    tokenizer: str = field(repr=False)  # As JSON.


EncoderMessage = Encoded | EncoderInfo | Heartbeat | Failed
