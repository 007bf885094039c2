"""Models that each use every core are faster in turn than all at once."""

import threading
from collections import deque


class FifoLock:
    """A lock that serves in order of arrival. With a plain one, a thread that comes straight back always wins."""

    def __init__(self) -> None:
        self._line: deque[int] = deque()
        self._moved = threading.Condition()

    def __enter__(self) -> None:
        with self._moved:
            self._line.append(own := threading.get_ident())
            self._moved.wait_for(lambda: self._line[0] == own)

    def __exit__(self, *_: object) -> None:
        with self._moved:
            self._line.popleft()
            self._moved.notify_all()
