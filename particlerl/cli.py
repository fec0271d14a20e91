"""What the commands share."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import torch
from tyro.constructors import PrimitiveConstructorSpec

from particlerl.config import UsageError


def _json_object(words: list[str]) -> dict[str, Any]:
    if not isinstance(value := json.loads(words[0]), dict):
        raise ValueError(f"it must be a JSON object, not {words[0]}")
    return value


JsonObject = Annotated[
    dict[str, Any] | None,
    PrimitiveConstructorSpec(1, "JSON", _json_object, lambda _: True, lambda value: [json.dumps(value)]),
]


@contextmanager
def plain_errors() -> Iterator[None]:
    """Report what the user can mend in one line, with a non-zero exit status."""
    try:
        yield
    except (UsageError, FloatingPointError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        # torch's allocator for the CPU has no exception of its own.
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate" in str(error)):
            raise
        sys.exit(f"error: out of memory, so use fewer environments or particles, or smaller sizes: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
