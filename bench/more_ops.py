"""Weighted statistics, in-place gathers, paths and conditional resampling, beside plain torch."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cases
import gather
import harness
import resample
import torch
from torch import Tensor

import particlerl as prl

SHAPES = [(9, 17, 3), (1, 1000, 1), (300, 1000, 3), (1, 10**6, 1), (30, 100, 500), (1, 20_000, 300)]
STEPS = 10


def mean(x: Tensor, log_w: Tensor) -> Tensor:
    return (log_w.softmax(1)[:, None] @ x)[:, 0]


def variance(x: Tensor, log_w: Tensor) -> Tensor:
    weights = log_w.softmax(1)[:, None]
    return (weights @ (x - weights @ x).square())[:, 0]


def median(x: Tensor, log_w: Tensor) -> Tensor:
    values, order = x.mT.sort()
    below = log_w.softmax(1)[:, None].expand_as(order).gather(2, order).cumsum(2) < 0.5
    return values.gather(2, below.sum(2, keepdim=True))[..., 0]


def paths(stored: Tensor, ancestors: Tensor) -> Tensor:
    lineage = [ancestors[-1]]
    for parents in reversed(ancestors[:-1]):
        lineage.append(parents.gather(1, lineage[-1]))
    return gather.by_select(stored.flatten(0, 1), torch.cat(lineage[::-1])).view_as(stored)


def conditional(log_w: Tensor) -> Tensor:
    ancestors = torch.multinomial(log_w.softmax(1), log_w.shape[1], replacement=True)
    ancestors[:, 0] = 0
    return ancestors


def case(op: str, passes: str, label: str, shape: tuple[int, int, int], device: str) -> harness.Case:
    x, log_w = torch.randn(shape, device=device), cases.log_weights("gaussian", *shape[:2], device)
    ancestors, options = prl.resample(log_w), dict[str, Any]()
    if op == "gather_":
        inputs = [x, prl.keep_survivors(ancestors)]
        ours, plain = prl.gather_, lambda x, ancestors: x.copy_(gather.by_select(x, ancestors))
    elif op == "trace_paths":
        ours, plain, inputs = prl.trace_paths, paths, [torch.stack([each] * STEPS) for each in (x, ancestors)]
    elif op == "conditional_resample":
        ours, plain, inputs = partial(prl.conditional_resample, method="multinomial"), conditional, [log_w]
        options["check"] = resample.check_law(log_w, "multinomial")
    elif op == "weighted_quantile":
        ours, plain, inputs = partial(prl.weighted_quantile, q=0.5), median, [x, log_w]
    else:
        ours, plain, inputs = getattr(prl, op), mean if op == "weighted_mean" else variance, [x, log_w]
    return cases.op_case(
        f"{op} {passes}",
        label,
        lambda *tensors: (ours(*tensors),),
        {"torch": lambda *tensors: (plain(*tensors),)},
        inputs,
        with_compile=False,
        wanted=() if passes == "forward" else (0, 1),
        **options,
    )


def all_cases(args: argparse.Namespace) -> Iterator[tuple[str, Callable[[], harness.Case]]]:
    moments = [(op, passes) for op in ("weighted_mean", "weighted_variance") for passes in cases.PASSES]
    others = [
        (op, "forward") for op in ("weighted_quantile", "gather_", "trace_paths", "conditional_resample")
    ]
    for op, passes in moments + others:
        for shape in SHAPES[:-1] if op in ("weighted_quantile", "trace_paths") else SHAPES:
            label = " x ".join(map(str, shape))
            yield f"{op} {passes} {label}", partial(case, op, passes, label, shape, args.device)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.set_defaults(seconds=0.02)
    arguments = parser.parse_args()
    harness.run(all_cases(arguments), arguments)
