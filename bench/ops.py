"""The headline figures: the ops on Gaussian log-weights, beside all peers."""

import argparse
from collections.abc import Callable, Iterator

import density
import harness
import normalize
import resample
import step


def all_cases(args: argparse.Namespace) -> Iterator[tuple[str, Callable[[], harness.Case]]]:
    yield from ((name, build) for name, build in resample.all_cases(args) if "gaussian" in name)
    for module in step, normalize, density:
        yield from module.all_cases(args)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.set_defaults(full=True)
    arguments = parser.parse_args()
    harness.run(all_cases(arguments), arguments)
