"""All that one step of a filter asks of the model: to start, look ahead, propose and weigh.

The compiled filter traces these methods. They then branch on no value, and `t` may be a tensor.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Distribution, Normal

from particlerl.ops.checks import check_float
from particlerl.ops.gather import gather
from particlerl.smc.anatomy import factor_of, has_density, may_learn, unwrapped
from particlerl.smc.bounds import moving_bounds
from particlerl.smc.context import can_read, surely_finite, surely_none, tracing
from particlerl.smc.distributions import draw, feasible, log_prob, widened
from particlerl.smc.missing import Gap, Move, find_gap
from particlerl.smc.model import Habits, blame, broadcasts, call, checked, has, place
from particlerl.smc.score import held, refusal, score
from particlerl.smc.trees import map_leaves, map_tensors, named_leaves, rebuild, select, tensors, total
from particlerl.smc.watch import Watch

# Below this many particles, looking at each of a simulator's calls costs more than the kernels save.
_MANY = 2048
_LOST = (
    "a parameter acts through a draw that is not reparameterised, or a jump such as a comparison, a rounding "
    "or a remainder, where no gradient can follow. Return the Distribution or use rsample; or detach the "
    "tensor if it is not to be learned there. smc.if2 and smc.pmmh need no gradient"
)
_BOUND = (
    "a bound of the support moves with a parameter, which no particle's gradient sees. Use a density that "
    "fades to 0 at its bounds, or detach the bound. smc.if2 and smc.pmmh need no gradient"
)


class NoDensity(TypeError):
    """Given paths cannot be scored under this model."""


class Seen(NamedTuple):
    """An observation `[*batch, 1, *event]`, and its NaN if it may have any."""

    y: Any
    gap: Gap | None


UNSEEN = Seen(None, None)
"""Stands for no observation at all, so that the particles follow the model's own law."""


