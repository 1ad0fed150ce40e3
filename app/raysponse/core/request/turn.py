"""What a client asks for, whichever protocol it spoke."""

import time
from dataclasses import dataclass, field

from raysponse.core.request.items import Item
from raysponse.core.request.mcp import McpServer
from raysponse.core.request.search import Search
from raysponse.core.request.settings import Settings
from raysponse.core.request.tools import InputFormat, Tool, ToolChoice
from raysponse.core.wire import JsonDict


@dataclass(frozen=True)
class Turn:
    """One request, as it was asked."""

    model: str | None
    items: list[Item]
    settings: Settings  # Only the fields that the request set count.
    instructions: str | None = None
    raw_prompt: str | list[int] | None = None  # In place of items: no template, and no parsing.
    choice: int = 0  # Which of several replies to one request this is. It is added to the seed.
    prompt_index: int = 0  # Which of a request's several prompts this is.

    # Tools.
    tools: list[Tool] = field(default_factory=list)
    servers: list[McpServer] = field(default_factory=list)
    searches: list[Search] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = None

    # The answer's form. A schema or a pattern replaces the settings' grammar and json_schema.
    schema: JsonDict | None = None
    schema_is_strict: bool = True  # Otherwise what can't be enforced is reported, and not refused.
    schema_description: str | None = None
    pattern: InputFormat | None = None  # A regex or a Lark grammar.
    schema_param: str = "text.format.schema"  # Where the client wrote either.

    # What the reply includes.
    repeats_prefill: bool = True  # Whether the answer begins with the prefill, or only continues it.
    logprobs: bool = False
    scores_prompt: bool = False
    summary: str | None = None
    encrypts_reasoning: bool = False
    includes: frozenset[str] = frozenset()  # What the items of searches list.
    ignored: frozenset[str] = frozenset()
    echo: JsonDict = field(default_factory=dict)  # Fields that the response only repeats.

    # Fitting the context.
    truncates: bool = False
    compact_threshold: int | None = None  # In tokens of the prompt.

    # Turns that get no answer.
    only_compacts: bool = False
    only_scores: bool = False
    only_warms_up: bool = False  # It is kept, so that the next turn finds its prompt in the prefix cache.
    awaits_warm_up: bool = False  # It then ends only when the model has read the prompt.

    # State.
    tenant: str = ""
    cache_key: str | None = None
    compared_response_id: str | None = None  # Asks why this prompt missed that one's in the prefix cache.
    store: bool = False
    background: bool = False
    is_batch: bool = False  # A line of a batch, which takes only spare capacity.
    previous_response_id: str | None = None
    conversation_id: str | None = None
    arrived: float = field(default_factory=time.monotonic, compare=False)


@dataclass(frozen=True)
class LoadedTurn:
    """A turn with all that was loaded for it. Planning it touches neither the store nor the network."""

    turn: Turn
    items: list[Item]  # The turn's own, with references and remote files replaced by what they stand for.
    seed: int  # Drawn at random, for a turn whose settings give none.
    history: list[Item] = field(default_factory=list)  # Of its previous response or its conversation.
    conversation_end: int | None = None  # How far the conversation had come.
    compared_outline: JsonDict | None = None  # Of the compared response's prompt, if that response was found.
    server_tools: list[Tool] = field(default_factory=list)  # As the model is shown them.

    @property
    def all_items(self) -> list[Item]:
        return [*self.history, *self.items]
