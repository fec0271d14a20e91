"""Torch's reductions, scans and linear algebra, unrolled along their axes."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from particlerl.smc.compiled.operations import sign
from particlerl.smc.compiled.pointwise import POINTWISE, Lowering, cast, truth
from particlerl.smc.compiled.tape import Array

Matrix = list[list[Any]]
"""Rows of entries, each of which is a number or an array over the batch."""


def _terms(x: Array, dim: Any = None) -> list[Array]:
    """The elements along the axes `dim`, which each keeps with size 1. The tracer drops them if asked to."""
    rank = len(x.shape)
    axes = range(rank) if dim in (None, [], ()) or not rank else {a % rank for a in np.atleast_1d(dim)}
    x.tape.unrolled(math.prod(x.shape[axis] for axis in axes))
    slices = [
        [slice(i, i + 1) for i in range(n)] if a in axes else [slice(None)] for a, n in enumerate(x.shape)
    ]
    return [x[index] for index in itertools.product(*slices)]


def _fold(name: str, empty: float = math.nan, convert: Callable[[Array], Array] = lambda x: x) -> Lowering:
    def lower(x: Array, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Array:
        terms = _terms(convert(cast(x, dtype)), dim)
        return reduce(lambda a, b: a.call(name, b), terms) if terms else x.tape.constant(empty)

    return lower


_sum, _amax = _fold("add", 0), _fold("maximum")


def _mean(x: Array, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Array:
    return _sum(x, dim) / len(_terms(x, dim))


def _variance(x: Array, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Array:
    centred = x - _mean(x, dim)
    return _sum(centred * centred, dim) / (len(_terms(x, dim)) - (1 if correction is None else correction))


def _best(beats: Callable[[Array, Array], Array]) -> Lowering:
    """The extreme and its first index. NaN beats everything."""

    def lower(x: Array, dim: Any = None, keepdim: bool = False) -> tuple[Array, Array]:
        best, *others = _terms(x, dim)
        index = x.tape.constant(np.zeros(best.shape))
        for position, other in enumerate(others, 1):
            wins = beats(other, best) | (other.call("ne", other) & best.equals(best))
            best, index = wins.where(other, best), wins.where(position, index)
        return best, index

    return lower


_max, _min = _best(operator.gt), _best(operator.lt)


def _shift(x: Array, dim: Any) -> Array:
    top = _amax(x, dim).call("detach")
    return abs(top).equals(math.inf).where(0, top)


def _logsumexp(x: Array, dim: Any, keepdim: bool = False) -> Array:
    shift = _shift(x, dim)
    return _sum((x - shift).call("exp"), dim).call("log") + shift


def _softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    weights = (x - _shift(x, dim)).call("exp")
    return weights / _sum(weights, dim)


def _log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    shifted = x - _shift(x, dim)
    return shifted - _sum(shifted.call("exp"), dim).call("log")


def _norm(
    x: Array, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Array | None:
    if ord == 2:
        squares = _sum(x * x, dim)
        return squares.equals(0).where(0, squares.call("sqrt"))  # as in torch, the gradient at 0 is 0
    if ord == math.inf:
        return _amax(abs(x), dim)
    return POINTWISE["pow"](_sum(POINTWISE["pow"](abs(x), float(ord)), dim), 1 / ord) if ord > 0 else None


def _scan(combine: Lowering) -> Lowering:
    def lower(x: Array, dim: int, dtype: Any = None) -> Array:
        return x.tape.stack(
            list(itertools.accumulate(cast(x, dtype).unbind(dim), combine)), dim if x.shape else 0
        )

    return lower


def _layer_norm(x: Array, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Any, ...]:
    axes = list(range(-len(shape), 0))
    scaled = (x - _mean(x, axes)) / (_variance(x, axes, 0) + eps).call("sqrt")
    return scaled * (1 if weight is None else weight) + (0 if bias is None else bias), None, None


def _bucketize(x: Array, boundaries: Array, out_int32: bool = False, right: bool = False) -> Any:
    return sum(~(x < bound) if right else ~(x <= bound) for bound in _terms(boundaries))


def _matmul(a: Array, b: Array) -> Any:
    return sum(x * y for x, y in zip(_terms(a, -1), _terms(b, -2), strict=True))


def _scaled_sum(product: Lowering) -> Lowering:
    return lambda x, a, b, beta=1, alpha=1: x * beta + product(a, b) * alpha


def _matvec(a: Array, b: Array) -> Any:
    return _matmul(a, b[:, None])[:, 0]


def _entries(x: Array) -> Matrix:
    return [row.unbind(-1) for row in x.unbind(-2)]


def _assemble(like: Array, entries: Matrix) -> Array:
    flat = like.tape.stack([entry for row in entries for entry in row], -1)
    return flat.moved(np.reshape, (*flat.shape[:-1], len(entries), -1))


def _transposed(x: Array) -> Array:
    return x.moved(np.swapaxes, -1, -2)


def _cholesky(x: Array, upper: bool = False, check_errors: bool = False) -> tuple[Array, Array]:
    a = _entries(_transposed(x) if upper else x)
    factor: Matrix = [[0] * len(a) for _ in a]
    failed: Any = 0
    for j in range(len(a)):
        for i in range(j, len(a)):
            rest = reduce(operator.sub, (factor[i][k] * factor[j][k] for k in range(j)), a[i][j])
            factor[i][j] = rest.call("sqrt") if i == j else rest / factor[j][j]
        failed = ~(factor[j][j] > 0) | failed
    result = _assemble(x, factor)
    return _transposed(result) if upper else result, failed


def _substitute(a: Matrix, b: Matrix, upper: bool, unit: bool = False) -> Matrix:
    solved: dict[int, list[Any]] = {}
    for i in range(len(a))[:: -1 if upper else 1]:
        rests = [
            reduce(operator.sub, (a[i][k] * row[c] for k, row in solved.items()), b[i][c])
            for c in range(len(b[i]))
        ]
        solved[i] = rests if unit else [rest / a[i][i] for rest in rests]
    return [solved[i] for i in range(len(a))]


def _rows(b: Array) -> Matrix:
    """`b` as one column of whole rows. Its columns may be the particles, and are not to be unrolled."""
    return [[row] for row in _terms(b, -2)]


def _wide_entries(a: Array) -> Matrix:
    """Entries that broadcast against `_rows`."""
    return [_terms(row, -1) for row in _terms(a, -2)]


def _join_rows(like: Array, rows: Matrix) -> Array:
    return like.tape.stack([row[0] for row in rows], -2)[..., 0, :, :]


def _solve_triangular(
    a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    if not left:
        return _transposed(_solve_triangular(_transposed(a), _transposed(b), not upper, True, unitriangular))
    return _join_rows(a, _substitute(_wide_entries(a), _rows(b), upper, unitriangular))


def _cholesky_solve(b: Array, factor: Array, upper: bool = False) -> Array:
    lower = _transposed(factor) if upper else factor
    return _solve_triangular(_transposed(lower), _solve_triangular(lower, b, False), True)


def _identity(like: Array) -> Array:
    return like.tape.constant(np.eye(like.shape[-1]))


def _eliminate(rows: Matrix) -> tuple[Matrix, Any]:
    """Gaussian elimination with partial pivoting: the upper triangular rows, and the sign of their order."""
    parity: Any = 1
    for j in range(len(rows)):
        for i in range(j + 1, len(rows)):
            swaps = abs(rows[i][j]) > abs(rows[j][j])
            pairs = list(zip(rows[j], rows[i], strict=True))
            rows[j], rows[i] = [swaps.where(b, a) for a, b in pairs], [swaps.where(a, b) for a, b in pairs]
            parity = swaps.where(-parity, parity)
        for i in range(j + 1, len(rows)):
            ratio = rows[j][j].equals(0).where(0, rows[i][j] / rows[j][j])
            rows[i] = [entry - ratio * pivot for entry, pivot in zip(rows[i], rows[j], strict=True)]
    return rows, parity


def _solve(a: Array, b: Array, left: bool = True, check_errors: bool = False) -> tuple[Any, ...]:
    is_vector = len(b.shape) == 1 or b.shape == a.shape[:-1]
    a, b = (a, b[..., None] if is_vector else b) if left else (_transposed(a), _transposed(b))
    rows, _ = _eliminate([own + right for own, right in zip(_wide_entries(a), _rows(b), strict=True)])
    result = _join_rows(a, _substitute(rows, [row[-1:] for row in rows], True))
    singular = reduce(operator.or_, (row[i].equals(0) for i, row in enumerate(rows)))
    return result[..., 0] if is_vector else result if left else _transposed(result), None, None, singular


def _inverse(a: Array, check_errors: bool = False) -> tuple[Any, ...]:
    return _solve(a, _identity(a).moved(np.broadcast_to, a.shape))[::3]


def _determinant(a: Array) -> tuple[Any, ...]:
    rows, parity = _eliminate(_entries(a))
    return math.prod(row[i] for i, row in enumerate(rows)) * parity, None, None


def _log_determinant(a: Array) -> tuple[Any, ...]:
    rows, parity = _eliminate(_entries(a))
    pivots = [row[i] for i, row in enumerate(rows)]
    return math.prod(map(sign, pivots)) * parity, sum(abs(pivot).call("log") for pivot in pivots), None, None


def _cross(a: Array, b: Array, dim: int = -1) -> Array:
    def rolled(x: Array, shift: int) -> Array:
        return x.moved(np.roll, -shift, dim)

    return rolled(a, 1) * rolled(b, 2) - rolled(a, 2) * rolled(b, 1)


REDUCTIONS: dict[str, Any] = {
    "sum": _sum,
    "nansum": _fold("add", 0, lambda x: x.equals(x).where(x, 0)),
    "prod": _fold("mul", 1),
    "amax": _amax,
    "amin": _fold("minimum"),
    "all": _fold("and", 1, truth),
    "any": _fold("or", 0, truth),
    "count_nonzero": _fold("add", 0, truth),
    "mean": _mean,
    "var": _variance,
    "std": lambda *args, **kwargs: _variance(*args, **kwargs).call("sqrt"),
    "max": lambda x, *args: _max(x, *args) if args else _amax(x),
    "min": lambda x, *args: _min(x, *args) if args else _fold("minimum")(x),
    "argmax": lambda *args: _max(*args)[1],
    "argmin": lambda *args: _min(*args)[1],
    "logsumexp": _logsumexp,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "linalg_vector_norm": _norm,
    "cumsum": _scan(operator.add),
    "cumprod": _scan(operator.mul),
    "logcumsumexp": _scan(POINTWISE["logaddexp"]),
    "native_layer_norm": _layer_norm,
    "bucketize": _bucketize,
    "dot": lambda a, b: _sum(a * b),
    "mv": _matvec,
    "mm": _matmul,
    "bmm": _matmul,
    "addmv": _scaled_sum(_matvec),
    "addmm": _scaled_sum(_matmul),
    "baddbmm": _scaled_sum(_matmul),
    "trace": lambda x: _sum(x.moved(np.diagonal)),
    "linalg_cross": _cross,
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": lambda factor, upper=False: _cholesky_solve(_identity(factor), factor, upper),
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": _inverse,
    "_linalg_det": _determinant,
    "_linalg_slogdet": _log_determinant,
}
