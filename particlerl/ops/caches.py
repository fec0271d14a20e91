"""The key-value caches of `transformers` as particles, with no import of that package.

A cache, like each of its layers, is an object with a `reorder_cache` method. Its tensors of two or more axes
hold one sequence for each particle along their first. The others are counters and placeholders.
"""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


def is_cache(node: Any) -> bool:
    """Whether `node` is a cache or one of its layers."""
    return hasattr(node, "reorder_cache")


def cache_tensors(cache: Any, batch: tuple[int, ...]) -> list[Tensor]:
    """Views `[*batch, K, ...]` of the sequences. One whose first axis does not divide so is left as it is."""
    found: list[Tensor] = []
    _map(found.append, cache)
    rows = math.prod(batch)
    return [x.unflatten(0, (*batch, -1)) if rows and len(x) % rows == 0 else x for x in found if x.ndim > 1]


def with_tensors(cache: Any, batch: tuple[int, ...], tensors: Iterator[Tensor]) -> Any:
    """A cache that shares nothing with `cache`, and holds the next `tensors` in place of `cache_tensors`."""
    return _map(lambda x: next(tensors).flatten(0, len(batch)) if x.ndim > 1 else x.clone(), cache)


def _map(function: Callable[[Tensor], Any], node: Any) -> Any:
    if isinstance(node, Tensor):
        return function(node)
    if type(node) in (list, tuple):
        return type(node)([_map(function, item) for item in node])
    if type(node) is dict:
        return {key: _map(function, item) for key, item in node.items()}
    if is_cache(node) and not isinstance(node, type):
        node = copy.copy(node)
        vars(node).update(_map(function, vars(node)))
    return node
