"""Each adapter beside the function of `particles` or filterpy that it stands in for."""

from functools import partial
from typing import Any

import filterpy.monte_carlo
import harness
import numpy as np
import particles.resampling

from particlerl.adapters import filterpy as our_filterpy
from particlerl.adapters import particles as our_particles

SCHEMES = ("systematic", "stratified", "multinomial", "residual")
LIBRARIES = {
    "particles": (our_particles, particles.resampling, ""),
    "filterpy": (our_filterpy, filterpy.monte_carlo, "_resample"),
}


def case(library: str, scheme: str, count: int) -> harness.Case:
    np.random.seed(0)
    weights = np.exp(2 * np.random.randn(count))
    weights /= weights.sum()
    *modules, suffix = LIBRARIES[library]
    ours, theirs = (partial(getattr(module, scheme + suffix), weights) for module in modules)

    def check(name: str, ancestors: Any) -> None:
        error = np.abs((np.bincount(ancestors, minlength=count) / count - weights).cumsum()).max()
        assert error < 2 / count**0.5, f"its CDF is off by {error:.2g}"

    return harness.Case(f"{library} {scheme}", str(count), ours, {library: theirs}, check)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.set_defaults(seconds=0.02)
    cases = [
        (f"{library} {scheme}, {count:,} particles", partial(case, library, scheme, count))
        for library in LIBRARIES
        for scheme in SCHEMES
        for count in (10, 100, 1000, 100_000)
    ]
    harness.run(cases, parser.parse_args())
