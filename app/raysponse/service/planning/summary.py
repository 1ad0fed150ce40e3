"""Asking a model for a summary. A long transcript is read in parts, each with the summary of those before it."""

from raysponse.core.request.items import Message, Text
from raysponse.core.request.settings import Settings
from raysponse.core.request.turn import LoadedTurn, Turn
from raysponse.service.models.served_model import ServedModel
from raysponse.service.planning.compaction import PendingCompaction
from raysponse.service.planning.rendering import Rendered, render
from raysponse.service.planning.size import estimate_tokens
from raysponse.store.encryption import Cipher

INSTRUCTIONS = "You summarize conversations between a user and an assistant. You never take part in them."
ASK = """<transcript>
{earlier}{part}
</transcript>

Summarize this transcript for the assistant, who will continue without it. Keep the user's goals and wishes, \
decisions, names, numbers, what tools returned, and what remains to be done. Write only the summary."""
# A deployment's defaults are meant for answers.
PLAIN_TEXT = {
    "grammar": "",
    "prefill_assistant": "",
    "stop": [],
    "stop_token_ids": [],
    "ignore_eos": False,
    "skip_chat_parsing": False,
}
MAX_CHARACTERS_PER_TOKEN = 8


class Summary:
    """The summary so far, and the part of the transcript that it doesn't cover yet."""

    def __init__(self, compaction: PendingCompaction, model: ServedModel, tenant: str, seed: int) -> None:
        self.text = ""
        self.unread = compaction.transcript
        self.tenant = tenant
        self._model = model
        self._seed = seed
        self._room = model.context_tokens - compaction.summary_tokens
        own = {"max_output_tokens": compaction.summary_tokens, "seed": -1, "reasoning_effort": "none"}
        self._settings = Settings.model_validate(PLAIN_TEXT | own | {"temperature": 0.3})

    def render_next(self, cipher: Cipher) -> Rendered:
        """A prompt for as much of the unread as fits. Its answer is the next `text`."""
        length = min(len(self.unread), self._room * MAX_CHARACTERS_PER_TOKEN)
        estimate = estimate_tokens(self.unread[:length], self._model, key=b"")  # Alike on every ingress.
        length = max(1, length * self._room // max(self._room, estimate))
        while True:
            rendered = self._render(self.unread[:length], cipher)
            size = len(rendered.prompt.tokens)
            if size <= self._room or length == 1:
                break
            length = max(1, int(length * 0.95 * self._room / size))
        self.unread = self.unread[length:]
        return rendered

    def _render(self, part: str, cipher: Cipher) -> Rendered:
        earlier = f"[summary of the earlier part] {self.text}\n" if self.text else ""
        ask = Message(role="user", content=[Text(text=ASK.format(earlier=earlier, part=part))])
        turn = Turn(self._model.name, [ask], self._settings, INSTRUCTIONS, tenant=self.tenant)
        return render(LoadedTurn(turn, [ask], self._seed), self._model, cipher)
