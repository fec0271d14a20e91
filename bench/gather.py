"""`gather` with sorted and unsorted ancestors, beside eager torch, torch.compile and JAX."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cases
import harness
import torch
from torch import Tensor

import particlerl as prl

SHAPES = [(16, 15, 512), (256, 64, 32), (64, 1024, 1), (4096, 128, 4), (1, 10**6, 1), (1, 10**5, 128)]


def by_gather(particles: Tensor, ancestors: Tensor) -> Tensor:
    return particles.gather(1, ancestors[..., None].expand(-1, -1, particles.shape[2]))


def by_select(particles: Tensor, ancestors: Tensor) -> Tensor:
    rows, count, width = particles.shape
    flat = ancestors + torch.arange(0, rows * count, count, device=ancestors.device)[:, None]
    return particles.flatten(0, 1).index_select(0, flat.flatten()).view(rows, -1, width)


WAYS = {"torch": by_gather, "torch select": by_select}


def in_jax(particles: Any, ancestors: Any) -> Any:
    import jax

    return jax.numpy.take_along_axis(particles, ancestors[..., None], 1, mode="promise_in_bounds")


def case(passes: str, label: str, leaves: list[Tensor], ancestors: Tensor, **options: Any) -> harness.Case:
    def each(way: Callable[[Tensor, Tensor], Tensor]) -> cases.Function:
        return lambda *tensors: [way(leaf, tensors[-1]) for leaf in tensors[:-1]]

    def ours(*tensors: Tensor) -> Any:
        return prl.gather(tensors[:-1], tensors[-1]) if len(tensors) > 2 else (prl.gather(*tensors),)

    peers = {name: each(way) for name, way in WAYS.items()}
    wanted = () if passes == "forward" else range(len(leaves))
    inputs = [*leaves, ancestors]
    return cases.op_case(
        f"gather {passes}", label, ours, peers, inputs, wanted=wanted, differentiated=wanted, **options
    )


def all_cases(args: argparse.Namespace) -> Iterator[tuple[str, Callable[[], harness.Case]]]:
    def build(passes: str, label: str, method: str, rows: int, count: int, width: int) -> harness.Case:
        ancestors = prl.resample(cases.log_weights("gaussian", rows, count, args.device), method=method)
        particles = torch.randn(rows, count, width, device=args.device)
        return case(passes, label, [particles], ancestors, jax_peers={"jax": lambda *x: (in_jax(*x),)})

    for passes in cases.PASSES:
        for order, method in ("sorted", "systematic"), ("unsorted", "multinomial"):
            for shape in SHAPES:
                label = f"{' x '.join(map(str, shape))} {order}"
                yield f"gather {passes} {label}", partial(build, passes, label, method, *shape)


if __name__ == "__main__":
    arguments = harness.parser(__doc__).parse_args()
    harness.run(all_cases(arguments), arguments)
