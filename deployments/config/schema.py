"""The `args` of the application in a Serve config."""

import sys
from dataclasses import fields
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AnyHttpUrl,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from ray.serve.config import AutoscalingConfig

from raysponse.api.transport.origins import normalize_host, normalize_origin
from raysponse.core.engine_options import EngineOptions
from raysponse.core.errors import StartupError
from raysponse.core.wire import JsonDict
from raysponse.formats.registry import REGISTRY
from raysponse.media.limits import MediaLimits
from raysponse.service.defaults.resolve import check_defaults
from raysponse.service.models.served_model import MEDIA_TOKENS, REPLICA_WAIT_S
from raysponse.service.state.retention import Scope
from raysponse.service.tools.mcp_client import MCP_TIMEOUT_S

from .vllm import check_engines, unsupported_default


class Section(BaseModel):
    """A part of the config. Its errors don't quote values, which may be secrets."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)


class StageConfig(Section):
    """One deployment's settings for Ray, which are laid over our defaults key by key."""

    autoscaling: dict[str, Any] = {}
    ray_actor_options: dict[str, Any] = {}

    @field_validator("autoscaling")
    @classmethod
    def _is_valid_for_ray(cls, autoscaling: dict[str, Any]) -> dict[str, Any]:
        AutoscalingConfig.model_validate({"max_replicas": sys.maxsize} | autoscaling)
        return autoscaling


class ModelConfig(StageConfig):
    """An entry of `models`."""

    model: str
    name: str | None = None
    revision: str | None = None
    task: Literal["auto", "generate", "embed", "rerank"] = "auto"
    reasoning_parser: str | None = None
    tool_parser: str | None = None
    defaults: dict[str, Any] = {}
    allow_request_templates: bool = False
    engine: Literal["native", "vllm"] = "native"
    tensor_parallel: PositiveInt = 1
    vllm_args: dict[str, Any] = {}
    sampler: Literal["vllm", "raysponse"] = "vllm"  # Whose sampler runs inside vLLM.
    adapters: dict[str, str] = {}  # A folder or a hub repository, by the name that it is served under.
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantize: Literal["int8", "int4"] | None = None
    speculate: bool = True
    draft: str = "auto"
    threads: PositiveInt | None = None
    cache_gib: PositiveFloat | None = None
    cache_dtype: Literal["auto", "int8"] = "auto"
    host_cache_gib: NonNegativeFloat | None = None
    cache_folder: str | None = None
    cache_folder_gib: PositiveFloat = 20
    context_tokens: PositiveInt | None = None
    step_tokens: PositiveInt | None = None
    max_sequences: PositiveInt = 256
    video_frames: PositiveInt = 8
    media_tokens: PositiveInt = MEDIA_TOKENS
    max_waiting: NonNegativeInt = 256
    stuck_after_s: PositiveFloat = 300

    @model_validator(mode="after")
    def _folder_has_host_cache(self) -> Self:
        if self.cache_folder and self.host_cache_gib == 0:
            raise ValueError("`cache_folder` is read through host memory, so `host_cache_gib` can't be 0")
        return self

    @property
    def is_encoder(self) -> bool:
        return self.task in ("embed", "rerank")

    @property
    def max_requests(self) -> int:
        return self.max_sequences + self.max_waiting

    @property
    def served_name(self) -> str:
        return self.name or self.model

    @property
    def deployment_name(self) -> str:
        return f"model-{PurePath(self.served_name).name or PurePath(self.model).name}"

    @property
    def warm_replicas(self) -> int:
        return int(self.autoscaling.get("min_replicas", 1))

    @property
    def engine_options(self) -> EngineOptions:
        options = self.model_dump(include={field.name for field in fields(EngineOptions)})
        if self.cache_folder:  # Models may be given the same one, and each keeps to its own size.
            options["cache_folder"] = str(PurePath(self.cache_folder, self.deployment_name))
        return EngineOptions(**options)


