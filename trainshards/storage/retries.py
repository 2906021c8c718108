"""Waits out an object store's outage, by trying a request again with tenacity.

The clients' own retries are off for single requests. boto3's standard mode shares about 35 retries
among all requests, and so gives up within seconds of an outage. Its legacy mode sleeps for minutes
at a time, and nothing can wake it when the job is stopped.
"""

import logging
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from trainshards.core.display import one_line

R = TypeVar("R")

CONNECT_SECONDS, READ_SECONDS = 15.0, 30.0
PATIENCE_SECONDS = 300.0
FIRST_ANSWER_SECONDS = 15.0  # a store that has never answered is more likely mistyped than down
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 15.0
_FEWEST_TRIES = 3  # one try of a large upload may take longer than all the patience
_QUIET_SECONDS, _NOTICE_SECONDS = 2.0, 60.0

_LOGGER = logging.getLogger(__name__)
_given_up: ContextVar[threading.Event | None] = ContextVar("given_up", default=None)
_next_notices: dict[str, float] = {}  # by bucket, so that ten waiting threads give one line


@contextmanager
def giving_up_at(event: threading.Event) -> Iterator[None]:
    """Within the block, this thread stops retrying its requests once `event` is set."""
    token = _given_up.set(event)
    try:
        yield
    finally:
        _given_up.reset(token)


def with_retries(
    request: Callable[[], R],
    is_transient: Callable[[BaseException], bool],
    has_answered: Callable[[], bool],
    bucket: str,
    pause_asked: Callable[[BaseException], float] = lambda _: 0,
) -> R:
    """Calls `request` until it succeeds, and else raises its last error. Logs a long wait.

    It waits for minutes only if the store `has_answered` this request or an earlier one. A pause
    is longer by the seconds that the store has asked for with its error.
    """
    import tenacity  # it comes with the stores' clients, and local files do not need it

    given_up, being_handled = _given_up.get() or threading.Event(), sys.exc_info()[1]
    backoff = tenacity.wait_exponential(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)

    def asked(state: Any) -> float:
        return min(pause_asked(state.outcome.exception()), PATIENCE_SECONDS)

    def is_over(state: Any) -> bool:
        if not has_answered():
            return state.seconds_since_start + state.upcoming_sleep >= FIRST_ANSWER_SECONDS
        is_late = state.seconds_since_start >= PATIENCE_SECONDS
        return is_late and state.attempt_number >= _FEWEST_TRIES

    def before_pause(state: Any) -> None:
        # The clean-up after Ctrl-C or SIGTERM must not hold up the stop.
        if not isinstance(being_handled, Exception | GeneratorExit | None):
            raise being_handled
        now = time.monotonic()
        is_long = state.seconds_since_start + asked(state) >= _QUIET_SECONDS
        if is_long and now >= _next_notices.get(bucket, now):
            _next_notices[bucket] = now + _NOTICE_SECONDS
            _LOGGER.warning("Waiting for %s: %s", bucket, cause_of(state.outcome.exception()))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        # tenacity's own jitter would draw from the `random` module, which a trainer has seeded.
        wait=lambda state: asked(state) + backoff(state) * random.SystemRandom().uniform(0.5, 1),
        stop=lambda state: given_up.is_set() or is_over(state),
        sleep=tenacity.sleep_using_event(given_up),
        before_sleep=before_pause,
        reraise=True,
    )
    return retrying(request)


def cause_of(error: BaseException) -> str:
    """A client's error as one short line. It may quote a whole page that a gateway sent."""
    return one_line(" ".join(str(error).split())[:500])
