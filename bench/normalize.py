"""`normalize` beside eager torch, torch.compile and JAX."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cases
import harness
import torch
from torch import Tensor

import particlerl as prl


def plain(log_w: Tensor) -> tuple[Tensor, ...]:
    log_w = log_w.to(torch.promote_types(log_w.dtype, torch.float32))
    top = log_w.detach().amax(-1, keepdim=True)
    weights = (log_w - top).exp()
    total = weights.sum(-1, keepdim=True)
    log_sum = top + total.log()
    return log_w - log_sum, log_sum[..., 0], total[..., 0].square() / weights.square().sum(-1)


def in_jax(log_w: Any) -> tuple[Any, ...]:
    import jax

    top = jax.lax.stop_gradient(log_w.max(-1, keepdims=True))
    weights = jax.numpy.exp(log_w - top)
    total = weights.sum(-1, keepdims=True)
    log_sum = top + jax.numpy.log(total)
    return log_w - log_sum, log_sum[..., 0], total[..., 0] ** 2 / (weights * weights).sum(-1)


def case(passes: str, label: str, log_w: Tensor, **options: Any) -> harness.Case:
    wanted = () if passes == "forward" else (0,)
    group = f"normalize {passes}"
    return cases.op_case(
        group,
        label,
        prl.normalize,
        {"torch": plain},
        [log_w],
        wanted=wanted,
        differentiated=(0, 1),
        **options,
    )


def all_cases(args: argparse.Namespace) -> Iterator[tuple[str, Callable[[], harness.Case]]]:
    def build(passes: str, rows: int, count: int) -> harness.Case:
        log_w = cases.log_weights("gaussian", rows, count, args.device)
        return case(passes, f"{rows} x {count}", log_w, jax_peers={"jax": in_jax})

    for passes in cases.PASSES:
        for rows, count in cases.SHAPES:
            yield f"normalize {passes} {rows} x {count}", partial(build, passes, rows, count)


if __name__ == "__main__":
    arguments = harness.parser(__doc__).parse_args()
    harness.run(all_cases(arguments), arguments)
