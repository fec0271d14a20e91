"""What the commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from particlerl.config import UsageError


@contextmanager
def plain_errors() -> Iterator[None]:
    """Report what the user can mend in one line, with a non-zero exit status."""
    try:
        yield
    except (UsageError, FloatingPointError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
