"""Renders a turn's prompt, with its settings resolved and its tools chosen."""

import json
from dataclasses import dataclass, replace
from functools import partial

from pydantic_core import to_json

from raysponse.core.errors import ApiError, context_exceeded
from raysponse.core.limits import MAX_CONTEXTS_TO_ANSWER, MAX_CONTEXTS_TO_COUNT, MAX_TOKENS_TO_COUNT
from raysponse.core.request.items import Item, Message, Reasoning, Text, attachments_of
from raysponse.core.request.output_spec import OutputSpec
from raysponse.core.request.settings import Settings
from raysponse.core.request.tools import Function
from raysponse.core.request.turn import LoadedTurn, Turn
from raysponse.core.wire import JsonDict
from raysponse.prompt.prompter import Prompt
from raysponse.service.defaults.resolve import Resolved
from raysponse.service.models.served_model import ServedModel
from raysponse.service.planning.attachments import check_kinds, with_soundtracks
from raysponse.service.planning.compaction import context_of
from raysponse.service.planning.size import check_size, estimate_tokens, transcript_of
from raysponse.service.planning.toolbox import Toolbox
from raysponse.service.planning.truncation import is_user, truncate
from raysponse.store.encryption import Cipher

STAND_IN = Message(role="user", content=[Text(text="?")])  # Some templates refuse a chat without a user.


@dataclass(frozen=True)
class Rendered:
    """A turn as its model will see it, which may still be too long."""

    loaded: LoadedTurn
    model: ServedModel
    resolved: Resolved
    toolbox: Toolbox
    spec: OutputSpec
    prompt: Prompt

    @property
    def turn(self) -> Turn:
        return self.loaded.turn

    @property
    def is_parsed(self) -> bool:
        return self.turn.raw_prompt is None and not self.resolved.settings.skip_chat_parsing

    @property
    def ignored(self) -> list[str]:
        ignored = self.turn.ignored | self.resolved.ignored | self.prompt.ignored
        if self.spec.is_fixed:
            ignored |= {name for name in ("stop", "stop_token_ids") if getattr(self.resolved.settings, name)}
        return sorted(ignored)


def render(
    loaded: LoadedTurn, model: ServedModel, cipher: Cipher, only_counts: bool = False, resolved: Resolved | None = None
) -> Rendered:
    turn = loaded.turn
    resolved = resolved or model.defaults.resolve(turn.settings, completion=turn.raw_prompt is not None)
    context = context_of(loaded.all_items, cipher, turn.tenant)
    toolbox = Toolbox([*turn.tools, *loaded.server_tools], context.declarations)
    functions, spec = toolbox.offer(turn)
    spec = _with_answer(spec, turn, resolved.settings)
    max_tokens = MAX_CONTEXTS_TO_ANSWER * model.context_tokens
    if only_counts:
        max_tokens = max(max_tokens, min(MAX_CONTEXTS_TO_COUNT * model.context_tokens, MAX_TOKENS_TO_COUNT))
    if turn.raw_prompt is None:
        if spec.schema:
            _check_schema(spec.schema, spec.schema_param, model, max_tokens if only_counts else model.context_tokens)
        prompt = _chat_prompt(turn, context.items, functions, spec, model, resolved, max_tokens)
    else:
        prompt = _raw_prompt(turn.raw_prompt, model, max_tokens)
    return Rendered(loaded, model, resolved, toolbox, spec, prompt)


def _check_schema(schema: JsonDict, param: str, model: ServedModel, max_tokens: int) -> None:
    """The prompt shows the schema. If that alone fills the context, no shorter input would help."""
    text = json.dumps(schema, ensure_ascii=False)
    if len(text) < max_tokens:
        return
    tokens = estimate_tokens(text, model)
    if tokens >= max_tokens:
        raise context_exceeded(tokens, model.context_tokens, is_estimate=True, param=param)


def _raw_prompt(prompt: str | list[int], model: ServedModel, max_tokens: int) -> Prompt:
    if isinstance(prompt, str):
        check_size(prompt, model, max_tokens)
    elif len(prompt) > max_tokens:
        raise context_exceeded(len(prompt), model.context_tokens)
    return model.prompter.raw(prompt)


def _chat_prompt(
    turn: Turn,
    items: list[Item],
    functions: list[Function],
    spec: OutputSpec,
    model: ServedModel,
    resolved: Resolved,
    max_tokens: int,
) -> Prompt:
    if turn.instructions:
        items = [Message(role="system", content=[Text(text=turn.instructions)]), *items]
    if turn.only_warms_up and not any(map(is_user, items)):
        items = [*items, STAND_IN]
    if not items:
        raise ApiError("input: There is nothing to answer.", "input", "invalid_value")
    kinds = model.prompter.media_kinds
    check_kinds(attachments_of(items), kinds)  # Another model may have begun the history.
    if "audio" in kinds:
        items = with_soundtracks(items)
    options = replace(resolved.prompt_options, schema=spec.schema, schema_description=turn.schema_description)
    declarations = [[tool.name, tool.description, tool.parameters] for tool in functions]
    fixed_text = to_json([declarations, options.system_prompt, options.prefill, options.schema]).decode()

    check = partial(check_size, model=model, max_tokens=max_tokens)

    def write(kept: list[Item]) -> Prompt:
        # Rendering is costly too, so what every template shows is checked before it.
        always_shown = [item for item in kept if not isinstance(item, Reasoning)]
        check(fixed_text + transcript_of(always_shown))
        return model.prompter.render(kept, functions, options, check)

    return truncate(items, write, model, resolved.settings.max_output_tokens) if turn.truncates else write(items)


def _with_answer(spec: OutputSpec, turn: Turn, settings: Settings) -> OutputSpec:
    if turn.schema is None and turn.pattern is None:
        return replace(spec, schema=settings.json_schema, gbnf=settings.grammar or None)
    for rival in ("grammar", "json_schema"):
        if getattr(turn.settings, rival) not in (None, ""):
            raise ApiError(f"{rival}: It can't be combined with {turn.schema_param}.", rival, "invalid_value")
    return replace(
        spec,
        schema=turn.schema,
        schema_param=turn.schema_param,
        schema_is_strict=turn.schema_is_strict,
        pattern=turn.pattern,
    )
