"""Asking a model for a summary. A long transcript is read in parts, each with the summary of those before it."""

from raysponse.core.request.items import Message, Text
from raysponse.core.request.settings import Settings
from raysponse.core.request.turn import Turn
from raysponse.service.planning.compaction import Compacting
from raysponse.service.planning.plan import Plan, Rendered, plan, render
from raysponse.service.state.encryption import Cipher

INSTRUCTIONS = "You summarize conversations between a user and an assistant. You never take part in them."
ASK = """<transcript>
{earlier}{part}
</transcript>

Summarize this transcript for the assistant, who will continue without it. Keep the user's goals and wishes, \
decisions, names, numbers, what tools returned, and what remains to be done. Write only the summary."""
# A deployment's defaults are meant for answers.
PLAIN_TEXT = {"grammar": "", "prefill_assistant": "", "stop": [], "ignore_eos": False, "skip_chat_parsing": False}
MAX_CHARACTERS_PER_TOKEN = 8


class Summary:
    def __init__(self, rendered: Rendered, compacting: Compacting, cipher: Cipher) -> None:
        self.text, self.unread = "", compacting.transcript
        self._model, self._tenant, self._cipher = rendered.model, rendered.turn.tenant, cipher
        self._room = rendered.model.context_tokens - compacting.summary_tokens
        own = {"max_output_tokens": compacting.summary_tokens, "seed": rendered.resolved.settings.seed}
        self._settings = Settings.model_validate(PLAIN_TEXT | own | {"reasoning_effort": "none", "temperature": 0.3})

    def read_on(self) -> Plan:
        """The plan for as much of the unread as fits. Its answer is the next `text`."""
        length = min(len(self.unread), self._room * MAX_CHARACTERS_PER_TOKEN)
        while (size := len((rendered := self._render(self.unread[:length])).prompt.tokens)) > self._room and length > 1:
            length = max(1, int(length * 0.95 * self._room / size))
        self.unread = self.unread[length:]
        return plan(rendered)

    def _render(self, part: str) -> Rendered:
        earlier = f"[summary of the earlier part] {self.text}\n" if self.text else ""
        ask = Message(role="user", content=[Text(text=ASK.format(earlier=earlier, part=part))])
        turn = Turn(self._model.name, [ask], self._settings, INSTRUCTIONS, tenant=self._tenant)
        return render(turn, self._model, self._cipher)
