"""The makers' recommended settings, and which models they are for."""

from functools import cache
from importlib.resources import files

import yaml
from pydantic import ConfigDict

from raysponse.core.errors import StartupError
from raysponse.core.request.settings import Settings
from raysponse.core.source.model_source import ModelSource
from raysponse.core.wire import Wire

NO_PROFILE = "none"
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


class Match(Wire):
    """The conditions on a model, which must all hold. A family alone proves little: many makers share one syntax."""

    model_config = ConfigDict(extra="forbid")

    family: str
    model_types: list[str]
    template_has: list[str] = []
    config_has: list[str] = []

    def holds(self, checkpoint: ModelSource, family: str) -> bool:
        if family != self.family or checkpoint.config.get("model_type") not in self.model_types:
            return False
        paths = (checkpoint.folder / name for name in TEMPLATE_FILES)
        template = next((path.read_text("utf-8") for path in paths if path.exists()), "")
        return all(text in template for text in self.template_has) and checkpoint.config.keys() >= set(self.config_has)


class ProfileSet(Wire):
    """A package: one maker's profiles, and which is used when."""

    model_config = ConfigDict(extra="forbid")

    name: str
    match: Match | None = None  # Without one, only a deployment that names the package gets it.
    profiles: dict[str, Settings]
    default: str
    reasoning_on: str | None = None
    reasoning_off: str | None = None

    def profile(self, thinking: bool | None) -> tuple[str, Settings]:
        name = {True: self.reasoning_on, False: self.reasoning_off, None: None}[thinking] or self.default
        return f"{self.name}/{name}", self.profiles[name]

    def is_for(self, checkpoint: ModelSource, family: str) -> bool:
        """Whether it applies unnamed. A checkpoint that states other values was tuned further, and knows better."""
        stated = checkpoint.generation_config
        recommended = self.profiles[self.default].given()
        agrees = all(stated.get(name) in (None, value) for name, value in recommended.items())
        return agrees and self.match is not None and self.match.holds(checkpoint, family)


@cache
def packages() -> dict[str, ProfileSet]:
    shipped = yaml.safe_load((files("raysponse.configs") / "profiles.yaml").read_text("utf-8"))
    return {name: ProfileSet.model_validate(package | {"name": name}) for name, package in shipped.items()}


def matching(checkpoint: ModelSource, family: str) -> ProfileSet | None:
    return next((one for one in packages().values() if one.is_for(checkpoint, family)), None)


def named(choice: str) -> ProfileSet | None:
    """`package`, or `package/profile` for that profile with reasoning on and off alike."""
    if choice == NO_PROFILE:
        return None
    name, _, profile = choice.partition("/")
    package = packages().get(name)
    if not package:
        raise StartupError(f"defaults.profile: {name!r} is not one of {', '.join([*packages(), NO_PROFILE])}.")
    if not profile:
        return package
    if profile not in package.profiles:
        raise StartupError(f"defaults.profile: {name} has the profiles {', '.join(package.profiles)}.")
    return ProfileSet(name=name, profiles=package.profiles, default=profile)
