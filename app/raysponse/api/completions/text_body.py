"""The body of POST /v1/completions, and a Turn for each of its prompts."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, cast

from pydantic import Field

from raysponse.api.completions.choices_body import ChoicesBody, refuse, unsupported
from raysponse.core.request.turn import Turn

MAX_CHOICES = 64
Tokens = list[Annotated[int, Field(ge=0)]]
RawPrompt = str | list[int]


class CompletionsBody(ChoicesBody):
    input_field: ClassVar[str] = "prompt"

    prompt: str | Tokens | list[str | Tokens]
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    suffix: str = ""
    best_of: int = 1

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        if self.logprobs is not None and "top_logprobs" in self.model_fields_set:
            yield "top_logprobs"

    def turns(self) -> list[Turn]:
        self._check()
        settings = self if self.logprobs is None else self.model_copy(update={"top_logprobs": self.logprobs})
        has_logprobs, ignored = self.logprobs is not None or bool(self.top_logprobs), frozenset(self.ignored())
        if self.echo and has_logprobs:
            unsupported("echo", "A prompt has no logprobs, so ask for one or the other.")
        return [
            Turn(self.model, [], settings, raw_prompt=prompt, logprobs=has_logprobs, ignored=ignored)
            for prompt in self._prompts()
        ]

    def _prompts(self) -> list[RawPrompt]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return cast(list[RawPrompt], self.prompt if is_batch else [self.prompt])

    def _check(self) -> None:
        if self.suffix:
            unsupported("suffix")
        if self.best_of not in (1, self.n):
            unsupported("best_of", "Use `n`.")
        if len(self._prompts()) * self.n > MAX_CHOICES:
            refuse("prompt", f"The prompts times `n` should be at most {MAX_CHOICES}.")
