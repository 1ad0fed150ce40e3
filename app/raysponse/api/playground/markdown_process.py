"""Renders Markdown in a child process.

A highlighter's regular expression can take minutes on an odd text. On a thread it would hold the interpreter's lock
for that long, and stall every stream of the ingress.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress

from raysponse.core.errors import ApiError
from raysponse.core.tasks import FairPool

PROGRAM = "from raysponse.api.playground.markdown import serve; serve()"


class MarkdownProcess:
    """It starts at the first use, and again after a text has ended it. It ends when the ingress closes its stdin."""

    def __init__(self) -> None:
        self._pool = FairPool("markdown", threads=1, share=1)
        self._process: subprocess.Popen[bytes] | None = None

    async def render(self, tenant: str, text: str) -> str:
        return await self._pool.run(tenant, self._exchange, text)

    def _exchange(self, text: str) -> str:
        if self._process is None or self._process.poll() is not None:
            self._process = _start()
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):  # Then there is no answer either.
            self._process.stdin.write(json.dumps(text).encode() + b"\n")
            self._process.stdin.flush()
        answer = self._process.stdout.readline()
        if not answer.endswith(b"\n"):
            self._process.wait()
            raise ApiError("text: It takes too long to render.", "text", "limit_exceeded")
        return str(json.loads(answer))


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-c", PROGRAM],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # A traceback may quote the text.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # Ray extends the path at run time.
        start_new_session=True,  # Ctrl-C is for the parent.
    )
