"""Each setting takes the first value found: in the request, the deployment, the package, or its fallback."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tokenizers import Tokenizer

from raysponse.core.errors import ApiError, StartupError, nearest
from raysponse.core.job import Sampling
from raysponse.core.request.items import text_of
from raysponse.core.request.settings import NAMES, Settings
from raysponse.core.request.settings_values import Prefill
from raysponse.core.source.model_source import ModelSource
from raysponse.core.wire import JsonDict, read, refuse
from raysponse.prompt.capabilities import check_template
from raysponse.prompt.dry_breakers import Breakers
from raysponse.prompt.options import PromptOptions
from raysponse.service.defaults import profiles
from raysponse.service.defaults.thinking import AS_VARIABLES, BUDGET, EFFORT, VARIABLES, aligned, settle

LARGEST_COUNT = 2**31 - 1  # More than any context or vocabulary, and it fits a tensor.


@dataclass(frozen=True)
class Resolved:
    """The settings that apply to one request, and where each came from."""

    settings: Settings
    sources: dict[str, str]  # A setting that isn't here has its fallback.
    profile: str | None
    thinking: bool | None  # None leaves it to the model.
    budget: int | None  # None is unlimited.
    ignored: frozenset[str]
    sampling: Sampling
    prompt_options: PromptOptions

    def explained(self) -> dict[str, JsonDict]:
        values = self.settings.model_dump(mode="json")
        return {name: {"value": values[name], "source": self.sources.get(name, "fallback")} for name in NAMES}


def prefill_of(value: str | Prefill | None) -> str:
    return text_of(value.content) if isinstance(value, Prefill) else value or ""


def prompt_options_of(settings: Settings, thinking: bool | None, reasons: bool) -> PromptOptions:
    return PromptOptions(
        thinking=thinking,
        effort=settings.reasoning_effort if reasons else None,
        budget=settings.reasoning_budget_tokens if reasons else None,
        variables=settings.chat_template_kwargs,
        chat_template=settings.chat_template,
        jinja=settings.jinja,
        system_prompt=settings.system_prompt,
        prefill=prefill_of(settings.prefill_assistant),
    )


def sampling_of(settings: Settings, dry_breakers: tuple[tuple[int, ...], ...]) -> Sampling:
    return Sampling(
        temperature=settings.temperature,
        top_k=min(max(0, settings.top_k), LARGEST_COUNT),
        top_p=settings.top_p,
        min_p=settings.min_p,
        typical_p=settings.typical_p,
        top_nsigma=settings.top_nsigma,
        repeat_penalty=settings.repeat_penalty,
        repeat_last_n=min(settings.repeat_last_n, LARGEST_COUNT),
        presence_penalty=settings.presence_penalty,
        frequency_penalty=settings.frequency_penalty,
        dynatemp_range=settings.dynatemp_range,
        dynatemp_exponent=settings.dynatemp_exponent,
        dry_multiplier=settings.dry.multiplier,
        dry_base=settings.dry.base,
        dry_allowed_length=min(settings.dry.allowed_length, LARGEST_COUNT),
        dry_penalty_last_n=min(settings.dry.penalty_last_n, LARGEST_COUNT),
        dry_breakers=dry_breakers,
        xtc_probability=settings.xtc.probability,
        xtc_threshold=settings.xtc.threshold,
        mirostat_mode=settings.mirostat_mode,
        mirostat_entropy=settings.mirostat_entropy,
        mirostat_learning_rate=settings.mirostat_learning_rate,
        order=tuple(settings.samplers),
        logit_bias=tuple({int(token): bias for token, bias in settings.logit_bias.items()}.items()),
    )


Layer = tuple[str, JsonDict]  # Its source, and the settings that it gives.
PREFILL = "prefill_assistant"
# A layer that gives the key hides these in the layers under it.
HIDES = {"grammar": "json_schema", "json_schema": "grammar", "chat_template": "jinja"}
CHAT_ONLY = (EFFORT, BUDGET, VARIABLES, PREFILL, "reasoning_format", "chat_template", "jinja", "system_prompt")


class DeploymentDefaults(Settings):
    reasoning_enabled: Literal["auto"] | bool = "auto"
    profile: str | None = None


def check_defaults(deployment: JsonDict) -> DeploymentDefaults:
    try:
        settings = read(DeploymentDefaults, deployment)
        if settings.chat_template:
            check_template(settings.chat_template)
    except ApiError as error:
        raise StartupError(f"defaults.{error}") from None
    unknown = [*(settings.model_extra or ()), *settings.ignored()]
    if settings.reasoning.summary:
        unknown.append("reasoning.summary")
    if unknown:
        hint = nearest(unknown[0], DeploymentDefaults.model_fields.keys() - {unknown[0]})
        raise StartupError(f"defaults.{unknown[0]}: It is not a setting, or repeats one under another name.{hint}")
    if settings.profile:
        profiles.named(settings.profile)
    return settings


class Defaults:
    """One model's layers of settings, which lie under a request's."""

    def __init__(
        self,
        checkpoint: ModelSource,
        family_name: str,
        deployment: JsonDict | None = None,
        allow_request_templates: bool = False,
        *,
        reasons: bool = True,
    ) -> None:
        own = check_defaults(deployment or {})
        self._deployment = own.given()
        self._enabled = None if own.reasoning_enabled == "auto" else own.reasoning_enabled
        self._package = profiles.named(own.profile) if own.profile else profiles.matching(checkpoint, family_name)
        self._allows_templates = allow_request_templates
        self._reasons = reasons
        self._tokenizer_file = checkpoint.folder / "tokenizer.json"
        self._vocabulary_size: int = (
            checkpoint.config.get("vocab_size") or Tokenizer.from_file(str(self._tokenizer_file)).get_vocab_size()
        )
        try:
            stated = checkpoint.default_settings | {"generation_config": checkpoint.generation_config}
            self._generation_config = read(Settings, stated).given()
            self.resolve(Settings())
        except ApiError as error:
            raise StartupError(f"The model's defaults can't be used. {error}") from None

    def resolve(self, request: Settings, completion: bool = False) -> Resolved:
        asked = request.given()
        unused = CHAT_ONLY if completion else ()
        given = _without(asked, unused)
        deployment = _without(self._deployment, unused)
        if given.get("chat_template") and not self._allows_templates:
            message = "chat_template: This deployment takes no template from a request, since a template is code."
            raise ApiError(message, "chat_template", "unsupported_parameter")
        is_prefilled = prefill_of((deployment | given).get(PREFILL))
        thinking = False if completion or is_prefilled else settle(given, deployment, self._enabled)
        profile, recommended = self._package.profile(thinking) if self._package else (None, None)
        layers = [
            ("request", given),
            ("deployment", deployment),
            ("package", recommended.given() if recommended else {}),
            ("package", self._generation_config),
        ]
        values, sources = _merge([(source, aligned(layer, thinking)) for source, layer in layers])
        if thinking is False and not completion and BUDGET not in values:
            by_request = given.get(PREFILL) or settle(given, {}, None) is False
            values[BUDGET] = 0
            sources[BUDGET] = "request" if by_request else "deployment"
        settings = Settings().model_copy(update=values)
        self._check_tokens("logit_bias", map(int, settings.logit_bias))
        self._check_tokens("stop_token_ids", settings.stop_token_ids)
        is_unlimited = settings.reasoning_budget_tokens < 0 or completion or not self._reasons
        breakers = self._breakers.tokens(tuple(settings.dry.sequence_breakers)) if settings.dry.multiplier else ()
        ignored = {*asked.keys() - given.keys(), *self._without_effect(given, thinking)}
        return Resolved(
            settings=settings,
            sources=sources,
            profile=profile,
            thinking=thinking,
            budget=None if is_unlimited else settings.reasoning_budget_tokens,
            ignored=frozenset(map(request.spelling, ignored)),
            sampling=sampling_of(settings, breakers),
            prompt_options=prompt_options_of(settings, thinking, self._reasons),
        )

    @cached_property
    def _breakers(self) -> Breakers:
        return Breakers(self._tokenizer_file)

    def _check_tokens(self, param: str, tokens: Iterable[int]) -> None:
        largest = max(tokens, default=0)
        if largest >= self._vocabulary_size:
            refuse(param, f"The token id {largest} is outside the vocabulary of {self._vocabulary_size}.")

    def _without_effect(self, given: JsonDict, thinking: bool | None) -> Iterator[str]:
        """What the request gives to no effect."""
        if thinking is False or not self._reasons:
            yield from (name for name in (EFFORT, BUDGET) if given.get(name) not in (None, "none", 0))
        if given.get("chat_template") and given.get("jinja") is False:
            yield "chat_template"


def _merge(layers: list[Layer]) -> tuple[JsonDict, dict[str, str]]:
    values: JsonDict = {}
    sources: dict[str, str] = {}
    for source, layer in reversed(layers):
        for name in layer.keys() & HIDES.keys():
            values.pop(HIDES[name], None)
            sources.pop(HIDES[name], None)
        replaced = tuple(variable for name in layer.keys() & AS_VARIABLES.keys() for variable in AS_VARIABLES[name])
        variables = _without(values.get(VARIABLES, {}), replaced) | layer.get(VARIABLES, {})
        values |= layer | {VARIABLES: variables}
        sources |= dict.fromkeys(layer, source)
    return values, sources


def _without(values: JsonDict, names: tuple[str, ...]) -> JsonDict:
    return {name: value for name, value in values.items() if name not in names}
