"""The body of POST /v1/completions, and a Turn for each of its prompts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar, cast

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from raysponse.api.completions.choices_body import ChoicesBody
from raysponse.core.request.body import refuse_unless_neutral
from raysponse.core.request.turn import Turn
from raysponse.core.wire import JsonDict, refuse, unsupported

MAX_CHOICES = 64
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "n_predict", "max_new_tokens")
REFUSED = {"suffix": ("",), "add_special_tokens": (True,), "tools": ([],), "functions": ([],), "messages": ([],)}

Tokens = list[Annotated[int, Field(ge=0)]]
RawPrompt = str | list[int]


class CompletionsBody(ChoicesBody):
    input_field: ClassVar[str] = "prompt"

    prompt: str | Tokens | list[str | Tokens]
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    best_of: int = 1
    only_scores: Annotated[bool, SkipJsonSchema()] = False  # What `echo` with a length of 0 means.

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        refuse_unless_neutral(data, REFUSED)
        zero_lengths = [name for name in LENGTH_FIELDS if data.get("echo") is True and data.get(name) == 0]
        for name in zero_lengths:
            del data[name]
        return super().normalize(data) | {"only_scores": bool(zero_lengths)}

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        if self.logprobs is not None and "top_logprobs" in self.model_fields_set:
            yield "top_logprobs"

    def turns(self, tenant: str) -> list[Turn]:
        if self.best_of not in (1, self.n):
            unsupported("best_of", "Use `n`.")
        prompts = self._prompts()
        if len(prompts) * self.n > MAX_CHOICES:
            refuse("prompt", f"The prompts times `n` should be at most {MAX_CHOICES}.")
        has_logprobs = self.logprobs is not None or bool(self.top_logprobs)
        turn = Turn(
            model=self.model,
            items=[],
            settings=self if self.logprobs is None else self.model_copy(update={"top_logprobs": self.logprobs}),
            logprobs=has_logprobs,
            scores_prompt=self.echo and has_logprobs,
            only_scores=self.only_scores,
            ignored=frozenset(self.ignored()),
            tenant=tenant,
            cache_key=self.prompt_cache_key,
            **self.answer_fields(),
        )
        return [replace(turn, raw_prompt=prompt) for prompt in prompts]

    def _prompts(self) -> list[RawPrompt]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return cast(list[RawPrompt], self.prompt if is_batch else [self.prompt])
