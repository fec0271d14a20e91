"""Every op beside plain torch, on shapes, dtypes and layouts that lie off the tuned path."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import cases
import density
import gather
import harness
import normalize
import resample
import step
import torch
from torch import Tensor

import particlerl as prl


class Input(NamedTuple):
    rows: int
    count: int
    dtype: torch.dtype = torch.float32
    transposed: bool = False

    def __str__(self) -> str:
        dtype = "" if self.dtype is torch.float32 else f" {self.dtype}".replace("torch.", "")
        return f"{self.rows} x {self.count}{dtype}{' transposed' if self.transposed else ''}"

    def convert(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.dtype)
        swap = self.transposed and tensor.ndim > 1
        return tensor.transpose(0, 1).contiguous().transpose(0, 1) if swap else tensor


INPUTS = [
    *[Input(rows, count) for count in (1, 3, 17) for rows in (1, 100_000)],
    *[Input(rows, count) for rows, count in ((1, 1000), (100, 1000), (1, 100_003))],
    *[
        Input(rows, count, dtype)
        for dtype in (torch.float64, torch.bfloat16)
        for rows, count in ((9, 17), (300, 1000))
    ],
    *[Input(rows, count, transposed=True) for rows, count in ((9, 17), (300, 1000))],
]
WIDTH = 3


def all_cases(args: argparse.Namespace) -> Iterator[tuple[str, Callable[[], harness.Case]]]:
    def log_w(given: Input) -> Tensor:
        return given.convert(cases.log_weights("gaussian", given.rows, given.count, args.device))

    def particles(given: Input) -> Tensor:
        return given.convert(torch.randn(given.rows, given.count, WIDTH, device=args.device))

    def resampling(method: str, label: str, given: Input, num_samples: int) -> harness.Case:
        return resample.case(method, label, log_w(given), num_samples, with_compile=False)

    def other(op: str, passes: str, label: str, given: Input, leaves: int = 1) -> harness.Case:
        if op == "normalize":
            build = partial(normalize.case, passes, label, log_w(given))
        elif op == "step":
            build = partial(step.case, passes, label, [particles(given), log_w(given), log_w(given)])
        elif op == "gather":
            ancestors = prl.resample(log_w(given), method="multinomial")
            build = partial(gather.case, passes, label, [particles(given) for _ in range(leaves)], ancestors)
        else:
            operands = density.operands(op, given.rows, given.count, WIDTH, args.device)
            build = partial(density.case, op, passes, label, [given.convert(x) for x in operands])
        return build(with_compile=False)

    for method in prl.METHODS:
        uneven = [
            (Input(1, 10**6), 10),
            (Input(1, 10), 10**6),
            (Input(64, 50_000), 1),
            (Input(64, 100), 10**4),
        ]
        for given, num_samples in [*[(given, given.count) for given in INPUTS], *uneven]:
            label = f"{given}" if num_samples == given.count else f"{given} to {num_samples}"
            yield f"{method} {label}", partial(resampling, method, label, given, num_samples)
    for passes in cases.PASSES:
        for op in "normalize", "step", "gather", *density.SHAPES:
            for given in INPUTS:
                yield f"{op} {passes} {given}", partial(other, op, passes, str(given), given)
        for given in Input(9, 17), Input(30, 1000):
            label = f"{given}, 50 leaves"
            yield f"gather {passes} {label}", partial(other, "gather", passes, label, given, 50)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.set_defaults(seconds=0.015)
    arguments = parser.parse_args()
    harness.run(all_cases(arguments), arguments)
