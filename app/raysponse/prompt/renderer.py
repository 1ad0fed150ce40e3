"""One template with one model's tokens: items in, shielded text out."""

import re
from collections.abc import Mapping, Sequence

from raysponse.core.job import Kind
from raysponse.core.request.items import Item
from raysponse.core.request.tools import Function
from raysponse.core.wire import JsonDict
from raysponse.formats.spelling.family import Family
from raysponse.prompt.capabilities import USER, probe
from raysponse.prompt.declarations import declare, fit
from raysponse.prompt.history import History
from raysponse.prompt.media_placeholders import Attached, placeholders
from raysponse.prompt.options import PromptOptions
from raysponse.prompt.template import Template
from raysponse.prompt.tokenizer import PromptTokenizer

EFFORT = "reasoning_effort"
THREE_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class Renderer:
    def __init__(
        self, template: Template, vocabulary: PromptTokenizer, family: Family, towers: Mapping[Kind, int | None]
    ) -> None:
        self.vocabulary = vocabulary
        self._template, self._family = template, family
        self.capabilities = probe(template, family)
        self.placeholders = placeholders(template, vocabulary, self.capabilities, towers)

    def write(
        self, items: Sequence[Item], functions: Sequence[Function], options: PromptOptions, attached: Attached
    ) -> tuple[str, bool]:
        """The prompt up to any prefill, and whether it lacks some past reasoning."""
        thinking = False if options.prefill else options.thinking
        tools = self.vocabulary.escape([declare(function) for function in functions])
        variables = self._variables(options, thinking) | {"tools": self.capabilities.no_tools}
        if tools and (name := self.capabilities.tools_variable):
            variables[name] = [fit(tool, lambda one: self._template.attempt([USER], **{name: [one]})) for tool in tools]
        history = History(self.capabilities, self._family, self.vocabulary.escape, attached)
        text, lacks_reasoning = history.finish(self._template.render(history.messages(items, tools), **variables))
        return self._settle_reasoning(text, thinking), lacks_reasoning

    def _variables(self, options: PromptOptions, thinking: bool | None) -> JsonDict:
        switch = self._family.thinking.variables(thinking)
        budget = (
            {} if options.budget is None else dict.fromkeys(("reasoning_budget", "thinking_budget"), options.budget)
        )
        variables: JsonDict = switch | self._effort(options.effort) | budget | self.vocabulary.escape(options.variables)
        return variables | switch if thinking is False else variables

    def _effort(self, effort: str | None) -> JsonDict:
        """The nearest level that the template knows. Some raise at any other."""
        if not effort or EFFORT not in self._template.source:
            return {}
        nearest = THREE_LEVELS.get(effort, effort)
        if self._family.thinking.variable == EFFORT:  # It prints any word, and its model knows three.
            return {EFFORT: nearest}
        no_tools: JsonDict = {"tools": self.capabilities.no_tools}
        levels = ({EFFORT: level} for level in (effort, nearest, "low" if effort == "none" else "high"))
        return next((one for one in levels if self._template.attempt([USER], **no_tools | one)), {})

    def _settle_reasoning(self, text: str, thinking: bool | None) -> str:
        if not (reasoning := self._family.reasoning):
            return text
        # A template with thinking off starts every assistant turn with an empty block, even one that has its own.
        opener, closer = re.escape(reasoning.open), re.escape(reasoning.close)
        text = re.sub(rf"{opener}\s*{closer}\s*(?={opener})", "", text)
        if thinking is not False:
            return text
        if reasoning.is_open_after(text):
            return text + reasoning.forced_close
        if self.capabilities.thinking_switch or text.rstrip().endswith(reasoning.close):
            return text
        # The model always thinks, so its thought is written for it.
        return text + reasoning.open + reasoning.forced_close
