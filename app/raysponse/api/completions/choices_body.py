"""What the bodies of chat and text completions share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, ClassVar

from pydantic import AliasChoices, Field

from raysponse.core.errors import ApiError
from raysponse.core.request.body import GenerationBody, NeutralValues, refuse_unless_neutral
from raysponse.core.wire import JsonDict, Wire, unsupported

MAX_N = 16
INPUT_PATH = re.compile(r"input($|[.\[])")
# Fields of the Responses API that would change the answer, with the values that ask for nothing.
REFUSED: NeutralValues = {"instructions": ("",), "previous_response_id": ("",), "conversation": ("",)}


class StreamOptions(Wire):
    include_usage: bool = False


class ChoicesBody(GenerationBody):
    input_field: ClassVar[str]  # What this protocol calls the service's `input`.

    n: Annotated[int, Field(ge=1, le=MAX_N, validation_alias=AliasChoices("n", "n_cmpl"))] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        refuse_unless_neutral(data, REFUSED)
        text = data.get("text")
        if isinstance(text, dict) and text.get("format") not in (None, {"type": "text"}):
            unsupported("text.format", "Use `response_format`.")
        return super().normalize(data)

    def own_name(self, path: str) -> str:
        """A path of the Responses API as this client wrote it. An item's index is not its message's, so it goes."""
        if path == "input.reasoning":
            return f"{self.input_field}.reasoning_content"
        return self.input_field if INPUT_PATH.match(path) else path

    @contextmanager
    def own_errors(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            if error.param is None:
                raise
            param = self.own_name(error.param)
            message = error.message.replace(f"{error.param}: ", f"{param}: ", 1)
            raise ApiError(message, param, error.code, error.status, error.should_retry) from None
