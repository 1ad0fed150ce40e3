"""POST /v1/completions: text that continues a prompt, with no template and no parsing."""

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fastapi import APIRouter, Request, Response

from raysponse.api.completions.choices import ChoiceEncoder, ObjectNames, answer
from raysponse.api.completions.text_body import CompletionsBody
from raysponse.api.transport.body_limits import read_body
from raysponse.api.transport.http import service_of, tenant_of
from raysponse.core.wire import JsonDict
from raysponse.service.output.events import Event, Finished, ItemDelta, Outcome, PromptScored, Started, TokenLogprob
from raysponse.service.reply.reply import Reply
from raysponse.service.service import Service

NAMES = ObjectNames(id_prefix="cmpl", whole="text_completion", chunk="text_completion")
LOGPROB_FIELDS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
CONTINUATION_BYTES = range(0x80, 0xC0)  # Of UTF-8.

router = APIRouter()


@router.post("/v1/completions")
async def create_completion(request: Request) -> Response:
    return await complete_text(service_of(request), await read_body(CompletionsBody, request), tenant_of(request))


async def complete_text(service: Service, body: CompletionsBody, tenant: str, *, is_batch: bool = False) -> Response:
    turns = [replace(turn, is_batch=is_batch) for turn in body.turns(tenant)]

    def encoder_for(reply: Reply) -> TextEncoder:
        return TextEncoder(reply.plan.prompt.text if body.echo else "", reply.turn.logprobs)

    return await answer(service, body, turns, encoder_for, NAMES)


class TextEncoder(ChoiceEncoder):
    def __init__(self, echo: str, has_logprobs: bool) -> None:
        self._echo = echo
        self._has_logprobs = has_logprobs
        self._texts: list[str] = []
        self._logprobs: JsonDict = {name: [] for name in LOGPROB_FIELDS}
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def chunks(self, event: Event) -> Iterator[JsonDict]:
        match event:
            case Started() if not (self._echo and self._has_logprobs):
                yield self._chunk(self._echo, None)
            case PromptScored():
                yield self._chunk(self._echo, event.tokens)
                self._decoder.reset()
                self._offset = len(self._echo)
            case ItemDelta():
                yield self._chunk(event.text, event.logprobs)
            case Finished(outcome):
                yield {"text": "", "logprobs": None, "finish_reason": outcome.finish}

    def whole(self, outcome: Outcome) -> JsonDict:
        logprobs = self._logprobs if self._has_logprobs else None
        return {"text": "".join(self._texts), "logprobs": logprobs, "finish_reason": outcome.finish}

    def _chunk(self, text: str, tokens: Iterable[TokenLogprob] | None) -> JsonDict:
        self._texts.append(text)
        logprobs = self._encode_logprobs(tokens) if self._has_logprobs and tokens is not None else None
        return {"text": text, "logprobs": logprobs, "finish_reason": None}

    def _encode_logprobs(self, tokens: Iterable[TokenLogprob]) -> JsonDict:
        logprobs: JsonDict = {name: [] for name in LOGPROB_FIELDS}
        for token in tokens:
            logprobs["tokens"].append(token.text)
            logprobs["token_logprobs"].append(token.logprob)
            logprobs["top_logprobs"].append(_likeliest(token))
            logprobs["text_offset"].append(self._advance(token.data))
        for name in LOGPROB_FIELDS:
            self._logprobs[name] += logprobs[name]
        return logprobs

    def _advance(self, data: bytes) -> int:
        """The index in the text of the character in which the next token begins."""
        if data and data[0] not in CONTINUATION_BYTES:
            self._offset += len(self._decoder.decode(b"", final=True))
        start = self._offset
        text = self._decoder.decode(data)
        if self._echo and not start and not self._echo.startswith(text):  # The tokenizer added a token, or a space.
            text = text[1:] if self._echo.startswith(text[1:]) else ""
        self._offset += len(text)
        return start


def _likeliest(token: TokenLogprob) -> dict[str, float | None] | None:
    """The chosen token is always among them. Of tokens with one spelling, the likeliest stands."""
    if token.logprob is None:
        return None
    likeliest: dict[str, float | None] = {}
    for candidate in [*token.top, token]:
        likeliest.setdefault(candidate.text, candidate.logprob)
    return likeliest