class MediaConfig(Section):
    """The limits on images, sound and video, and the hosts that they may be fetched from."""

    max_pixels: PositiveInt = MediaLimits.max_pixels
    max_seconds: PositiveFloat = MediaLimits.max_seconds
    max_count: NonNegativeInt = MediaLimits.max_count
    hosts: tuple[str, ...] = ()
    fetch_mib: PositiveFloat = MediaLimits.fetch_mib
    fetch_s: PositiveFloat = MediaLimits.fetch_s

    @field_validator("hosts")
    @classmethod
    def _are_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        if any("/" in host or "*" in host for host in hosts):
            raise ValueError("Each should be HOST or HOST:PORT, with no scheme, path or wildcard")
        return hosts


class AppConfig(Section):
    """The whole of `args`."""

    models: list[ModelConfig] = Field(min_length=1)
    aliases: dict[str, str] = {}  # The served name that each stands for. In an alias, * matches any text.
    ingress: StageConfig = StageConfig()
    parser: StageConfig = StageConfig()
    media: MediaConfig = MediaConfig()
    plugins: list[str] = []
    store: str | None = Field(None, repr=False)
    file_store: str | None = Field(None, pattern=r"^s3://[^/@?#]+(/[^?#]*)?$")
    retention_days: PositiveFloat | None = None
    retention_scope: Scope = "app"
    drain_s: NonNegativeFloat = 8  # `docker stop` kills after ten seconds.
    allow_no_api_key: bool = False
    allowed_origins: list[Annotated[str, AfterValidator(normalize_origin)]] = []
    allowed_hosts: list[Annotated[str, AfterValidator(normalize_host)]] = []
    mcp_servers: list[AnyHttpUrl] = []
    mcp_timeout_s: PositiveFloat = MCP_TIMEOUT_S
    searxng_url: AnyHttpUrl | None = Field(None, repr=False)
    replica_wait_s: PositiveFloat = REPLICA_WAIT_S
    encryption_key: str | None = Field(None, min_length=16, repr=False)

    def check(self) -> None:
        """Load the plugins, and stop the start on what only they or the settings' table can show to be wrong."""
        REGISTRY.load(self.plugins)
        for model in self.models:
            REGISTRY.named(model.reasoning_parser, model.tool_parser)
            check_defaults(model.defaults)

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names = [model.deployment_name for model in self.models]
        repeated = [name for name in names if names.count(name) > 1]
        if repeated:
            raise ValueError(f"Two models would both be the deployment {repeated[0]}; give one another `name`")
        return self

    @model_validator(mode="after")
    def _aliases_name_models(self) -> Self:
        names = [name for model in self.models for name in (model.served_name, *model.adapters)]
        for alias, name in self.aliases.items():
            if alias in names:
                raise ValueError(f"The alias {alias} is a served model's own name")
            if name not in names:
                raise ValueError(f"The alias {alias} stands for {name}, but these are served: {', '.join(names)}")
        return self

    @model_validator(mode="after")
    def _keys_suit_engines(self) -> Self:
        check_engines(self.models)
        return self


class UserConfig(Section):
    """The ingress deployment's `user_config`, which can change while it runs."""

    defaults: dict[str, dict[str, Any]] = {}  # By the model's name. Each replaces the `defaults` in `args`.

    def defaults_for(self, app: AppConfig) -> list[JsonDict]:
        """Each model's defaults, in the order of `app.models`."""
        unknown = self.defaults.keys() - {model.served_name for model in app.models}
        if unknown:
            raise StartupError(f"The user_config has defaults for {min(unknown)!r}, which is not a served model.")
        for model in app.models:
            complaint = unsupported_default(model, self.defaults.get(model.served_name, {}))
            if complaint:
                raise StartupError(f"{complaint}.")
        return [self.defaults.get(model.served_name, model.defaults) for model in app.models]
