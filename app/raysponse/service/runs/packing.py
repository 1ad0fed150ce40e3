"""Keeps a run's log short. Several events hold the whole response, which repeats the request and the items so far."""

from raysponse.core.wire import JsonDict

CHANGES = "response_changes"  # In place of `response`.


class Packer:
    """Packs or unpacks one log's events, in their order. An event that was never packed is left as it is."""

    def __init__(self) -> None:
        self._known: JsonDict = {}  # The response, as the events so far have told it.

    def pack(self, event: JsonDict) -> JsonDict:
        known = self._known
        self._note(event)
        if not (known and "response" in event):
            return event
        packed = dict(event)
        response = packed.pop("response")
        packed[CHANGES] = {key: value for key, value in response.items() if key not in known or known[key] != value}
        return packed

    def unpack(self, event: JsonDict) -> JsonDict:
        self._note(event)
        if CHANGES not in event:
            return event
        unpacked = dict(event)
        unpacked["response"] = self._known | unpacked.pop(CHANGES)
        return unpacked

    def _note(self, event: JsonDict) -> None:
        if event["sequence_number"] == 0:
            self._known = event["response"]
        elif event["type"] == "response.output_item.done":
            self._known = self._known | {"output": [*self._known["output"], event["item"]]}
