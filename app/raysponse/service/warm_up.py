"""A turn that is kept but not answered, so that the next one finds its prompt in the prefix cache."""

from contextlib import aclosing
from dataclasses import replace

from raysponse.core.job import Chunk
from raysponse.core.logs import log_failure
from raysponse.core.request.items import Message, Text
from raysponse.core.request.turn import Turn
from raysponse.service.output.builder import Event
from raysponse.service.planning.plan import Plan
from raysponse.service.service import Service
from raysponse.service.state.persistence import TurnWriter


async def prepare_unanswered(service: Service, turn: Turn) -> Plan:
    if turn.previous_response_id or any(isinstance(item, Message) and item.role == "user" for item in turn.items):
        return await service.prepare(turn)
    stand_in = Message(role="user", content=[Text(text="?")])  # Some templates refuse a chat without a user.
    plan = await service.prepare(replace(turn, items=[*turn.items, stand_in]))
    return replace(plan, turn=replace(plan.turn, items=plan.turn.items[:-1]))


async def complete_unanswered(service: Service, plan: Plan) -> list[Event]:
    try:
        draft = service.reply(plan).draft
        events = draft.begin() + draft.end("stop")
        if plan.turn.store or plan.hold:
            await service.database.write(TurnWriter(plan.turn, plan.hold).end, events[-1]["response"])
        return events
    finally:
        if plan.hold:
            plan.hold.release()


async def warm_cache(plan: Plan) -> None:
    try:
        async with aclosing(plan.model.generate(replace(plan.job, max_tokens=1))) as chunks:
            async for chunk in chunks:
                if isinstance(chunk, Chunk) and chunk.finish:
                    break
    except Exception as error:  # The response is complete already, and the next turn can do without the cache.
        log_failure("A warm-up failed", error)
