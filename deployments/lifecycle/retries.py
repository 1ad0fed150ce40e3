"""Waits out an outage during a start. Serve would give a deployment up after three failed constructors."""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tenacity import RetryCallState, retry, retry_if_exception_type, stop_after_delay, wait_exponential_jitter

from raysponse.core.errors import TransientStartupError
from raysponse.core.logs import logger

Work = TypeVar("Work", bound=Callable[..., Any])

LONGEST_PAUSE_S = 15


def through_outages(work: Work, report: Callable[[str], object] = logger.warning, within_s: float = math.inf) -> Work:
    """A function or a coroutine function, which is called again while it raises a TransientStartupError."""

    def before_sleep(state: RetryCallState) -> None:
        assert state.outcome
        report(f"{state.outcome.exception()} It is tried again.")

    with_retries = retry(
        retry=retry_if_exception_type(TransientStartupError),
        wait=wait_exponential_jitter(max=LONGEST_PAUSE_S),
        stop=stop_after_delay(within_s),
        before_sleep=before_sleep,
        reraise=True,
    )
    return cast(Work, with_retries(work))
