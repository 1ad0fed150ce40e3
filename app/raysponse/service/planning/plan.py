"""All that can refuse a turn. It runs before any header is sent, so bad input is a real 400."""

import secrets
from dataclasses import dataclass, replace
from functools import partial

from raysponse.core.errors import ApiError, context_exceeded
from raysponse.core.job import Job
from raysponse.core.request.items import Item, Message, Text, attachments_of
from raysponse.core.request.output_spec import OutputSpec
from raysponse.core.request.settings import Settings
from raysponse.core.request.tools import Function
from raysponse.core.request.turn import Turn
from raysponse.core.wire import JsonDict
from raysponse.formats.parser.custom import State
from raysponse.formats.parser.raw import RawState
from raysponse.prompt.prompter import Prompt
from raysponse.service.defaults.resolve import Resolved
from raysponse.service.models.served_model import ServedModel
from raysponse.service.planning.attachments import check_kinds, with_soundtracks
from raysponse.service.planning.compaction import Compacting, context_of, divide
from raysponse.service.planning.size import check_size
from raysponse.service.planning.toolbox import Toolbox
from raysponse.service.planning.truncation import truncate
from raysponse.service.state.conversation_lease import ConversationLease
from raysponse.service.state.encryption import Cipher
from raysponse.service.state.persistence import from_stored
from raysponse.service.tools.mcp_calls import McpTools


@dataclass(frozen=True)
class Rendered:
    """A turn as its model will see it, which may still be too long."""

    turn: Turn
    model: ServedModel
    resolved: Resolved
    toolbox: Toolbox
    shape: OutputSpec
    prompt: Prompt

    @property
    def ignored(self) -> list[str]:
        stop = {"stop"} if self.shape.is_fixed and self.resolved.settings.stop else set()  # It would break the shape.
        return sorted(self.turn.ignored | self.resolved.ignored | self.prompt.ignored | stop)


@dataclass(frozen=True)
class Plan(Rendered):
    job: Job
    hold: ConversationLease | None = None
    compacting: Compacting | None = None
    mcp: McpTools | None = None

    def start_parser(self) -> State:
        if self.turn.raw_prompt is not None or self.resolved.settings.skip_chat_parsing:
            return RawState()
        schemas = {callee.name: callee.parameters for callee in self.shape.callees}
        return self.model.format.start(
            schemas, self.prompt.end, self.model.prompter.marker_tokens, verbatim=self.shape.is_fixed
        )


def render(turn: Turn, model: ServedModel, cipher: Cipher) -> Rendered:
    resolved = model.defaults.resolve(turn.settings, completion=turn.raw_prompt is not None)
    context = context_of(turn, cipher)
    toolbox = Toolbox([*turn.tools, *turn.remote_tools], context.declarations)
    functions, shape = toolbox.offer(turn)
    if turn.raw_prompt is None:
        prompt = _prompt(turn, context.items, functions, model, resolved)
    else:
        prompt = model.prompter.raw(turn.raw_prompt)
    return Rendered(turn, model, resolved, toolbox, _with_answer(shape, turn, resolved.settings), prompt)


def plan(rendered: Rendered) -> Plan:
    turn, model, resolved, prompt = rendered.turn, rendered.model, rendered.resolved, rendered.prompt
    settings, shape, room = resolved.settings, rendered.shape, model.context_tokens - len(prompt.tokens)
    if room <= 0:
        raise context_exceeded(len(prompt.tokens), model.context_tokens)
    if len(prompt.media) > model.max_media:
        message = f"input: With its history it has {len(prompt.media)} media, and the limit is {model.max_media}."
        raise ApiError(message, "input", "limit_exceeded")
    control = model.grammars.control(shape, prompt.end, resolved.thinking, resolved.budget)
    has_markup = any(marker in prompt.prefill for marker in model.format.family.markers)
    if prompt.prefill and (shape.is_fixed or (control.grammar and has_markup)):
        message = "prefill_assistant: It can't be the start of a schema, a grammar or a constrained call."
        raise ApiError(message, "prefill_assistant", "invalid_value")
    job = Job(
        prompt=prompt.tokens,
        max_tokens=min(settings.max_output_tokens or room, room),
        sampling=resolved.sampling,
        seed=secrets.randbits(63) if settings.seed is None else settings.seed,
        end_tokens=model.prompter.end_tokens,
        ignore_eos=settings.ignore_eos,
        stop=() if shape.is_fixed else tuple(settings.stop),
        stop_tokens=frozenset() if shape.is_fixed else frozenset(settings.stop_token_ids),
        tenant=turn.tenant,
        constraints=control,
        media=prompt.media,
        cache_key=turn.cache_key or turn.conversation_id or "",
        top_logprobs=settings.top_logprobs if turn.logprobs or settings.top_logprobs else None,
    )
    return Plan(**vars(rendered), job=job)


def plan_turn(turn: Turn, model: ServedModel, cipher: Cipher) -> Plan:
    """Where compaction is due, this is the plan that will follow it, with the summary still empty."""
    check_size(turn, model)
    if not (turn.only_compacts or turn.compact_threshold):
        return plan(render(turn, model, cipher))
    threshold = min(turn.compact_threshold or model.context_tokens, model.context_tokens * 3 // 4)
    size = model.estimate_tokens(render(replace(turn, truncates=False), model, cipher).prompt)
    if turn.only_compacts or size > threshold:
        compacting = divide(context_of(turn, cipher), model, turn.compact_threshold)
        if turn.only_compacts or compacting.transcript:
            planned = plan_onward(turn, [compacting.item("", cipher, turn.tenant).wire()], model, cipher)
            return replace(planned, compacting=compacting)
    return plan(render(turn, model, cipher))


def plan_onward(turn: Turn, output: list[JsonDict], model: ServedModel, cipher: Cipher) -> Plan:
    """For the model to go on after what the response holds so far."""
    return replace(plan(render(replace(turn, items=[*turn.items, *from_stored(output)]), model, cipher)), turn=turn)


def _prompt(turn: Turn, items: list[Item], functions: list[Function], model: ServedModel, resolved: Resolved) -> Prompt:
    instructions = [Message(role="system", content=[Text(text=turn.instructions)])] if turn.instructions else []
    if not (items := [*instructions, *items]):
        raise ApiError("input: There is nothing to answer.", "input", "invalid_value")
    check_kinds(attachments_of(items), kinds := model.prompter.media_kinds)  # Another model may have begun it.
    items = with_soundtracks(items) if "audio" in kinds else items
    schema = resolved.settings.json_schema if turn.schema is None else turn.schema
    options = replace(resolved.prompt_options, schema=schema, schema_description=turn.schema_description)
    write = partial(model.prompter.render, functions=functions, options=options)
    return truncate(items, write, model, resolved.settings.max_output_tokens) if turn.truncates else write(items)


def _with_answer(shape: OutputSpec, turn: Turn, settings: Settings) -> OutputSpec:
    if turn.schema is None and turn.pattern is None:
        return replace(shape, schema=settings.json_schema, gbnf=settings.grammar or None)
    if rivals := [name for name in ("grammar", "json_schema") if getattr(turn.settings, name) not in (None, "")]:
        raise ApiError(f"{rivals[0]}: It can't be combined with {turn.schema_param}.", rivals[0], "invalid_value")
    return replace(
        shape,
        schema=turn.schema,
        schema_param=turn.schema_param,
        schema_is_strict=turn.schema_is_strict,
        pattern=turn.pattern,
    )
