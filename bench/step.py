"""The fused `step` beside the same step in eager torch, torch.compile and JAX."""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cases
import gather
import harness
import normalize
import resample
import torch
from torch import Tensor

import particlerl as prl

SHAPES = [
    (16, 15, 1),
    (16, 15, 512),
    (256, 64, 32),
    (64, 1024, 1),
    (64, 1024, 8),
    (4096, 128, 4),
    (1, 10**4, 1),
    (1, 10**4, 512),
    (1, 10**6, 1),
    (1, 10**6, 16),
]


def plain(scheme: Callable[..., Tensor], take: Callable[..., Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
    particles, log_w, increments = inputs
    count = log_w.shape[1]
    filtered, log_evidence, ess = normalize.plain(log_w.log_softmax(1) + increments)
    resampled = ess < count / 2
    drawn = scheme("systematic", filtered.detach().exp(), count)
    ancestors = drawn.where(resampled[:, None], torch.arange(count, device=log_w.device))
    if filtered.requires_grad:
        inherited = filtered.gather(1, ancestors)
        new = (inherited - inherited.detach() - math.log(count)).where(resampled[:, None], filtered)
    else:
        new = filtered.masked_fill(resampled[:, None], -math.log(count))
    return take(particles, ancestors), new, filtered, log_evidence, ess, resampled, ancestors


def in_jax(particles: Any, log_w: Any, increments: Any) -> tuple[Any, ...]:
    import jax
    import jax.numpy as jnp

    count, constant = log_w.shape[1], jax.lax.stop_gradient
    filtered, log_evidence, ess = normalize.in_jax(jax.nn.log_softmax(log_w) + increments)
    resampled = ess < count / 2
    drawn = resample.jax_scheme("systematic")(jnp.exp(constant(filtered)))
    ancestors = jnp.where(resampled[:, None], drawn, jnp.arange(count))
    inherited = jnp.take_along_axis(filtered, ancestors, 1, mode="promise_in_bounds")
    new = jnp.where(resampled[:, None], inherited - constant(inherited) - math.log(count), filtered)
    return gather.in_jax(particles, ancestors), new, filtered, log_evidence, ess, resampled, ancestors


def case(passes: str, label: str, inputs: list[Tensor], **options: Any) -> harness.Case:
    particles, log_w, increments = (x.cpu().double() for x in inputs)
    expected = normalize.plain(log_w.log_softmax(1) + increments)
    tolerance = 5e-2 if inputs[1].element_size() == 2 else 5e-3

    def check(name: str, results: Any) -> None:
        cases.assert_close(results[2:5], expected, tolerance)
        resampled, ancestors = cases.as_double(results[5]).bool(), cases.as_double(results[6]).long()
        cases.assert_close(results[:1], [gather.by_gather(particles, ancestors)], 1e-9)
        if resampled.any():
            resample.check_law(expected[0][resampled], "systematic")(name, [ancestors[resampled]])

    peers = {
        "torch": partial(plain, resample.by_search, gather.by_gather),
        "torch runs": partial(plain, resample.by_runs, gather.by_select),
    }
    return cases.op_case(
        f"step {passes}",
        label,
        prl.step,
        {name: lambda *x, peer=peer: peer(*x) for name, peer in peers.items()},
        inputs,
        wanted=() if passes == "forward" else (0, 1, 2),
        differentiated=(0, 1, 3),
        draw=cases.seed_draw(inputs[0].device.type),
        check=check,
        **options,
    )


def all_cases(args: argparse.Namespace) -> Iterator[tuple[str, Callable[[], harness.Case]]]:
    def build(passes: str, label: str, rows: int, count: int, width: int) -> harness.Case:
        particles = torch.randn(rows, count, width, device=args.device)
        log_w = torch.randn(rows, count, device=args.device) / 2
        inputs = [particles, log_w, cases.log_weights("gaussian", rows, count, args.device)]
        return case(passes, label, inputs, jax_peers={"jax": in_jax} if cases.installed("blackjax") else {})

    for passes in cases.PASSES:
        for shape in SHAPES:
            label = " x ".join(map(str, shape))
            yield f"step {passes} {label}", partial(build, passes, label, *shape)


if __name__ == "__main__":
    arguments = harness.parser(__doc__).parse_args()
    harness.run(all_cases(arguments), arguments)
