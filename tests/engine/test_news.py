"""When readers are woken."""

import pytest

from unmoor.engine import channel
from unmoor.engine.channel import LONGEST_PAUSE, Channel, News


@pytest.mark.parametrize(
    ("streams", "elapsed", "is_urgent", "is_delivered"),
    [(1, 0, False, True), (16, 0.001, False, False), (16, 0.001, True, True), (1000, LONGEST_PAUSE, False, True)],
)
def test_only_many_streams_wait_and_never_for_long(monkeypatch, streams, elapsed, is_urgent, is_delivered):
    news = News()
    news.channels, news.is_urgent = {Channel() for _ in range(streams)}, is_urgent
    monkeypatch.setattr(channel.time, "monotonic", lambda: elapsed)
    news.deliver_if_due()
    assert (not news.channels) == is_delivered
