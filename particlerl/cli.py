"""What the commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from particlerl.config import UsageError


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
