"""POST /tokenize and /detokenize, and GET /tokenizer_info, as vLLM and llama.cpp have them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from raysponse.api.completions.chat_body import ChatBody
from raysponse.api.transport.body_limits import read_body
from raysponse.api.transport.http import ignored_header, json_reply, service_of, tenant_of
from raysponse.core.errors import ApiError
from raysponse.core.limits import MAX_TOKENS_TO_COUNT
from raysponse.core.wire import JsonDict, Name, Wire, read, refuse

router = APIRouter()


class TokenizeBody(Wire):
    """A `prompt`, or else `messages` with any other fields of a chat completion."""

    model: Name | None = None
    prompt: str | None = None
    content: str | None = None  # llama.cpp's name for it.
    add_special_tokens: bool | None = Field(None, validation_alias=AliasChoices("add_special_tokens", "add_special"))
    return_token_strs: bool = False


class DetokenizeBody(Wire):
    model: Name | None = None
    tokens: Annotated[list[int], Field(max_length=MAX_TOKENS_TO_COUNT)]


@router.post("/tokenize")
@router.post("/v1/tokenize", include_in_schema=False)
async def tokenize(request: Request) -> Response:
    service = service_of(request)
    body = await read_body(TokenizeBody, request)
    model = service.model(body.model)
    text = body.content if body.prompt is None else body.prompt
    if (text is None) != ("messages" in (body.model_extra or {})):
        refuse("prompt", "Give either a prompt or messages.")
    if text is None:
        tokens, ignored = await _tokenize_chat(request, request.state.json)
    else:
        # Each server's own default: vLLM adds them, and llama.cpp doesn't.
        adds_special = body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens
        await model.probe()  # Its replicas may allow less context than the model states.
        with _errors_naming("content" if body.prompt is None else "prompt"):
            tokens = await service.tokenize(model, tenant_of(request), text, adds_special)
        ignored = list(body.ignored())
    texts = [model.prompter.token_text(token) for token in tokens] if body.return_token_strs else None
    reply = {"count": len(tokens), "max_model_len": model.context_tokens, "tokens": tokens, "token_strs": texts}
    return json_reply(reply, headers=ignored_header(ignored))


@router.post("/detokenize")
@router.post("/v1/detokenize", include_in_schema=False)
async def detokenize(request: Request) -> Response:
    service = service_of(request)
    body = await read_body(DetokenizeBody, request)
    text = await service.detokenize(service.model(body.model), tenant_of(request), body.tokens)
    return json_reply({"prompt": text, "content": text}, headers=ignored_header(body.ignored()))


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request, model: str | None = None) -> Response:
    """With this, lm-eval uses the two routes above, and needs no copy of the tokenizer."""
    prompter = service_of(request).model(model).prompter
    return json_reply({**prompter.special_tokens, "chat_template": prompter.template})


@contextmanager
def _errors_naming(param: str) -> Iterator[None]:
    """The service calls any text `input`."""
    try:
        yield
    except ApiError as error:
        if error.param != "input":
            raise
        message = error.message.replace("input: ", f"{param}: ", 1)
        raise ApiError(message, param, error.code, error.status, error.should_retry) from None


async def _tokenize_chat(request: Request, data: JsonDict) -> tuple[list[int], list[str]]:
    body = read(ChatBody, {name: value for name, value in data.items() if name != "return_token_strs"})
    with body.own_errors():
        rendered = await service_of(request).render(replace(body.turn(), tenant=tenant_of(request)))
        for medium in rendered.prompt.media:
            reason = f"This {medium.kind} has no token ids. /v1/responses/input_tokens counts it."
            refuse(medium.param, reason, "unsupported_value")
    return rendered.prompt.tokens, [body.own_name(name) for name in rendered.ignored]
