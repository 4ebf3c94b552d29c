"""Progress as lines of the log, which read as well in a batch job's output as on a terminal."""

import logging
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 10


def tracked(label: str, items: Sequence[T]) -> Iterator[T]:
    if items:
        logger.info("%s...", label)
    started = logged = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - logged > SECONDS_BETWEEN_LINES and done < len(items):
            left, logged = timedelta(seconds=round((now - started) / done * (len(items) - done))), now
            logger.info("%s: %d of %d, about %s left", label, done, len(items), left)
