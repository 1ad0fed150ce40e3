"""A section of a GGUF file's metadata, which knows what nobody has read."""

from collections.abc import Callable, Mapping
from typing import Any

from raysponse.core.errors import StartupError
from raysponse.core.gguf.header import GgufTensor

_REQUIRED: Any = object()


class Metadata:
    """The keys under one prefix. One that is left unread could change the model's output, so `finish` refuses it."""

    def __init__(
        self,
        model: str,
        prefix: str,
        values: Mapping[str, Any],
        tensors: Mapping[str, GgufTensor],
        read_floats: Callable[[GgufTensor], list[float]],
    ) -> None:
        self._model = model
        self._prefix = prefix
        self._values = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        self._unread = set(self._values)
        self._read_floats = read_floats
        self.tensors = tensors
        self.used_tensors: set[str] = set()

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self._unread.discard(key)
        value = self._values.get(key, default)
        if value is _REQUIRED:
            raise self.refusal(f"it lacks {self._prefix}{key}")
        return value

    def per_layer(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        """A value for each layer, whether the file states one for all or one for each."""
        value = self.get(key, default)
        return value[: self.layer_count] if isinstance(value, list) else [value] * self.layer_count

    def uniform(self, key: str, default: Any = _REQUIRED) -> Any:
        """The one value of all the layers that have one. The others state 0."""
        values = set(self.per_layer(key, default)) - {0}
        if len(values) > 1:
            raise self.refusal(f"its {self._prefix}{key} differs between layers")
        return values.pop() if values else 0

    def expect(self, key: str, *allowed: Any) -> None:
        """Accepts a key only with a value that changes nothing."""
        if self.get(key, allowed[0]) not in allowed:
            raise self._unapplied(key)

    def ignore(self, *prefixes: str) -> None:
        self._unread -= {key for key in self._unread if key.startswith(prefixes)}

    def floats(self, name: str) -> list[float] | None:
        """A small tensor that belongs in the config, if the file has it."""
        if name not in self.tensors:
            return None
        self.used_tensors.add(name)
        return self._read_floats(self.tensors[name])

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)

    @property
    def layer_count(self) -> int:
        """Without the layers for multi-token prediction, which come last."""
        return int(self.get("block_count") - self.get("nextn_predict_layers", 0))

    def finish(self) -> None:
        if self._unread:
            raise self._unapplied(min(self._unread))

    def refusal(self, reason: str) -> StartupError:
        return StartupError(f"{self._model} can't be served, since {reason}.")

    def _unapplied(self, key: str) -> StartupError:
        return self.refusal(f"its {self._prefix}{key} ({self._values[key]!s:.40}) would go unapplied")
