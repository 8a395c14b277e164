"""Hands out the cache's pages, and remembers what the unused ones still hold."""

import heapq
from collections import OrderedDict
from collections.abc import Iterable, Sequence


class Pages:
    """A full page has a key, which stands for its tokens and all before them. Sequences with that start share it."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._empty = list(range(count))
        self._users = [0] * count
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # They have a key and no user. The oldest goes first.

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def claim(self, keys: Iterable[bytes], total: int, spare: int = 0) -> tuple[list[int], int] | None:
        """`total` pages, of which the first so many already hold the first keys. None unless `spare` would be left."""
        found = []
        for key in keys:
            if key not in self._by_key:
                break
            found.append(self._by_key[key])
        if total - len(found) + sum(page in self._idle for page in found) + spare > self.free:
            return None
        for page in found:
            self._users[page] += 1
            self._idle.pop(page, None)
        return found + sorted(self.take() for _ in range(total - len(found))), len(found)

    def take(self) -> int:
        """One page to write in. One must be free."""
        if not self._empty:
            self.forget([next(iter(self._idle))])
        page = heapq.heappop(self._empty)
        self._users[page] = 1
        return page

    def publish(self, pages: Sequence[int], keys: Sequence[bytes]) -> None:
        """Offers full pages to other sequences."""
        for page, key in zip(pages, keys, strict=False):
            if key not in self._by_key and page not in self._keys:
                self._by_key[key], self._keys[page] = page, key

    def forget(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page in self._keys:
                del self._by_key[self._keys.pop(page)]
            if page in self._idle:
                del self._idle[page]
                heapq.heappush(self._empty, page)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # An end is of no use without its start, so it is given up first.
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                heapq.heappush(self._empty, page)
