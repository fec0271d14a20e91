"""The cache for what a call's shapes and dtypes determine, which is most of the work of a small call."""

from collections.abc import Hashable
from typing import TypeVar

Value = TypeVar("Value")


class Cache(dict[Hashable, Value]):
    """A dict that starts afresh when it is full. Read it as `cache.get(key) or cache.add(key, ...)`."""

    MOST_KEYS = 4096

    def add(self, key: Hashable, value: Value) -> Value:
        if len(self) >= self.MOST_KEYS:
            self.clear()
        self[key] = value
        return value
