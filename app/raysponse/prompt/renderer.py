"""Renders a request with one chat template and one model's tokenizer."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

from raysponse.core.job import Kind
from raysponse.core.request.items import Item
from raysponse.core.request.tools import Function
from raysponse.core.wire import JsonDict
from raysponse.formats.spelling.family import Family
from raysponse.prompt.answer_schema import AnswerSchema
from raysponse.prompt.capabilities import USER, TemplateProbe
from raysponse.prompt.declarations import declare, fit_to_template
from raysponse.prompt.end_tokens import find_end_tokens
from raysponse.prompt.history import History
from raysponse.prompt.media_placeholders import PromptMedia, find_placeholders
from raysponse.prompt.options import PromptOptions
from raysponse.prompt.template import Template
from raysponse.prompt.tokenizer import PromptTokenizer

EFFORT = "reasoning_effort"
NEAREST_OF_THREE_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class Renderer:
    """One probed template: items go in, and escaped text comes out."""

    def __init__(
        self, template: Template, tokenizer: PromptTokenizer, family: Family, towers: Mapping[Kind, int | None]
    ) -> None:
        self.tokenizer = tokenizer
        self._template = template
        self._family = family
        self._probe = TemplateProbe(template, family)
        self.capabilities = self._probe.capabilities()
        self.end_tokens = find_end_tokens(self._probe, self.capabilities, tokenizer, family)
        render = partial(template.try_render, tools=self.capabilities.no_tools)
        self.placeholders = find_placeholders(render, self._probe.exchange(), tokenizer, towers)

    def unusable_reason(self) -> str | None:
        """Why the model can't read this template's prompts, if the template writes a token that the model lacks."""
        written = "".join(self._probe.samples())
        for text, token in self.tokenizer.past_embedding.items():
            if text in written:
                return f"writes {text}, which is token {token}, but the model has only {self.tokenizer.size} embeddings"
        return None

    def render(
        self, items: Sequence[Item], functions: Sequence[Function], options: PromptOptions, media: PromptMedia
    ) -> tuple[str, bool]:
        """The prompt up to any prefill, and whether it lacks some past reasoning."""
        can = self.capabilities
        thinking = False if options.prefill else options.thinking
        variables = self._variables(options, thinking) | {"tools": can.no_tools}

        tools = self.tokenizer.escape([declare(function) for function in functions])
        if tools and can.tools_variable:
            variables[can.tools_variable] = [fit_to_template(tool, self._render_tool) for tool in tools]

        schema_note = ""
        harmony_schema = None
        if options.schema is not None:
            schema = AnswerSchema(options.schema, options.schema_description, self.tokenizer.escape)
            if can.response_format:
                variables["response_format"] = can.response_format(schema.described())
            elif can.developer_message:
                harmony_schema = schema
            else:
                schema_note = schema.note()

        history = History(can, self._family, self.tokenizer.escape, media)
        rendered = self._template.render(history.messages(items, tools, schema_note), **variables)
        text, lacks_reasoning = history.finish(rendered)
        if harmony_schema:
            text = harmony_schema.add_to_developer_message(text)
        return self._apply_thinking(text, thinking), lacks_reasoning

    def _render_tool(self, tool: JsonDict) -> str:
        return self._template.try_render([USER], **{self.capabilities.tools_variable or "tools": [tool]})

    def _variables(self, options: PromptOptions, thinking: bool | None) -> JsonDict:
        switch = self._family.thinking.variables(thinking)
        variables: JsonDict = switch | self._effort(options.effort)
        if options.budget is not None:
            variables["reasoning_budget"] = options.budget
            variables["thinking_budget"] = options.budget
        variables |= self.tokenizer.escape(options.variables)
        if thinking is False:
            variables |= switch
        return variables

    def _effort(self, effort: str | None) -> JsonDict:
        """The variable for the nearest level that the template knows. Some raise at any other."""
        if not effort or EFFORT not in self._template.source:
            return {}
        nearest = NEAREST_OF_THREE_EFFORTS.get(effort, effort)
        if self._family.thinking.variable == EFFORT:  # It may print any word, but its model knows three at most.
            effort = nearest
        last_resort = "low" if effort == "none" else "high"
        for level in (effort, nearest, last_resort):
            if self._template.try_render([USER], tools=self.capabilities.no_tools, **{EFFORT: level}):
                return {EFFORT: level}
        return {}

    def _apply_thinking(self, text: str, thinking: bool | None) -> str:
        """The prompt with reasoning closed if thinking is off, also where the template can't switch it off."""
        reasoning = self._family.reasoning
        if not reasoning:
            return text
        # A template with thinking off starts every assistant turn with an empty block, even one that has its own.
        opener = re.escape(reasoning.open)
        closer = re.escape(reasoning.close)
        text = re.sub(rf"{opener}\s*{closer}\s*(?={opener})", "", text)
        if thinking is not False:
            return text
        if reasoning.is_open_after(text):
            return text + reasoning.forced_close
        if self.capabilities.thinking_switch or text.rstrip().endswith(reasoning.close):
            return text
        # The model always thinks, so an empty thought is written for it.
        return text + reasoning.open + reasoning.forced_close
