"""The way into this package: one model's `Prompter`, which turns a request's items into a `Prompt`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from transformers import PreTrainedTokenizerFast  # AutoTokenizer would import torch.

from raysponse.core.errors import ApiError, StartupError
from raysponse.core.job import Medium
from raysponse.core.request.items import Call, Item, Message, Text
from raysponse.core.request.tools import Function
from raysponse.core.source.model_source import ModelSource
from raysponse.formats.detect import detect
from raysponse.formats.spelling.family import Family
from raysponse.prompt.capabilities import check_template
from raysponse.prompt.history import RESULT, THINK
from raysponse.prompt.media_placeholders import PromptMedia
from raysponse.prompt.options import PromptOptions
from raysponse.prompt.renderer import Renderer
from raysponse.prompt.template import CHATML, Template, TemplateSources, find_templates
from raysponse.prompt.tokenizer import PromptTokenizer, escape_filler, unescape

__all__ = ["Prompt", "PromptOptions", "Prompter"]

END_CHARACTERS = 256  # Enough to show whether the prompt opens a reasoning block.
CACHED_TEMPLATES = 4  # Each keeps a tokenizer, since a template decides which tokens are control tokens.
NO_OPTIONS = PromptOptions()


@dataclass(frozen=True)
class Prompt:
    """What the model reads."""

    escaped_text: str
    tokens: list[int]
    ignored: frozenset[str] = frozenset()
    end: str = ""  # The last of the escaped text before any prefill.
    prefill: str = ""  # What follows that, as if the model had written it.
    media: tuple[Medium, ...] = ()  # Each is one of the tokens, until the model's replica expands it.
    end_tokens: frozenset[int] = frozenset()  # The model's, and that of a template which the settings brought.

    @property
    def text(self) -> str:
        return unescape(self.escaped_text)


class Prompter:
    """One model's tokenizer and chat templates, and what they tell of the model: its family and its end tokens."""

    def __init__(self, checkpoint: ModelSource, choose: Callable[[str, Mapping[str, int]], Family] = detect) -> None:
        self._checkpoint = checkpoint
        self._embedding_size: int | None = checkpoint.config.get("vocab_size")
        pretrained = PreTrainedTokenizerFast.from_pretrained(checkpoint.folder)
        self.special_tokens = pretrained.special_tokens_map
        start_token = pretrained.decode(pretrained.encode(""))
        self._chatml = start_token + CHATML
        sources = find_templates(checkpoint, pretrained.chat_template) or TemplateSources(self._chatml, self._chatml)

        self.template = sources.tool_use  # Only the template that knows tools shows how the model calls them.
        added = {text: token for text, token in pretrained.get_added_vocab().items() if self._has_embedding(token)}
        self.family = choose(self.template, added)
        self.marker_tokens = {marker: added[marker] for marker in self.family.markers if marker in added}
        self.special_token_ids = {one.content: id for id, one in pretrained.added_tokens_decoder.items() if one.special}

        self._tokenizer = self._prompt_tokenizer(pretrained, sources.default + sources.tool_use)
        self._default = self._own_renderer(sources.default)
        self._tool_use = self._default if sources.tool_use == sources.default else self._own_renderer(sources.tool_use)
        self._custom_renderer = lru_cache(CACHED_TEMPLATES)(self._load_custom_renderer)
        self.capabilities = self._tool_use.capabilities
        self.media_kinds = tuple(sorted(self._default.placeholders))
        self.end_tokens = self._end_tokens(pretrained.eos_token_id, added)

    def render(
        self,
        items: Sequence[Item],
        functions: Sequence[Function],
        options: PromptOptions = NO_OPTIONS,
        check_size: Callable[[str], None] | None = None,
    ) -> Prompt:
        """`check_size` may refuse the text before it is tokenized."""
        renderer = self._choose_renderer(items, functions, options)
        tokenizer = renderer.tokenizer
        media = PromptMedia(renderer.placeholders, tokenizer.escape)
        items = _with_system_prompt(items, options.system_prompt)
        text, lacks_reasoning = renderer.render(items, functions, options, media)
        if options.prefill:
            text += self._answer_header(text)
        escaped_text = text + tokenizer.escape(options.prefill)
        if check_size:
            check_size(escaped_text)
        tokens = tokenizer.encode(escaped_text)
        self._check_ids(tokens, "input")
        return Prompt(
            escaped_text,
            tokens,
            ignored=frozenset(["input.reasoning"] if lacks_reasoning else []),
            end=text[-END_CHARACTERS:],
            prefill=options.prefill,
            media=media.locate(tokens),
            end_tokens=self.end_tokens | renderer.end_tokens,
        )

    def raw(self, prompt: str | list[int]) -> Prompt:
        """A completion's prompt. Its sender writes the control tokens."""
        if isinstance(prompt, str):
            text = prompt
            tokens = self.tokenize(prompt, add_special_tokens=True)
            self._check_ids(tokens, "prompt")
        else:
            text = self.detokenize(prompt, "prompt")
            tokens = prompt
        if not tokens:
            raise ApiError("prompt: There is nothing to continue.", "prompt", "invalid_value")
        escaped_text = escape_filler(text)
        return Prompt(escaped_text, tokens, end=escaped_text[-END_CHARACTERS:], end_tokens=self.end_tokens)

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        """The tokens of a text in which control tokens count."""
        return self._tokenizer.encode(escape_filler(text), add_special_tokens)

    def detokenize(self, tokens: Sequence[int], param: str) -> str:
        """The text of some tokens, control tokens included. An unknown id is refused in the name of `param`."""
        self._check_ids(tokens, param)
        return self._tokenizer.decode(list(tokens))

    def token_text(self, token: int) -> str:
        """One token's text, as it reads in the middle of a text."""
        return self._tokenizer.token_text(token)

    def _check_ids(self, tokens: Sequence[int], param: str) -> None:
        size = self._tokenizer.size
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                message = f"{param}: The model has no token {token}. Its ids run from 0 to {size - 1}."
                raise ApiError(message, param, "invalid_value")

    def _has_embedding(self, token: int) -> bool:
        return not self._embedding_size or token < self._embedding_size

    def _end_tokens(self, eos_token: int | None, added: Mapping[str, int]) -> frozenset[int]:
        tokens = {*self._checkpoint.end_tokens, *self._default.end_tokens, *self._tool_use.end_tokens}
        if eos_token is not None:
            tokens.add(eos_token)
        tokens |= {added[marker] for marker in self.family.stops if marker in added}
        tokens -= {added[marker] for marker in self.family.not_stops if marker in added}
        return frozenset(filter(self._has_embedding, tokens))

    def _choose_renderer(
        self, items: Sequence[Item], functions: Sequence[Function], options: PromptOptions
    ) -> Renderer:
        source = options.chat_template if options.jinja else self._chatml
        if source:
            return self._custom_renderer(source)
        can = self._default.capabilities
        shows_past_calls = can.calls and (can.results or can.results_in_reply)
        has_past_calls = any(isinstance(item, Call) for item in items)
        if functions or (has_past_calls and not shows_past_calls):
            return self._tool_use
        return self._default

    def _answer_header(self, text: str) -> str:
        """What must follow the text before a prefill. With channels, an answer needs a header that says it is one."""
        channels = self.family.reasoning.channels if self.family.reasoning else None
        if not channels:
            return ""
        header = channels.channel + channels.answer + channels.message
        return "" if text.endswith(header) else header

    def _own_renderer(self, source: str) -> Renderer:
        renderer = self._renderer(source, self._tokenizer)
        reason = renderer.unusable_reason()
        if reason:
            raise StartupError(f"The model's chat template {reason}. Its tokenizer doesn't belong to its weights.")
        return renderer

    def _load_custom_renderer(self, source: str) -> Renderer:
        check_template(source)
        pretrained = PreTrainedTokenizerFast.from_pretrained(self._checkpoint.folder)
        renderer = self._renderer(source, self._prompt_tokenizer(pretrained, source))
        reason = renderer.unusable_reason()
        if reason:
            raise ApiError(f"chat_template: It {reason}.", "chat_template", "invalid_value")
        return renderer

    def _renderer(self, source: str, tokenizer: PromptTokenizer) -> Renderer:
        return Renderer(Template(source, self.special_tokens), tokenizer, self.family, self._checkpoint.towers)

    def _prompt_tokenizer(self, pretrained: PreTrainedTokenizerFast, source: str) -> PromptTokenizer:
        markers = [*self.family.markers, *self.family.stops, THINK.open, THINK.close, RESULT.open, RESULT.close]
        return PromptTokenizer(pretrained.backend_tokenizer, source, markers, self._embedding_size)


def _with_system_prompt(items: Sequence[Item], text: str | None) -> Sequence[Item]:
    has_own = any(isinstance(item, Message) and item.role in ("system", "developer") for item in items)
    if has_own or not text:
        return items
    return [Message(role="system", content=[Text(text=text)]), *items]
