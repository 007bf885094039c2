"""The pictures that browsers have uploaded, so that a chat's later turns need only name them."""

import asyncio
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from chatspace import limits
from chatspace.chats.records import Picture
from chatspace.engines import Image, InvalidRequest

SWEEP_SECONDS = 60


class PicturesLost(InvalidRequest):
    """The browser answers this by uploading them again. Its words are shown only if that didn't help."""

    def __init__(self, digests: list[str]) -> None:
        super().__init__("The server has no room for all of this chat's pictures. Try again, or start a new chat.")
        self.digests = digests


class _Kept(NamedTuple):
    image: Image
    address: str
    last_used: float


class PictureStore:
    """Each browser's are its own, by its secret id, so nobody can find out what somebody else has sent."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[str, str], _Kept] = OrderedDict()
        """By browser and digest, the least recently used first."""
        self._lock = threading.Lock()
        self._sweeping = False

    def add(self, browser: str, address: str, image: Image) -> None:
        """On the event loop. An address that is past its share pushes out its own pictures, not other people's."""
        with self._lock:
            self._use(browser, _Kept(image, address, time.monotonic()))
            own = [key for key, kept in self._kept.items() if kept.address == address]
            self._trim(own, limits.KEPT_PICTURE_BYTES_PER_ADDRESS)
            self._trim(list(self._kept), limits.KEPT_PICTURE_BYTES)
        if not self._sweeping:
            self._sweep()

    def find(self, browser: str, pictures: Sequence[Picture]) -> dict[str, Image]:
        """By digest. Raises `PicturesLost` with all that are missing."""
        found, lost = {}, []
        with self._lock:
            for digest in dict.fromkeys(picture.digest for picture in pictures):
                if kept := self._kept.get((browser, digest)):
                    self._use(browser, kept._replace(last_used=time.monotonic()))
                    found[digest] = kept.image
                else:
                    lost.append(digest)
        if lost:
            raise PicturesLost(lost)
        return found

    def _use(self, browser: str, kept: _Kept) -> None:
        self._kept[browser, kept.image.digest] = kept
        self._kept.move_to_end((browser, kept.image.digest))

    def _trim(self, keys: list[tuple[str, str]], most_bytes: int) -> None:
        sizes = [max(len(self._kept[key].image.url), limits.SMALL_REQUEST_BYTES) for key in keys]  # bounds the count
        excess = sum(sizes) - most_bytes
        for key, size in zip(keys, sizes, strict=True):
            if excess <= 0:
                break
            del self._kept[key]
            excess -= size

    def _sweep(self) -> None:
        oldest = time.monotonic() - limits.KEPT_PICTURE_SECONDS
        with self._lock:
            self._kept = OrderedDict((key, kept) for key, kept in self._kept.items() if kept.last_used > oldest)
            self._sweeping = bool(self._kept)
        if self._sweeping:
            asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)
