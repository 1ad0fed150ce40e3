"""One model's way from items to prompt tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from transformers import PreTrainedTokenizerFast  # AutoTokenizer would import torch.

from raysponse.core.errors import ApiError
from raysponse.core.job import Medium
from raysponse.core.model_source import ModelSource
from raysponse.core.request.items import Item, Message, Text
from raysponse.core.request.tools import Function
from raysponse.formats.detect import detect
from raysponse.formats.spelling.family import Family
from raysponse.prompt.capabilities import check_template
from raysponse.prompt.history import RESULT, THINK
from raysponse.prompt.media_placeholders import Attached
from raysponse.prompt.options import PromptOptions
from raysponse.prompt.renderer import Renderer
from raysponse.prompt.template import CHATML, Template
from raysponse.prompt.tokenizer import PromptTokenizer, escape_filler, unescape

__all__ = ["Prompt", "PromptOptions", "Prompter"]

END_CHARACTERS = 256  # Enough to show whether the prompt opens a reasoning block.
OTHER_TEMPLATES = 4  # Each keeps a tokenizer, since a template decides which tokens are control tokens.
NO_OPTIONS = PromptOptions()


@dataclass(frozen=True)
class Prompt:
    escaped_text: str
    tokens: list[int]
    ignored: frozenset[str] = frozenset()
    end: str = ""  # The last of the shielded text before any prefill.
    prefill: str = ""  # What follows that, as if the model had written it.
    media: tuple[Medium, ...] = ()  # Each is one of the tokens, until the model's replica expands it.

    @property
    def text(self) -> str:
        return unescape(self.escaped_text)


class Prompter:
    def __init__(self, checkpoint: ModelSource, choose: Callable[[str, Mapping[str, int]], Family] = detect) -> None:
        self._folder, self._towers = checkpoint.folder, checkpoint.towers
        tokenizer = PreTrainedTokenizerFast.from_pretrained(self._folder)
        self._chatml = tokenizer.decode(tokenizer.encode("")) + CHATML  # After the start token, if this model has one.
        source = tokenizer.get_chat_template(tools=[]) if tokenizer.chat_template else self._chatml
        source = checkpoint.processor_template or source
        added = tokenizer.get_added_vocab()
        self.family = choose(source, added)
        self.marker_tokens = {marker: added[marker] for marker in self.family.markers if marker in added}
        stops, not_stops = (
            {added[marker] for marker in markers if marker in added}
            for markers in (self.family.stops, self.family.not_stops)
        )
        self.end_tokens = (checkpoint.end_tokens | stops | ({tokenizer.eos_token_id} - {None})) - not_stops
        self._special_tokens = tokenizer.special_tokens_map
        self._own = self._dialect(source, tokenizer)
        self.template, self.capabilities = source, self._own.capabilities
        self.media_kinds = tuple(sorted(self._own.placeholders))
        self._other = lru_cache(OTHER_TEMPLATES)(self._load)

    def render(
        self, items: Sequence[Item], functions: Sequence[Function], options: PromptOptions = NO_OPTIONS
    ) -> Prompt:
        source = options.chat_template if options.jinja else self._chatml
        dialect = self._other(source) if source else self._own
        attached = Attached(dialect.placeholders, dialect.vocabulary.escape)
        items = _with_system_prompt(items, options.system_prompt)
        text, lacks_reasoning = dialect.write(items, functions, options, attached)
        text += self._answer_header(text) if options.prefill else ""
        whole = text + dialect.vocabulary.escape(options.prefill)
        ignored = frozenset(["input.reasoning"] if lacks_reasoning else [])
        tokens = dialect.vocabulary.encode(whole)
        return Prompt(whole, tokens, ignored, text[-END_CHARACTERS:], options.prefill, attached.media(tokens))

    def raw(self, prompt: str | list[int]) -> Prompt:
        """A completion's prompt. Its sender writes the control tokens."""
        vocabulary = self._own.vocabulary
        if isinstance(prompt, str):
            text = escape_filler(prompt)
            tokens = vocabulary.encode(text, add_special_tokens=True)
        elif all(0 <= token < vocabulary.size for token in prompt):
            text, tokens = escape_filler(vocabulary.decode(prompt)), prompt
        else:
            raise ApiError(f"prompt: A token id should be from 0 to {vocabulary.size - 1}.", "prompt", "invalid_value")
        if not tokens:
            raise ApiError("prompt: There is nothing to continue.", "prompt", "invalid_value")
        return Prompt(text, tokens, end=text[-END_CHARACTERS:])

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        """The tokens of a text in which control tokens count."""
        return self._own.vocabulary.encode(escape_filler(text), add_special_tokens)

    def detokenize(self, tokens: Sequence[int], param: str) -> str:
        """The text of some tokens, control tokens included. An unknown id is refused in the name of `param`."""
        vocabulary = self._own.vocabulary
        for token in tokens:
            if not 0 <= token < vocabulary.size:
                message = f"{param}: The model has no token {token}. Its ids run from 0 to {vocabulary.size - 1}."
                raise ApiError(message, param, "invalid_value")
        return vocabulary.decode(list(tokens))

    def token_text(self, token: int) -> str:
        """One token's text, as it reads in the middle of a text."""
        return self._own.vocabulary.token_text(token)

    def _answer_header(self, text: str) -> str:
        """With channels, text is an answer only under a header that says so."""
        frame = self.family.reasoning and self.family.reasoning.channels
        header = frame.channel + frame.answer + frame.message if frame else ""
        return "" if text.endswith(header) else header

    def _load(self, source: str) -> Renderer:
        check_template(source)
        return self._dialect(source, PreTrainedTokenizerFast.from_pretrained(self._folder))

    def _dialect(self, source: str, tokenizer: PreTrainedTokenizerFast) -> Renderer:
        markers = [*self.family.markers, *self.family.stops, THINK.open, THINK.close, RESULT.open, RESULT.close]
        vocabulary = PromptTokenizer(tokenizer.backend_tokenizer, source, markers)
        return Renderer(Template(source, self._special_tokens), vocabulary, self.family, self._towers)


def _with_system_prompt(items: Sequence[Item], text: str | None) -> Sequence[Item]:
    if not text or any(isinstance(item, Message) and item.role in ("system", "developer") for item in items):
        return items
    return [Message(role="system", content=[Text(text=text)]), *items]
