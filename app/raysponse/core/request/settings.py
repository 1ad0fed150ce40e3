"""Generation settings. A field's default is its fallback."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import AliasChoices, Field, ModelWrapValidatorHandler, model_validator

from raysponse.core.job import ORDER
from raysponse.core.request import settings_aliases as aliases
from raysponse.core.request.answer_format import Schema, Source
from raysponse.core.request.items import Effort
from raysponse.core.request.settings_values import (
    Bias,
    Count,
    Dry,
    NotNegative,
    Penalty,
    Positive,
    Prefill,
    ReasoningFormat,
    ReasoningOptions,
    Sampler,
    Share,
    Stops,
    TokenIds,
    TokenLimit,
    Variables,
    Xtc,
)
from raysponse.core.wire import JsonDict, Wire

__all__ = ["NAMES", "Effort", "ReasoningFormat", "ReasoningOptions", "Settings"]


def _named(*names: str) -> Any:
    """The first that is sent counts. pydantic keeps the others as extras."""
    return Field(validation_alias=AliasChoices(*names))


BUDGET_NAMES = (
    "reasoning_budget_tokens",
    "thinking_budget_tokens",
    "reasoning_budget",
    "thinking_budget",
    "thinking_token_budget",
)


class Settings(Wire):
    """One layer of settings: a request's, a deployment's or a profile's."""

    temperature: Annotated[float, Field(ge=0, le=100)] = 0.8
    top_p: Share = 0.95
    min_p: Share = 0.05
    typical_p: Share = 1.0
    top_k: Count = 40
    top_nsigma: Annotated[float, Field(ge=-1), _named("top_nsigma", "top_n_sigma")] = -1.0
    repeat_penalty: Annotated[float, Field(gt=0, le=100), _named("repeat_penalty", "repetition_penalty")] = 1.0
    repeat_last_n: Count = 64
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    dynatemp_range: NotNegative = 0.0
    dynatemp_exponent: NotNegative = 1.0
    dry: Dry = Field(default_factory=Dry)
    xtc: Xtc = Field(default_factory=Xtc)
    mirostat_mode: Annotated[int, Field(ge=0, le=2), _named("mirostat_mode", "mirostat")] = 0
    mirostat_entropy: Annotated[Positive, _named("mirostat_entropy", "mirostat_tau")] = 5.0
    mirostat_learning_rate: Annotated[Positive, _named("mirostat_learning_rate", "mirostat_eta")] = 0.1
    samplers: Annotated[list[Sampler], Field(max_length=16)] = list(ORDER)  # type: ignore[arg-type]
    logit_bias: Bias = {}
    seed: int | None = None
    stop: Annotated[Stops, _named("stop", "stop_sequences", "stop_strings")] = []
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False
    skip_special_tokens: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    max_output_tokens: Annotated[
        TokenLimit, _named("max_output_tokens", "max_completion_tokens", "max_tokens", "n_predict", "max_new_tokens")
    ] = None

    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    reasoning_effort: Effort | None = None
    reasoning_budget_tokens: Annotated[Count, _named(*BUDGET_NAMES)] = 4096
    reasoning_format: ReasoningFormat = "auto"

    chat_template_kwargs: Variables = {}
    chat_template: Source | None = None
    jinja: bool = True
    system_prompt: str | None = None
    prefill_assistant: str | Prefill | None = None
    skip_chat_parsing: bool = False
    grammar: Source | None = None
    json_schema: Schema | None = None

    _sent: frozenset[str] = frozenset()

    @model_validator(mode="wrap")
    @classmethod
    def _remember_spellings(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        settings = handler(data)
        if isinstance(data, dict):
            settings._sent = frozenset(name for name, value in data.items() if value is not None)
        return settings

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        return aliases.normalize(data, Settings)

    def given(self) -> JsonDict:
        """The settings that were set, by name, with `reasoning`'s among them."""
        values = {name: getattr(self, name) for name in self.model_fields_set.intersection(NAMES)}
        if self.reasoning.effort:
            values["reasoning_effort"] = self.reasoning.effort
        if self.reasoning.max_tokens is not None:
            values.setdefault("reasoning_budget_tokens", self.reasoning.max_tokens)
        return values

    def spelling(self, name: str) -> str:
        """How the sender wrote a setting."""
        if name == "reasoning_effort" and self.reasoning.effort:
            return "reasoning.effort"
        for spelling in aliases.names_of(Settings, name):
            if spelling in self._sent:
                return spelling
        nested = {"reasoning_budget_tokens": "reasoning.max_tokens", "chat_template_kwargs": "enable_thinking"}
        return nested.get(name, name)

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        if self.reasoning.effort and self.reasoning_effort:
            yield "reasoning_effort"
        if self.reasoning.max_tokens is not None and "reasoning_budget_tokens" in self.model_fields_set:
            yield "reasoning.max_tokens"


NAMES = tuple(name for name in Settings.model_fields if name != "reasoning")
