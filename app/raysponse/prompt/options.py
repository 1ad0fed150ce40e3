"""The settings that change a prompt."""

from dataclasses import dataclass, field

from raysponse.core.wire import JsonDict


@dataclass(frozen=True)
class PromptOptions:
    """What decides a prompt, besides its items and tools."""

    thinking: bool | None = None  # None leaves it to the model.
    effort: str | None = None
    budget: int | None = None  # As a template reads it: -1 is unlimited. None tells it nothing.
    variables: JsonDict = field(default_factory=dict)
    chat_template: str | None = None
    jinja: bool = True  # False selects ChatML.
    system_prompt: str | None = None
    prefill: str = ""  # The start of the answer, which the model continues.
    schema: JsonDict | None = None  # The answer's, for the model to read.
    schema_description: str | None = None
