"""What happened in a history, a line for each event. It is put into words only if somebody reads it."""

import re

from greenlet import getcurrent

from leaderlib.contract import Claim, Grant, Record


class Trace:
    def __init__(self, scheduler):
        self._scheduler = scheduler
        self._entries = []

    def add(self, who, *words):
        self._entries.append((self._scheduler.time, who, getattr(getcurrent(), "name", ""), words))

    def finish(self):
        """A copy that takes no more entries, and does not keep the world alive."""
        finished = Trace(None)
        finished._entries, self._entries = self._entries, []
        return finished

    def lines(self):
        return [
            f"{time:10.6f}  {who:8}{thread.removeprefix('leaderlib-'):10}{_shorten(' '.join(map(_describe, words)))}"
            for time, who, thread, words in self._entries
        ]


def _describe(thing):
    match thing:
        case Claim():
            return f"{thing.key}#{thing.id}"
        case Record():
            return f"#{thing.id} (token {thing.token})"
        case Grant():
            return thing.session
        case list():
            return f"[{', '.join(map(_describe, thing))}]"
        case float():
            return f"{thing:.4g}"
    return str(thing)


def _shorten(text):
    """A claim's id is 20 random digits for its session, and then a count. A ticket's is its priority and its number."""
    text = re.sub(r"\b(\d{7})-0*(\d+)-([0-9a-f]{3})\w+([0-9a-f]{2})\b", r"\1-\2-\3.\4", text).replace("1000000-", "no")
    return re.sub(r"\b([0-9a-f]{3})[0-9a-f]{17}(\w+)\b", r"\1.\2", text)
