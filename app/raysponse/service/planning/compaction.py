"""What a compaction item holds: how a history is divided to make one, and how one is read back."""

import hashlib
from dataclasses import dataclass, field

from pydantic import BaseModel

from raysponse.core.errors import ApiError
from raysponse.core.limits import MAX_CONTEXTS_TO_COMPACT
from raysponse.core.request.items import (
    AddedTools,
    Call,
    Compaction,
    CompactionTrigger,
    Item,
    Message,
    Reasoning,
    Result,
    SearchResult,
    Text,
    attachments_of,
    is_medium,
    with_attachments,
)
from raysponse.service.models.served_model import ServedModel
from raysponse.service.planning.attachments import digest_of
from raysponse.service.planning.function_items import as_function_items
from raysponse.service.planning.size import line_of, size_of, transcript_of
from raysponse.service.planning.truncation import cuts_of, is_system, is_user
from raysponse.store.encryption import Cipher

PURPOSE = "compaction"
SUMMARY_ID = "summary"
SUMMARY_NOTE = "The conversation so far was shortened. This is its summary:\n"
MIN_SUMMARY_TOKENS = 128
MAX_SUMMARY_TOKENS = 2048


@dataclass
class Context:
    """What a turn's items amount to: those that the model reads, and those that declare tools."""

    items: list[Item] = field(default_factory=list)
    declarations: list[AddedTools | SearchResult] = field(default_factory=list)
    seen: set[str] = field(default_factory=set)  # What earlier compactions stood for.


class Contents(BaseModel):
    """Clients and stores keep these, sealed, so every release must read them."""

    systems: list[Item]
    users: list[Item]
    summary: str = ""
    latest: list[Item]  # What the model has yet to answer, and calls that await a result.
    declarations: list[AddedTools | SearchResult]
    seen: set[str]  # Digests of the users' messages that it stands for.

    def has_missed(self, item: Item) -> bool:
        """Whether it is a user's message that this doesn't stand for."""
        return _is_users_own(item) and _digest(item) not in self.seen

    def replacing(self, before: Context) -> Context:
        """A client may drop what came before, replay it, or put new messages there."""
        systems = [item for item in before.items if is_system(item)] or self.systems
        unseen = [item for item in before.items if self.has_missed(item)]
        summary = Message(id=SUMMARY_ID, role="user", content=[Text(text=SUMMARY_NOTE + self.summary)])
        declarations = {repr((one.type, one.tools)): one for one in [*self.declarations, *before.declarations]}
        items = [*systems, *unseen, *self.users, summary, *self.latest]
        return Context(items, list(declarations.values()), self.seen | before.seen)


@dataclass(frozen=True)
class PendingCompaction:
    """A compaction that lacks only its summary."""

    contents: Contents
    transcript: str
    summary_tokens: int

    def item(self, summary: str, cipher: Cipher, tenant: str) -> Compaction:
        contents = self.contents.model_copy(update={"summary": summary}).model_dump_json(by_alias=True)
        return Compaction(encrypted_content=cipher.seal(contents, PURPOSE, tenant))

    @property
    def users_messages(self) -> list[Item]:
        return [item for item in [*self.contents.users, *self.contents.latest] if is_user(item)]


def context_of(items: list[Item], cipher: Cipher, tenant: str) -> Context:
    context = Context()
    for item in items:
        if isinstance(item, Compaction):
            context = contents_of(item, cipher, tenant).replacing(context)
        elif not isinstance(item, CompactionTrigger):
            context.items += as_function_items([_unsealed(item, cipher, tenant)])
            if isinstance(item, AddedTools | SearchResult):
                context.declarations.append(item)
    return context


def divide(context: Context, model: ServedModel, threshold: int | None) -> PendingCompaction:
    """Sets apart what stays word for word. The rest is to be summarized."""
    share = min(model.context_tokens, threshold or model.context_tokens) // 4
    items = [item for item in context.items if not is_system(item)]
    cut = _start_of_latest(items, model, share)
    earlier = _without_media([item for item in items[:cut] if not isinstance(item, Reasoning)])
    size = size_of(earlier, model)
    limit = MAX_CONTEXTS_TO_COMPACT * model.context_tokens
    if size > limit:
        message = f"input: It is about {size} tokens, and at most {limit} can be compacted."
        raise ApiError(message, "input", "context_length_exceeded")
    answered = {item.call_id for item in earlier if isinstance(item, Result)}
    awaiting = [item for item in earlier if isinstance(item, Call) and item.call_id not in answered]
    contents = Contents(
        systems=[item for item in context.items if is_system(item)],
        users=_newest([item for item in earlier if _is_users_own(item)], model, share),
        latest=[*awaiting, *items[cut:]],
        declarations=context.declarations,
        seen=context.seen | {_digest(item) for item in [*items, *earlier] if is_user(item)},
    )
    summary_tokens = min(max(min(size // 4, share), MIN_SUMMARY_TOKENS), MAX_SUMMARY_TOKENS, model.context_tokens // 8)
    return PendingCompaction(contents, transcript_of(earlier), summary_tokens)


def _start_of_latest(items: list[Item], model: ServedModel, share: int) -> int:
    """A last question always stays whole, and the last calls with their results do if they are short."""
    cut = cuts_of(items)[-1] if items else 0
    if items and isinstance(items[-1], Result):
        cut += is_user(items[cut])
        return cut if size_of(items[cut:], model) <= share else len(items)
    return cut if items and _is_users_own(items[-1]) else len(items)


def _newest(messages: list[Item], model: ServedModel, tokens: int) -> list[Item]:
    kept = []
    for message in reversed(messages):
        size = size_of([message], model)
        if size <= tokens:
            kept.append(message)
            tokens -= size
    return kept[::-1]


def _without_media(items: list[Item]) -> list[Item]:
    return with_attachments(items, lambda part: [Text(text=part.text) if part.kind else part])


def _is_users_own(item: Item) -> bool:
    return is_user(item) and item.id != SUMMARY_ID


def _digest(item: Item) -> str:
    media = b"".join(map(digest_of, filter(is_medium, attachments_of([item]))))
    return hashlib.sha256(line_of(item).encode() + media).hexdigest()[:16]


def contents_of(item: Compaction, cipher: Cipher, tenant: str) -> Contents:
    text = cipher.open(item.encrypted_content, PURPOSE, tenant)
    if not text:
        message = (
            "input: A compaction item can't be decrypted. It was altered, or made by another server or for another"
            " API key. Send the history that it stood for."
        )
        raise ApiError(message, "input", "invalid_encrypted_content")
    return Contents.model_validate_json(text)


def _unsealed(item: Item, cipher: Cipher, tenant: str) -> Item:
    """Reasoning that we can't open came from another server, and its summary stands in for it."""
    if isinstance(item, Reasoning) and item.encrypted_content and not item.content:
        text = cipher.open(item.encrypted_content, "reasoning", tenant)
        return Reasoning(content=[Text(text=text)]) if text else item
    return item
