"""`resample` beside eager torch, torch.compile, JAX (BlackJAX) and `particles`, log-weights in."""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cases
import harness
import torch
from torch import Tensor

import particlerl as prl


def search(cdf: Tensor, probes: Tensor) -> Tensor:
    return torch.searchsorted(cdf, probes, right=True).clamp_(max=cdf.shape[-1] - 1)


def runs(ends: Tensor, num_samples: int) -> Tensor:
    """Ancestors from cumulative offspring, with no search."""
    marks = ends.new_zeros(len(ends), num_samples + 1)
    return marks.scatter_add_(1, ends[:, :-1], ends.new_ones(()).expand_as(ends))[:, :-1].cumsum(1)


def by_search(method: str, weights: Tensor, num_samples: int) -> Tensor:
    """The usual way to write each method in torch, for normalised weights `[B, K]`."""
    rows, like = len(weights), {"device": weights.device, "dtype": weights.dtype}
    if method == "multinomial_sorted":
        sums = torch.rand(rows, num_samples + 1, **like).neg_().log1p_().cumsum(1)
        return search(weights.cumsum(1), sums[:, :-1] / sums[:, -1:])
    uniforms = torch.rand(rows, 1 if method == "systematic" else num_samples, **like)
    if method == "multinomial":
        return search(weights.cumsum(1), uniforms)
    slots = torch.arange(num_samples, **like)
    if method != "residual":
        return search(weights.cumsum(1), (slots + uniforms) / num_samples)
    expected = weights * num_samples
    ends, remainders = expected.long().cumsum(1).clamp_(max=num_samples), expected.frac().cumsum(1)
    return runs(ends, num_samples).where(
        slots < ends[:, -1:], search(remainders, uniforms * remainders[:, -1:])
    )


def by_runs(method: str, weights: Tensor, num_samples: int) -> Tensor:
    """Systematic or stratified resampling in linear time."""
    positions = weights.cumsum(1) * num_samples
    uniforms = torch.rand(len(weights), 1 if method == "systematic" else num_samples, device=weights.device)
    if method == "stratified":
        uniforms = uniforms.gather(1, positions.long().clamp_(max=num_samples - 1))
    return runs((positions - uniforms).ceil_().long().clamp_(0, num_samples), num_samples)


def torch_peers(method: str, num_samples: int) -> dict[str, cases.Function]:
    def peer(scheme: Callable[[Tensor, int], Tensor]) -> cases.Function:
        return lambda log_w: (
            scheme(log_w.softmax(1, torch.promote_types(log_w.dtype, torch.float32)), num_samples),
        )

    peers = {"torch": peer(partial(by_search, method))}
    if method in ("systematic", "stratified"):
        peers["torch runs"] = peer(partial(by_runs, method))
    if method == "multinomial":
        peers["torch.multinomial"] = peer(partial(torch.multinomial, replacement=True))
    return peers


def jax_scheme(method: str) -> Callable[[Any], Any]:
    """Normalised weights `[B, K]` to ancestors. The key depends on the data, or XLA would draw only once."""
    import jax

    def independent(key: Any, weights: Any, count: int) -> Any:
        return jax.random.choice(key, count, (count,), p=weights)

    def strata(key: Any, weights: Any, count: int) -> Any:
        uniforms = jax.random.uniform(key, () if method == "systematic" else (count,))
        probes = (jax.numpy.arange(count) + uniforms) / count
        return jax.numpy.searchsorted(weights.cumsum(), probes, "right").clip(max=count - 1)

    if method == "multinomial":
        scheme = independent
    elif method in ("systematic", "stratified") and not cases.installed("blackjax"):
        scheme = strata
    else:
        from blackjax.smc import resampling

        scheme = getattr(resampling, method.removesuffix("_sorted"))

    def batched(weights: Any) -> Any:
        rows, count = weights.shape
        keys = jax.random.split(jax.random.key(weights[0, 0].view("int32")), rows)
        return jax.vmap(lambda key, row: scheme(key, row, count))(keys, weights)

    return batched


def jax_peer(method: str, log_w: Any) -> tuple[Any]:
    import jax

    return (jax_scheme(method)(jax.nn.softmax(log_w)),)


def particles_peer(method: str, log_w: Tensor) -> harness.Call:
    from particles import resampling

    names = {"multinomial": "multinomial_iid", "multinomial_sorted": "multinomial"}
    scheme, rows = getattr(resampling, names.get(method, method)), log_w.double().numpy()
    return lambda: ([scheme(resampling.exp_and_normalise(row)) for row in rows],)


def check_law(log_w: Tensor, method: str) -> Callable[[str, Any], None]:
    """The ancestors' distribution follows the weights; ours never pick a dead particle."""
    weights = log_w.detach().cpu().double().softmax(1)
    cdf = weights.cumsum(1)

    def check(name: str, results: Any) -> None:
        ancestors = cases.as_double(results[0]).long()
        num_samples = ancestors.shape[1]
        counts = torch.zeros_like(cdf).scatter_add_(
            1, ancestors, torch.ones(()).double().expand_as(ancestors)
        )
        noise = 1 / num_samples if method in ("systematic", "stratified") else 3.5 / math.sqrt(num_samples)
        gap = (counts.cumsum(1) / num_samples - cdf).abs().max()
        assert gap <= noise + (1e-5 if name == "ours" else 5e-2), f"the CDFs differ by {gap:.2g}"
        assert name != "ours" or (weights.gather(1, ancestors) > 0).all(), "a dead particle was chosen"

    return check


def case(method: str, label: str, log_w: Tensor, num_samples: int, **options: Any) -> harness.Case:
    return cases.op_case(
        method,
        label,
        lambda x: (prl.resample(x, num_samples, method=method),),
        torch_peers(method, num_samples),
        [log_w],
        draw=cases.seed_draw(log_w.device.type),
        check=check_law(log_w, method),
        **options,
    )


def all_cases(args: argparse.Namespace) -> Iterator[tuple[str, Callable[[], harness.Case]]]:
    def build(method: str, label: str, kind: str, rows: int, count: int) -> harness.Case:
        log_w = cases.log_weights(kind, rows, count, args.device)
        use_particles = cases.installed("particles") and log_w.is_cpu
        return case(
            method,
            label,
            log_w,
            count,
            with_compile=args.full,
            jax_peers={"jax": jax_peers[method]} if cases.installed("blackjax") else {},
            other_peers={"particles": particles_peer(method, log_w)} if use_particles else {},
        )

    jax_peers = {method: partial(jax_peer, method) for method in prl.METHODS}  # one compilation for all kinds
    for method in prl.METHODS:
        for rows, count in cases.SHAPES:
            for kind in cases.KINDS:
                if args.full or count < 10**7 or (method, kind) == ("systematic", "gaussian"):
                    label = f"{rows} x {count} {kind}"
                    yield f"{method} {label}", partial(build, method, label, kind, rows, count)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--full", action="store_true", help="add torch.compile, and 1e7 particles everywhere")
    parser.set_defaults(seconds=0.02)
    arguments = parser.parse_args()
    harness.run(all_cases(arguments), arguments)
