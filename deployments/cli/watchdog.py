"""A small process that kills what the launcher started, if the launcher is killed before it can do so itself.

It learns of that when its standard input, a pipe from the launcher, is closed.
"""

import os
import select
import subprocess
import sys
from contextlib import suppress

import psutil

SURVEY_PERIOD_S = 1


def start_watchdog() -> "subprocess.Popen[bytes]":
    """Keep the result for as long as Ray runs. Its own session keeps a terminal's signals from it."""
    command = [sys.executable, "-m", __name__, str(os.getpid())]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def watch(launcher: psutil.Process) -> None:
    # Once the launcher is dead its descendants have other parents, so they are noted while it lives.
    started: set[psutil.Process] = set()
    is_closed = False
    while not is_closed:
        started = {process for process in started if process.is_running()} | _descendants(launcher)
        is_closed = bool(select.select([sys.stdin], [], [], SURVEY_PERIOD_S)[0])
    started.discard(psutil.Process())
    for process in started.union(*map(_descendants, started)):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _descendants(process: psutil.Process) -> set[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return set(process.children(recursive=True))
    return set()


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):
        watch(psutil.Process(int(sys.argv[1])))
