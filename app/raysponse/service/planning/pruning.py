"""Drops the part of a history that no prompt of a turn can hold, so that it is neither kept in memory nor copied."""

from dataclasses import replace
from itertools import accumulate, pairwise

from raysponse.core.limits import MAX_CHARACTERS_PER_TOKEN
from raysponse.core.request.items import (
    AddedTools,
    Compaction,
    CompactionTrigger,
    ConfigurationUpdate,
    Item,
    McpApprovalRequest,
    McpCall,
    McpListing,
    Reasoning,
    SearchCall,
    SearchResult,
    attachments_of,
    is_medium,
)
from raysponse.core.request.turn import LoadedTurn
from raysponse.service.models.served_model import ServedModel
from raysponse.service.planning.compaction import contents_of, context_of
from raysponse.service.planning.function_items import as_function_items
from raysponse.service.planning.size import transcript_of
from raysponse.service.planning.truncation import STRIDES, cuts_of, is_system, is_user
from raysponse.store.encryption import Cipher


def prune(loaded: LoadedTurn, model: ServedModel, cipher: Cipher) -> LoadedTurn:
    turn = loaded.turn
    history = loaded.history
    compacted: list[Item] = []
    last = max((index for index, item in enumerate(history) if isinstance(item, Compaction)), default=None)
    if last is not None:
        compacted = _surviving_compaction(history[: last + 1], cipher, turn.tenant)
        history = history[last + 1 :]
    if turn.truncates and not (turn.compact_threshold or turn.only_compacts):  # A summary reads it all.
        history = _surviving_truncation(history, loaded.items, model)
    return replace(loaded, history=[*compacted, *history])


def _surviving_compaction(items: list[Item], cipher: Cipher, tenant: str) -> list[Item]:
    """The last of the items is the compaction."""
    *before, compaction = items
    assert isinstance(compaction, Compaction)
    contents = contents_of(compaction, cipher, tenant)
    context = context_of([item for item in before if not _is_lasting(item)], cipher, tenant)
    shown = [item for item in context.items if is_system(item) or contents.has_missed(item)]
    return [*shown, *filter(_is_lasting, before), compaction]


def _surviving_truncation(history: list[Item], own: list[Item], model: ServedModel) -> list[Item]:
    """It keeps far more than fits, and moves on by strides, so that later turns find their prefix cached."""
    room = model.max_context_tokens * MAX_CHARACTERS_PER_TOKEN
    starts = [0, *accumulate(_characters(item, model) for item in history)]
    if starts[-1] <= room:
        return history
    stride = room // STRIDES
    cuts = [cut for cut in cuts_of([*history, *own[:1]]) if cut <= len(history)]
    stable = (cut for before, cut in pairwise(cuts) if starts[cut] // stride > starts[before] // stride)
    cut = next((cut for cut in stable if starts[-1] - starts[cut] <= room), cuts[-1])
    begun = [*history, *own[:1]][: cut + 1]
    task = max((index for index, item in enumerate(begun) if is_user(item)), default=None)
    return [item for index, item in enumerate(history) if index >= cut or index == task or _outlasts_cuts(item)]


def _characters(item: Item, model: ServedModel) -> int:
    """At least this much of it is in a prompt that holds it."""
    if isinstance(item, Reasoning | CompactionTrigger) or _outlasts_cuts(item):
        return 0
    shown = list(as_function_items([item]))
    return len(transcript_of(shown)) + sum(map(is_medium, attachments_of(shown))) * model.media_tokens


def _outlasts_cuts(item: Item) -> bool:
    return is_system(item) or _is_lasting(item)


def _is_lasting(item: Item) -> bool:
    """Whether it bears on a turn's settings, tools or approvals, even where the model doesn't read it."""
    if isinstance(item, McpCall):
        return bool(item.approval_request_id)
    return isinstance(
        item, ConfigurationUpdate | AddedTools | SearchCall | SearchResult | McpListing | McpApprovalRequest
    )
