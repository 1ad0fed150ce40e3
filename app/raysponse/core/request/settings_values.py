"""The values that settings take, with their ranges and limits."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, ConfigDict, Field

from raysponse.core.request.answer_format import within_size
from raysponse.core.request.items import Content, Effort
from raysponse.core.wire import JsonDict, Wire, without_nulls

BAN = -100.0
SAMPLER_ALIASES = {"typ_p": "typical_p", "temp": "temperature"}
# What the server itself gives a template, or its renderer.
RESERVED_VARIABLES = (
    *("messages", "tools", "documents", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("conversations", "return_assistant_tokens_mask", "self"),
)


def _only_variables(variables: JsonDict) -> JsonDict:
    for name in RESERVED_VARIABLES:
        if name in variables:
            raise ValueError(f"The variable {name} can't be replaced")
    if not isinstance(variables.get("enable_thinking"), bool | None):
        raise ValueError("enable_thinking should be true or false")
    return without_nulls(variables)


def _as_bias(value: Any) -> Any:
    """YAML's keys are integers. llama.cpp's clients may send pairs, and false for a ban."""
    pairs = list(value.items()) if isinstance(value, dict) else value
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        return value
    return {str(token): BAN if bias is False else bias for token, bias in pairs}


def _by_token_id(bias: dict[str, float]) -> dict[str, float]:
    if not all(token.isascii() and token.isdigit() and len(token) < 10 for token in bias):
        raise ValueError("Each key should be a token id")
    return bias


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _without_empty(stops: list[str]) -> list[str]:
    """Forms send an empty string for a box that was left blank."""
    return [stop for stop in stops if stop]


def _unlimited_as_none(value: Any) -> Any:
    """To llama.cpp, -1 is no limit and -2 is the rest of the context."""
    return None if type(value) is int and value in (-1, -2) else value


Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=-1)]  # -1 is all, or off.
ReasoningFormat = Literal["auto", "deepseek", "none", "deepseek-legacy", "hidden"]
Sampler = Annotated[
    Literal[
        "penalties", "dry", "top_n_sigma", "top_k", "typical_p", "top_p", "min_p", "xtc", "temperature", "typ_p", "temp"
    ],
    AfterValidator(lambda name: SAMPLER_ALIASES.get(name, name)),
]
Stops = Annotated[
    list[Annotated[str, Field(max_length=256)]],
    Field(max_length=64),
    AfterValidator(_without_empty),
    BeforeValidator(_as_list),
]
TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=1024)]
TokenLimit = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_unlimited_as_none)]
Bias = Annotated[
    dict[str, Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=1024),
    AfterValidator(_by_token_id),
    BeforeValidator(_as_bias),
]
Variables = Annotated[JsonDict, AfterValidator(within_size), AfterValidator(_only_variables)]


class Dry(Wire):
    model_config = ConfigDict(extra="forbid")

    multiplier: NotNegative = 0.0
    base: Positive = 1.75
    allowed_length: Annotated[int, Field(ge=0)] = 2
    penalty_last_n: Count = 64
    sequence_breakers: list[Annotated[str, Field(min_length=1, max_length=32)]] = Field(
        default=["\n", ":", '"', "*"], max_length=32
    )


class Xtc(Wire):
    model_config = ConfigDict(extra="forbid")

    probability: Share = 0.0
    threshold: Share = 0.1


class ReasoningOptions(Wire):
    effort: Effort | None = None
    max_tokens: Count | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = Field(
        default=None, validation_alias=AliasChoices("summary", "generate_summary")
    )


class Prefill(Wire):
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    content: Content
