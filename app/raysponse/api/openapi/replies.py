"""The shapes of replies. They only describe: routes write plain dicts.

Where OpenAI's SDK has a type, that is used, except for responses and items. Its hundreds of types for those take
Swagger UI many seconds to open.
"""

from datetime import date
from typing import Any, Generic, Literal, TypeVar

from openai.types import Model, VectorStoreSearchResponse
from openai.types.responses import ResponseUsage
from openai.types.vector_stores import FileContentResponse
from pydantic import BaseModel, Field

from raysponse.core.wire import JsonDict
from raysponse.service.models.status import ModelStatus

T = TypeVar("T")


class ErrorDetails(BaseModel):
    message: str
    type: str
    param: str | None = Field(description="The path of the field that is at fault, such as `input[2].role`.")
    code: str | None


class ErrorReply(BaseModel):
    error: ErrorDetails


class MessagesErrorDetails(BaseModel):
    type: str
    message: str


class MessagesErrorReply(BaseModel):
    type: Literal["error"]
    error: MessagesErrorDetails
    request_id: str


class Page(BaseModel, Generic[T]):
    object: Literal["list"]
    data: list[T]
    first_id: str | None
    last_id: str | None = Field(description="Give it as `after` for the next page.")
    has_more: bool


class Deleted(BaseModel):
    id: str
    object: str
    deleted: Literal[True]


class ReplyPart(BaseModel, extra="allow"):
    type: str = Field(examples=["output_text"])
    text: str = ""
    annotations: list[JsonDict] = Field([], description="The citations of a search.")


class ReplyItem(BaseModel, extra="allow"):
    """Its other fields depend on its type, as in OpenAI's API."""

    id: str
    type: str = Field(examples=["message"], description="Such as `message`, `reasoning` or `function_call`.")
    status: str = Field("completed", description="`incomplete` if it was cut off.")
    role: str = Field("assistant", description="A message's.")
    content: list[ReplyPart] = Field([], description="The text of a message, or of reasoning.")
    call_id: str = Field("", description="A call's. Its result is sent back with this id.")
    name: str = Field("", description="The tool that is called.")
    arguments: Any = Field(None, description="A function's arguments, as JSON text.")


class ResponseReply(BaseModel, extra="allow"):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: Literal["completed", "incomplete", "failed", "cancelled", "queued", "in_progress"]
    output: list[ReplyItem]
    error: dict[Literal["code", "message"], str] | None
    incomplete_details: dict[Literal["reason"], str] | None
    usage: ResponseUsage | None


class Compacted(BaseModel):
    id: str
    object: Literal["response.compaction"]
    created_at: int
    output: list[ReplyItem] = Field(description="The user's messages, and a `compaction` item with the summary.")
    usage: ResponseUsage


class ExplainedSetting(BaseModel):
    value: Any
    source: str = Field(description="What set it, or `fallback`.")


class Explanation(BaseModel):
    prompt: str
    input_tokens: int | None = Field(description="Null if the prompt has media.")
    profile: str | None
    ignored: list[str]
    settings: dict[str, ExplainedSetting]


class MessageUsage(BaseModel):
    input_tokens: int = Field(description="Without those that were cached.")
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessageReply(BaseModel):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[JsonDict] = Field(description="Blocks of the types `text`, `thinking` and `tool_use`.")
    stop_reason: str
    stop_sequence: str | None
    usage: MessageUsage


class MessageTokenCount(BaseModel):
    input_tokens: int


class RerankResult(BaseModel):
    index: int = Field(description="The document's place in the request.")
    relevance_score: float
    document: dict[Literal["text"], str] | None = None


class Reranked(BaseModel):
    id: str
    model: str
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]
    results: list[RerankResult] = Field(description="The best first.")


class SearchResults(BaseModel):
    object: Literal["vector_store.search_results.page"]
    search_query: list[str]
    data: list[VectorStoreSearchResponse]


class FileText(BaseModel):
    object: Literal["vector_store.file_content.page"]
    file_id: str
    filename: str
    data: list[FileContentResponse]


class ModelCard(Model):
    max_model_len: int | None = Field(description="Its context in tokens, once that is known.")
    status: ModelStatus
    input_modalities: list[str] | None = Field(None, description="What a model that generates text takes.")
    task: Literal["embed", "rerank"] | None = Field(None, description="A model that generates text has none.")


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelCard]
    models: list[JsonDict] = Field(description="The models that generate text, as Codex's catalog has them.")


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(BaseModel):
    prompt: str
    content: str = Field(description="The same, under llama.cpp's name.")


class TokenizerInfo(BaseModel, extra="allow"):
    """Also each special token that the tokenizer has, such as `eos_token`."""

    chat_template: Any


class DailyUsage(BaseModel):
    day: date = Field(description="In UTC.")
    tenant: str
    model: str
    requests: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int


class UsageList(BaseModel):
    object: Literal["list"]
    tenant: str
    data: list[DailyUsage]


class Verdict(BaseModel):
    status: Literal["ok", "unavailable"]
    reason: str | None = None