class Rules:
    """The work of a step for particles of leading shape `shape`, which is `(*batch, K)`.

    With `wide`, float32 particles become float64. `gradient` is that of `ParticleFilter`. With `traced`,
    no particle's work involves another's: the compiled filter differentiates only the survivors.
    """

    def __init__(
        self,
        model: Any,
        shape: tuple[int, ...],
        wide: bool = False,
        gradient: str = "score",
        habits: Habits | None = None,
        traced: bool = False,
    ) -> None:
        self.model, self.shape, self.wide = model, shape, wide
        self.pathwise = gradient not in ("score", "stop_gradient")
        self.habits = Habits() if habits is None else habits
        self.auxiliary = has(model, "look_ahead")
        self.early = getattr(model, "initial_time", 0) == -1
        self.traced = traced
        self.needs_eager = False
        """Whether a traced step has met a gradient that it does not carry: a guide's, or one to refuse."""
        self.live: Tensor | None = None
        """Log-weights, if some particles may be dead already."""
        self.recording = True
        """Whether a gradient may be at stake. That is worth a look at every operation of the model."""
        self.smooth = True
        """Whether all has been Gaussian, so that no derivative is infinite while the weights are finite."""

    def see(self, y: Any, missing: bool, anchor: Any = None) -> Seen:
        """Gives an observation `[*batch, *event]` its particle axis. `missing` says that it may hold NaN."""
        batch = self.shape[:-1]
        for leaf in tensors(y) if batch else ():
            if not broadcasts(leaf.shape[: len(batch)], batch):
                raise ValueError(
                    f"an observation has shape {list(leaf.shape)}, but must start with the filter's "
                    f"batch_shape {list(batch)}: add axes of size 1 to share it among filters"
                )
        y = map_tensors(lambda leaf: leaf.unsqueeze(len(batch)), y)
        return Seen(y, find_gap(y, len(batch), anchor) if missing and tensors(y) else None)

    def advance(self, t: Any, x: Any, seen: Seen) -> tuple[Any, Tensor]:
        """Proposes and weighs: the new particles and their log-increments. `x` is None at the first step."""
        before = self.start(seen.y) if x is None and self.early else Move(x)
        move = self.propose(t, before.particles, seen)
        return self.weigh(t, move.particles, seen, total([before.log_ratio, move.log_ratio]))

    def start(self, like: Any = None) -> Move:
        """Draws from `initial`, with no guide, on the device of `like`."""
        return _beside(self.propose(-1 if self.early else 0, None, UNSEEN), like)

    def look_ahead(self, t: Any, x: Any, seen: Seen) -> Tensor:
        """How much each particle is favoured by the coming observation."""
        gap = seen.gap
        # Its gradient would cancel against that of the correction.
        with torch.set_grad_enabled(self.pathwise and torch.is_grad_enabled()):
            shown = x if gap is None else gap.hide(x, ~gap.whole)
            favour = self.call("look_ahead", t, shown, self._hint(t, x, seen))
        check_float(place("look_ahead", t), favour)
        if favour.shape != self.shape:
            raise ValueError(
                f"{place('look_ahead', t)} must have shape {list(self.shape)}, not {list(favour.shape)}"
            )
        return favour if gap is None else favour.where(gap.whole, 0)

    def propose(self, t: Any, x: Any, seen: Seen) -> Move:
        """Draws x_t, from the guide where there is one and the observation is whole."""
        gap, method = seen.gap, "initial" if x is None else "transition"
        guide = "initial_proposal" if x is None else "proposal"
        guided = has(self.model, guide) and seen is not UNSEEN
        hint = self._hint(t, x, seen) if guided else None

        def move(x: Any) -> Move:
            priors, lost = self._watched(method, t, *self._given(x))
            if guided:
                shown = x if gap is None or x is None else gap.hide(x, ~gap.whole)
                guides = self.call(guide, t, *self._given(shown), hint)
                leaves = self._paired(guide, t, priors, guides, f"the state from model.{method}")
            else:
                leaves = [(path, prior, None) for path, prior in named_leaves(priors)]
            moves = [self._move(prior, q, gap, method, t, path) for path, prior, q in leaves]
            return Move(
                rebuild(priors, [each.particles for each in moves]),
                total([lost, *[each.log_ratio for each in moves]]),
                total([each.log_guide for each in moves]),
            )

        if x is None:
            return _beside(move(x), seen.y)
        return move(x) if gap is None else gap.move(move, x)

    def weigh(self, t: Any, x: Any, seen: Seen, log_ratio: Tensor | None = None) -> tuple[Any, Tensor]:
        """The particles, as `model.weigh` may have changed them, and `log_ratio` + their log-potentials."""
        gap = seen.gap
        if log_ratio is not None and not tracing():
            self.live = log_ratio.detach() if self.live is None else self.live + log_ratio.detach()
        shown = x if gap is None else gap.hide(x, gap.blind)
        if has(self.model, "weigh"):
            changed, terms = self._potential(t, shown, seen)
            if changed is not None:
                x = changed if gap is None else select(gap.blind, x, changed)
        elif self.traced or not torch.is_grad_enabled() or can_read(tensors(x)[0]):
            terms = self._likelihood(t, shown, seen)
        else:  # autograd cannot be watched here, so it is kept away from the particles that die
            with torch.no_grad():
                first = self._likelihood(t, shown, seen).expand(self.shape)
            terms = self._likelihood(t, without_dead(shown, first), seen).where(first > -math.inf, first)
        terms = terms if log_ratio is None else terms + log_ratio
        return x, terms if terms.shape == self.shape else terms.expand(self.shape)

    def log_potential(self, t: Any, x: Any, seen: Seen) -> Tensor:
        """log p(y | x), for particles that are given and must stay as they are."""
        if not has(self.model, "weigh"):
            return self._likelihood(t, x, seen).expand(self.shape)
        changed, terms = self._potential(t, x, seen)
        if changed is not None:
            raise NoDensity(f"{place('weigh', t)} changes the particles, so their paths have no density")
        return terms.expand(self.shape)

    def transition_density(self, t: Any, previous: Any) -> Callable[[Any], Tensor | float]:
        """x -> log p(x | previous). With `previous` None it is that of `initial`, where a constant adds 0."""
        method = "initial" if previous is None else "transition"
        watch = None if tracing() else Watch(False, False, False)
        with watch or nullcontext():
            priors = self.call(method, t, *self._given(previous))
        if watch is not None and watch.drew:
            raise NoDensity(f"{place(method, t)} makes draws of its own, so its paths have no density")
        for path, prior in named_leaves(priors):
            if previous is None and not isinstance(prior, Distribution):
                continue
            if not isinstance(prior, Distribution) or not has_density(prior):
                raise NoDensity(f"{place(method, t, path)} must return a Distribution that has a density")
            checked(prior, self.shape, method, t, path)

        def density(x: Any) -> Tensor | float:
            leaves = self._paired(method, t, priors, x, "the particles")
            terms = total([log_prob(p, value) for _, p, value in leaves if isinstance(p, Distribution)])
            return 0.0 if terms is None else terms

        return density

    def observe(self, t: Any, x: Any) -> Any:
        """Draws an observation for each particle."""
        observations = self.call("observation", t, x)
        leaves = [
            checked(leaf, self.shape, "observation", t, path) for path, leaf in named_leaves(observations)
        ]
        return rebuild(observations, [draw(leaf, self.shape, self.wide) for leaf in leaves])

    def call(self, method: str, t: Any, *args: Any) -> Any:
        """One of the model's methods, which is given `t` unless it is about the first state."""
        args = args if method.startswith("initial") else (t, *args)
        return call(self.model, method, t, args, self.wide, self.habits, self.live)

    def _given(self, x: Any) -> tuple[Any, ...]:
        return () if x is None else (x,)

    def _watch(self, method: str, t: Any) -> Watch | None:
        if is_compiling():
            return None
        gradients = self.recording and torch.is_grad_enabled()
        many = math.prod(self.shape) >= _MANY and not tracing()
        if gradients or (many and (t <= 1 or method in self.habits.drawing_counts)):
            return Watch(gradients, not self.pathwise, many)
        return None

    def _watched(self, method: str, t: Any, *args: Any) -> tuple[Any, Tensor | None]:
        """A method's result, and zeros that refuse the gradients that it has lost."""
        watch = self._watch(method, t)
        if watch is None:
            return self.call(method, t, *args), None
        with watch:
            result = self.call(method, t, *args)
        watch.returned(tensors(result))
        if watch.drew_counts:
            self.habits.drawing_counts.add(method)
        return result, self._refuse(watch.lost, _LOST, method, t)

    def _refuse(self, sources: list[Tensor], reason: str, *where: Any) -> Tensor | None:
        if sources and not self.traced:
            return refusal(sources, self.shape, f"{place(*where)}: {reason}")
        self.needs_eager |= bool(sources)
        return None

    def _refuse_bounds(self, distribution: Distribution, *where: Any) -> Tensor | None:
        if self.pathwise or not torch.is_grad_enabled():
            return None
        return self._refuse(moving_bounds(distribution), _BOUND, *where)

    def _paired(self, method: str, t: Any, tree: Any, other: Any, name: str) -> list[tuple[Any, ...]]:
        try:
            return named_leaves(tree, other)
        except ValueError as error:
            raise ValueError(f"{place(method, t)} differs in structure from {name}: {error}") from None

    def _move(self, prior: Any, guide: Any, gap: Gap | None, method: str, t: Any, path: str) -> Move:
        """One leaf of the state."""
        where = method, t, path
        shape = self.shape if method == "transition" else (*self.shape[:-1], 1)
        if not isinstance(prior, Distribution):
            if isinstance(guide, Distribution):
                raise TypeError(f"{place(*where)} must return a Distribution, since a proposal replaces it")
            self.smooth = False
            return Move(self._particles(prior, method == "initial", *where))
        checked(prior, shape, *where)
        self.smooth &= type(factor_of(prior)) is Normal
        if guide is None:
            return self._bootstrap(prior, self.wide, *where)
        name = "proposal" if method == "transition" else "initial_proposal"
        if checked(guide, shape, name, t, path).event_shape != prior.event_shape:
            raise ValueError(
                f"{place(name, t, path)} has event shape {list(guide.event_shape)}, "
                f"but the state {list(prior.event_shape)}"
            )
        if not has_density(prior):
            raise TypeError(f"{place(*where)} must have a density, since a proposal replaces it")
        guided = self._guided(prior, guide, *where)
        if gap is None:
            return guided
        plain = self._bootstrap(prior, self.wide, *where)
        assert guided.log_ratio is not None
        return Move(
            select(gap.whole, guided.particles, plain.particles),
            guided.log_ratio.where(gap.whole, 0 if plain.log_ratio is None else plain.log_ratio),
            None if guided.log_guide is None else guided.log_guide.where(gap.whole, 0),
        )

    def _bootstrap(self, prior: Any, wide: bool, *where: Any) -> Move:
        """A draw from the model's own law, which passes its gradient on by its score or along its path."""
        shape = self.shape
        if not torch.is_grad_enabled():
            return Move(draw(prior, shape, wide))
        source, transforms = unwrapped(prior)
        if transforms:
            x, log_ratio, _ = self._bootstrap(source, False, *where)
            for transform in transforms:
                x = transform(x)
            return Move(widened(x, wide), log_ratio)
        if prior.has_rsample:
            x = draw(prior, shape, wide)
            if self.pathwise or not x.requires_grad or not has_density(prior) or moving_bounds(prior):
                return Move(x)
            return Move(*held(prior, x, self.traced))
        if not has_density(prior):
            with (watch := self._watch(*where[:2])) or nullcontext():
                x = draw(prior, shape, wide)
            return Move(x, None if watch is None else self._refuse(watch.lost, _LOST, *where))
        x = draw(prior, shape, wide).detach()
        if not may_learn(prior):
            return Move(x)
        return Move(x, total([score(log_prob(prior, x)), self._refuse_bounds(prior, *where)]))

    def _guided(self, prior: Distribution, guide: Distribution, *where: Any) -> Move:
        along_path = self.pathwise and guide.has_rsample
        x = draw(guide, self.shape, self.wide)
        x = x if along_path else x.detach()
        log_p, log_q = log_prob(prior, x), log_prob(guide, x)
        self.smooth &= type(factor_of(guide)) is Normal
        # A draw that rounding has put outside the guide's own support counts as dead.
        log_ratio = (log_p - (log_q if along_path else log_q.detach())).where(log_q != -math.inf, -math.inf)
        if type(factor_of(prior)) is not Normal:
            outside = log_p == -math.inf
            if not surely_none(outside):  # the model is never shown a state that it rules out
                x = select(outside, feasible(prior, x).to(x.dtype), x)
        log_guide = log_q if log_q.requires_grad and not along_path else None
        self.needs_eager |= log_guide is not None
        return Move(x, total([log_ratio, self._refuse_bounds(prior, *where)]), log_guide)

    def _particles(self, leaf: Any, constant: bool, *where: Any) -> Any:
        """A leaf that the model gave as values, at its full shape. A `constant` has only its event's."""
        if isinstance(leaf, Number):
            leaf = torch.tensor(leaf, dtype=torch.float64 if self.wide and isinstance(leaf, float) else None)
        if not isinstance(leaf, Tensor):
            if not where[2] or hasattr(leaf, "__array__"):
                raise TypeError(
                    f"{place(*where)} must return a Distribution, a tensor or a pytree of them, "
                    f"not {type(leaf).__name__}"
                )
            return leaf
        shape, rank = self.shape, len(self.shape)
        leaf = widened(leaf, self.wide)
        if not leaf.ndim or (constant and (rank == 1 or leaf.shape[:rank] != (*shape[:-1], 1))):
            return leaf.expand(*shape, *leaf.shape).contiguous()
        if leaf.shape[:rank] == shape:
            return leaf
        if not broadcasts(leaf.shape[:rank], shape):
            raise ValueError(
                f"{place(*where)} must return particles of shape [{', '.join(map(str, shape))}, ...], "
                f"not {list(leaf.shape)}"
            )
        return leaf.expand(*shape, *leaf.shape[rank:]).contiguous()

    def _observations(self, t: Any, x: Any, y: Any) -> tuple[list[tuple[Any, ...]], Tensor | None]:
        """The path, the distribution and the value of each leaf of an observation."""
        rank = len(self.shape)
        distributions, lost = self._watched("observation", t, x)
        leaves = self._paired("observation", t, distributions, y, "the observation")
        for path, distribution, value in leaves:
            checked(distribution, self.shape, "observation", t, path)
            if not isinstance(value, Tensor):
                raise TypeError(
                    f"{place('observation', t, path)} needs a tensor to score, not {type(value).__name__}"
                )
            if distribution.event_shape != value.shape[rank:]:
                raise ValueError(
                    f"an observation has shape {list(value.shape[rank:])} after the filter's batch_shape "
                    f"{list(self.shape[:-1])}, but {place('observation', t, path)} has events "
                    f"{list(distribution.event_shape)}"
                )
        return leaves, lost

    def _likelihood(self, t: Any, x: Any, seen: Seen) -> Tensor:
        leaves, lost = self._observations(t, x, seen.y)
        terms = [lost]
        for path, distribution, value in leaves:
            self.smooth &= type(factor_of(distribution)) is Normal
            try:
                terms.append(log_prob(distribution, value, skip_nan=seen.gap is not None))
            except (ValueError, RuntimeError) as error:
                blame(error, place("observation", t, path))
                raise
            terms.append(self._refuse_bounds(distribution, "observation", t, path))
        result = total(terms)
        assert result is not None
        return result

    def _potential(self, t: Any, x: Any, seen: Seen) -> tuple[Any, Tensor]:
        """The result of `model.weigh`: new particles or None, and log-weights."""
        y, gap = seen
        self.smooth = False
        if gap is not None:
            if surely_none(~gap.blind):
                return None, torch.zeros(self.shape, device=gap.blind.device)
            y = select(gap.blind, _borrowed(y, gap), y)
        result, lost = self._watched("weigh", t, x, y)
        changed, terms = result if isinstance(result, tuple) and len(result) == 2 else (None, result)
        check_float(f"the log-weights of {place('weigh', t)}", terms)
        if terms.ndim and not broadcasts(terms.shape, self.shape):
            raise ValueError(
                f"{place('weigh', t)} must return log-weights {list(self.shape)}, not {list(terms.shape)}"
            )
        if changed is not None:
            leaves = [self._particles(leaf, False, "weigh", t, path) for path, leaf in named_leaves(changed)]
            changed = rebuild(changed, leaves)
        terms = terms if lost is None else terms + lost
        return changed, terms if gap is None else terms.where(~gap.blind, 0)

    def _hint(self, t: Any, x: Any, seen: Seen) -> Any:
        """The observation, with something possible in place of NaN, for the proposal and the look-ahead."""
        y, gap = seen
        if gap is None:
            return y
        if not has(self.model, "observation") or self.traced:
            return select(~gap.whole, _borrowed(y, gap), y)
        with torch.no_grad():
            one = Rules(self.model, (*self.shape[:-1], 1), self.wide, habits=self.habits)
            if gap.anchor is not None:
                x = gap.anchor
            else:
                first = gap.blind.new_zeros(one.shape, dtype=torch.int64)
                x = one.start(y).particles if x is None else gather(x, first)
            distributions = one.call("observation", t, x)
            self._paired("observation", t, distributions, y, "the observation")
            return map_leaves(lambda d, leaf: feasible(d, leaf).where(leaf.isnan(), leaf), distributions, y)


def without_dead(x: Any, log_weights: Tensor) -> Any:
    """`x`, with its filter's heaviest particle in place of each dead one, which may hold anything."""
    if surely_finite(log_weights) or not (can_read(log_weights) or torch.is_grad_enabled()):
        return x
    own = torch.arange(log_weights.shape[-1], device=log_weights.device)
    return gather(x, own.where(log_weights > -math.inf, log_weights.argmax(-1, keepdim=True)))


def _beside(move: Move, like: Any) -> Move:
    """Python's numbers in `initial` have no device, so the first particles take the observation's."""
    found = tensors(like)
    return move if not found or found[0].is_cpu else map_tensors(lambda leaf: leaf.to(found[0].device), move)


def _borrowed(y: Any, gap: Gap) -> Any:
    """Something to show the model in place of a missing observation: another filter's, or else zeros."""

    def leaf(values: Tensor) -> Tensor:
        if not tracing() and values.shape[: gap.whole.ndim] == gap.whole.shape and values.numel():
            rows = values.flatten(0, gap.whole.ndim - 1)
            values = rows[gap.whole.flatten().int().argmax(0, keepdim=True)][0].expand_as(values)
        return values.nan_to_num(0) if values.is_floating_point() else values

    return map_tensors(leaf, y)
