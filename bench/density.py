"""The log-densities and `sample_proposal` beside eager torch, torch.compile and JAX."""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cases
import harness
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

import particlerl as prl

SHAPES = {
    "normal": [(16, 15, 256), (256, 64, 2), (64, 1024, 16), (1, 10**4, 1), (1, 10**6, 1), (1, 10**6, 4)],
    "bernoulli": [(16, 15, 64), (256, 64, 32), (16, 15, 7056), (80, 15, 7056)],
    "proposal": [(16, 15, 256), (256, 64, 8), (64, 1024, 32), (1, 10**6, 1)],
}
WANTED = {"normal": (1, 2), "bernoulli": (1,), "proposal": (0, 1, 2, 3)}


def normal(library: Any, value: Any, mean: Any, std: Any) -> tuple[Any, ...]:
    score = (value - mean) / std
    return (-0.5 * (score * score).sum(-1) - (library.log(std) + 0.5 * math.log(2 * math.pi)).sum(-1),)


def bernoulli(library: Any, value: Any, logits: Any) -> tuple[Any, ...]:
    magnitude = library.abs(logits)  # log compiles to faster code than log1p or softplus
    return (((value - 0.5) * logits - 0.5 * magnitude - library.log(1 + library.exp(-magnitude))).sum(-1),)


def cross_entropy(value: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
    return (-binary_cross_entropy_with_logits(logits, value.expand_as(logits), reduction="none").sum(-1),)


def proposal(library: Any, q_mean: Any, q_std: Any, p_mean: Any, p_std: Any, noise: Any) -> tuple[Any, ...]:
    sample = q_mean + q_std * noise
    score = (sample - p_mean) / p_std
    return sample, (0.5 * (noise * noise - score * score) + library.log(q_std / p_std)).sum(-1)


FORMULAS: dict[str, cases.Function] = {"normal": normal, "bernoulli": bernoulli, "proposal": proposal}
OURS: dict[str, cases.Function] = {
    "normal": lambda value, mean, std: (prl.normal_log_prob(value, mean, std, event_dims=1),),
    "bernoulli": lambda value, logits: (prl.bernoulli_log_prob(value, logits, event_dims=1),),
    "proposal": lambda a, b, c, d, noise: prl.sample_proposal(a, b, c, d, noise=noise),
}


def operands(kind: str, rows: int, count: int, width: int, device: str) -> list[Tensor]:
    """One observation for each row, against each particle's prediction; a proposal's noise is given."""
    full = rows, count, width
    tensors = {
        "normal": lambda: [torch.randn(rows, 1, width), torch.randn(full), torch.rand(width) + 0.5],
        "bernoulli": lambda: [torch.rand(rows, 1, width), 3 * torch.randn(full)],
        "proposal": lambda: [torch.rand(full) + 0.5 if i % 2 else torch.randn(full) for i in range(5)],
    }
    return [tensor.to(device) for tensor in tensors[kind]()]


def case(kind: str, passes: str, label: str, inputs: list[Tensor], **options: Any) -> harness.Case:
    peers = {"torch": lambda *tensors: FORMULAS[kind](torch, *tensors)}
    if kind == "bernoulli":
        peers["torch BCE"] = cross_entropy
    return cases.op_case(
        f"{kind} {passes}",
        label,
        OURS[kind],
        peers,
        inputs,
        wanted=() if passes == "forward" else WANTED[kind],
        differentiated=(0, 1) if kind == "proposal" else (0,),
        **options,
    )


def in_jax(kind: str, *arrays: Any) -> Any:
    import jax

    return FORMULAS[kind](jax.numpy, *arrays)


def all_cases(args: argparse.Namespace) -> Iterator[tuple[str, Callable[[], harness.Case]]]:
    def build(kind: str, passes: str, label: str, shape: tuple[int, int, int]) -> harness.Case:
        inputs = operands(kind, *shape, args.device)
        return case(kind, passes, label, inputs, jax_peers={"jax": partial(in_jax, kind)})

    for kind, shapes in SHAPES.items():
        for passes in cases.PASSES:
            for shape in shapes:
                label = " x ".join(map(str, shape))
                yield f"{kind} {passes} {label}", partial(build, kind, passes, label, shape)


if __name__ == "__main__":
    arguments = harness.parser(__doc__).parse_args()
    harness.run(all_cases(arguments), arguments)
