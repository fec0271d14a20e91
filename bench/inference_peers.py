"""The algorithms of `inference.py`, by hand in numba and JAX, and as called in `particles` and BlackJAX.

A state is x' = c + a x + s N(0, 1). A model maps its unconstrained point u to θ = (m0, s0, c, a, s, r), with
x_0 ~ N(m0, s0²), and scores y given x and r. The prior is Gaussian in u.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np

jit = functools.partial(numba.njit, fastmath=True, error_model="numpy")
CONSTANT = 0.5 * np.log(2 * np.pi)


def formulas(name: str, xp: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """u -> θ, and (y, x, r) -> log p(y | x) + log(r √2π), in NumPy's or JAX's functions."""
    if name == "nile":
        return (
            lambda u: (1100.0, 200.0, 0.0, 1.0, xp.exp(u[0]), xp.exp(u[1])),
            lambda y, x, r: -0.5 * ((y - x) / r) ** 2,
        )

    def volatility(u: Any) -> Any:
        a, s = 1 / (1 + xp.exp(-u[1])), xp.exp(u[2])
        return u[0], s / xp.sqrt(1 - a * a), u[0] * (1 - a), a, s, 1.0

    return volatility, lambda y, x, r: -0.5 * (y * y * xp.exp(-x) + x)


@jit(inline="always")
def reweigh(weights: Any, terms: Any) -> tuple[float, float]:
    """Multiplies and normalises in place. Returns the log of the sum, and the effective sample size."""
    top, total, squares = terms.max(), 0.0, 0.0
    for k in range(len(weights)):
        weights[k] *= np.exp(terms[k] - top)
        total += weights[k]
        squares += weights[k] ** 2
    weights *= 1 / total
    return top + np.log(total), total * total / squares


@jit(inline="always")
def choose(weights: Any, probes: Any, picks: Any) -> None:
    """The inverse CDF at sorted probes."""
    index, reached = 0, weights[0]
    for k in range(len(picks)):
        while reached < probes[k] and index < len(weights) - 1:
            index += 1
            reached += weights[index]
        picks[k] = index


@jit(inline="always")
def systematic(weights: Any, probes: Any, picks: Any, rng: Any) -> None:
    offset = rng.random()
    for k in range(len(probes)):
        probes[k] = (k + offset) / len(probes)
    choose(weights, probes, picks)
    weights[:] = 1 / len(weights)


@jit(inline="always")
def pick(terms: Any, rng: Any) -> int:
    cumulative = np.exp(terms - terms.max()).cumsum()
    return min(len(terms) - 1, np.searchsorted(cumulative, rng.random() * cumulative[-1]))


def in_numba(name: str, mean: np.ndarray, std: np.ndarray) -> SimpleNamespace:
    theta, score = map(jit(inline="always"), formulas(name, np))

    @jit
    def log_prior(u: Any) -> float:
        return -0.5 * (((u - mean) / std) ** 2).sum()

    @jit
    def advance(u: Any, y: Any, start: int, stop: int, x: Any, weights: Any, rng: Any) -> float:
        m0, s0, c, a, s, r = theta(u)
        count, total = len(x), -(stop - start) * (CONSTANT + np.log(r))
        terms, picks = np.empty(count), np.empty(count, np.int32)
        for t in range(start, stop):
            for k in range(count):
                terms[k] = rng.standard_normal()
            for k in range(count):
                x[k] = c + a * x[k] + s * terms[k] if t else m0 + s0 * terms[k]
                terms[k] = score(y[t], x[k], r)
            gain, ess = reweigh(weights, terms)
            total += gain
            if ess < count / 2:
                systematic(weights, terms, picks, rng)
                x[:] = x[picks]
        return total

    @jit
    def advance_all(points: Any, y: Any, start: int, stop: int, x: Any, weights: Any, rng: Any) -> Any:
        return np.array([advance(points[i], y, start, stop, x[i], weights[i], rng) for i in range(len(x))])

    @jit
    def pmmh(u: Any, root: Any, y: Any, count: int, length: int, rng: Any) -> Any:
        draws, height = np.empty((length, len(u))), -1e300
        for index in range(length):
            new = u + root @ rng.standard_normal(len(u))
            found = log_prior(new) + advance(
                new, y, 0, len(y), np.zeros(count), np.full(count, 1 / count), rng
            )
            if found + rng.standard_exponential() > height:
                u, height = new, found
            draws[index] = u
        return draws

    @jit
    def conditional(u: Any, y: Any, path: Any, pinned: bool, count: int, rng: Any) -> None:
        m0, s0, c, a, s, r = theta(u)
        x, parents = np.empty((len(y), count)), np.empty((len(y), count), np.int32)
        terms, weights, probes = np.empty(count), np.empty(count), np.empty(count)
        for t in range(len(y)):
            if t:
                weights[:], spacing = 1.0, 0.0
                reweigh(weights, terms)
                for k in range(count):
                    probes[k] = spacing = spacing + rng.standard_exponential()
                probes *= 1 / spacing
                choose(weights, probes, parents[t, 1:])
                for k in range(count):
                    terms[k] -= 0.5 * ((path[t] - c - a * x[t - 1, k]) / s) ** 2 * pinned
                parents[t, 0] = pick(terms, rng)
            for k in range(count):
                noise = rng.standard_normal()
                x[t, k] = c + a * x[t - 1, parents[t, k]] + s * noise if t else m0 + s0 * noise
            if pinned:
                x[t, 0] = path[t]
            for k in range(count):
                terms[k] = score(y[t], x[t, k], r)
        index = pick(terms, rng)
        for t in range(len(y) - 1, -1, -1):
            path[t], index = x[t, index], parents[t, index]

    @jit
    def log_joint(u: Any, y: Any, path: Any) -> float:
        m0, s0, c, a, s, r = theta(u)
        total = log_prior(u) - 0.5 * ((path[0] - m0) / s0) ** 2 - np.log(s0 / s) - len(y) * np.log(s * r)
        for t in range(1, len(y)):
            total += score(y[t], path[t], r) - 0.5 * ((path[t] - c - a * path[t - 1]) / s) ** 2
        return total + score(y[0], path[0], r)

    @jit
    def gibbs(u: Any, root: Any, y: Any, count: int, length: int, rng: Any) -> Any:
        draws, path = np.empty((length, len(u))), np.zeros(len(y))
        for index in range(length):
            conditional(u, y, path, index > 0, count, rng)
            noise = rng.standard_normal((32, len(u))) @ root.T
            cloud = u + noise - noise[0]
            draws[index] = u = cloud[pick(np.array([log_joint(each, y, path) for each in cloud]), rng)]
        return draws

    @jit
    def if2(u: Any, y: Any, count: int, length: int, rng: Any) -> Any:
        swarm, x = np.zeros((count, len(u))) + u, np.zeros(count)
        terms, picks = np.empty(count), np.empty(count, np.int32)
        for iteration in range(length):
            size, weights = 0.3 / len(y) ** 0.5 * 0.1 ** (iteration / (length - 1)), np.ones(count)
            for t in range(len(y)):
                for k in range(count):
                    for j in range(len(u)):
                        swarm[k, j] += size * rng.standard_normal()
                    m0, s0, c, a, s, r = theta(swarm[k])
                    x[k] = c + a * x[k] + s * rng.standard_normal() if t else m0 + s0 * rng.standard_normal()
                    terms[k] = score(y[t], x[k], r) - np.log(r)
                if reweigh(weights, terms)[1] < count / 2 or t == len(y) - 1:
                    systematic(weights, terms, picks, rng)
                    x, swarm = x[picks], swarm[picks]
        return swarm.sum(0) / count

    def smc2(y: np.ndarray, count: int, size: int, rng: Any) -> float:
        """The log evidence. Moves are independent Gaussian proposals, as many as `smc.smc2`'s rule asks."""

        def fresh(points: Any, stop: int) -> list[Any]:
            x, weights = np.zeros((size, count)), np.full((size, count), 1 / count)
            heights = advance_all(points, y, 0, stop, x, weights, rng)
            return [points, heights - 0.5 * (((points - mean) / std) ** 2).sum(-1), x, weights]

        cloud, outer, evidence = (
            fresh(rng.normal(mean, std, (size, len(mean))), 0),
            np.full(size, 1 / size),
            0,
        )
        for t in range(len(y)):
            gains = np.nan_to_num(advance_all(cloud[0], y, t, t + 1, *cloud[2:], rng), nan=-1e300)
            cloud[1] += gains
            outer *= np.exp(gains - gains.max())
            evidence, outer = evidence + gains.max() + np.log(outer.sum()), outer / outer.sum()
            if 1 / (outer @ outer) < size / 2:
                centre, root = outer @ cloud[0], np.linalg.cholesky(np.cov(cloud[0].T, aweights=outer))
                picks = np.empty(size, np.int32)
                systematic(outer, np.empty(size), picks, rng)
                cloud = [each[picks] for each in cloud]
                before = cloud[0].copy()
                for _ in range(12):
                    old, noise = (
                        np.linalg.solve(root, (cloud[0] - centre).T).T,
                        rng.normal(size=cloud[0].shape),
                    )
                    new = fresh(centre + noise @ root.T, t + 1)
                    taken = new[1] - cloud[1] + 0.5 * (noise**2 - old**2).sum(-1) > -rng.exponential(
                        size=size
                    )
                    for each, other in zip(cloud, new, strict=True):
                        each[taken] = other[taken]
                    if (((cloud[0] - before) ** 2).mean(0) >= 0.5 * (before.var(0) + cloud[0].var(0))).all():
                        break
        return evidence

    return SimpleNamespace(pmmh=pmmh, gibbs=gibbs, if2=if2, smc2=smc2)


def jax_pmmh(name: str, mean: Any, std: Any, y: Any, count: int, length: int) -> Callable[..., Any]:
    """(starts, root, seed) -> draws. It resamples at every step, since `vmap` would run both branches."""
    import jax
    import jax.numpy as jnp

    theta, score = formulas(name, jnp)

    def log_posterior(u: Any, key: Any) -> Any:
        m0, s0, c, a, s, r = theta(u)
        first, second = jax.random.split(key)
        noise, offsets = jax.random.normal(first, (len(y) + 1, count)), jax.random.uniform(second, (len(y),))

        def step(x: Any, given: Any) -> Any:
            terms = score(given[0], x, r)
            cumulative = jnp.exp(terms - terms.max()).cumsum()
            ends = jnp.ceil(cumulative * (count / cumulative[-1]) - given[2]).astype(int)
            picks = jnp.zeros(count, int).at[ends[:-1]].add(1, mode="drop").cumsum()
            return c + a * x[picks] + s * given[1], terms.max() + jnp.log(cumulative[-1] / r)

        gains = jax.lax.scan(step, m0 + s0 * noise[0], (y, noise[1:], offsets))[1]
        return gains.sum() - 0.5 * (((u - mean) / std) ** 2).sum()

    def chain(u: Any, root: Any, key: Any) -> Any:
        def step(carry: Any, key: Any) -> Any:
            keys = jax.random.split(key, 3)
            new = carry[0] + root @ jax.random.normal(keys[0], u.shape)
            height = log_posterior(new, keys[1])
            taken = height + jax.random.exponential(keys[2]) > carry[1]
            carry = jnp.where(taken, new, carry[0]), jnp.where(taken, height, carry[1])
            return carry, carry[0]

        return jax.lax.scan(step, (u, -jnp.inf), jax.random.split(key, length))[1]

    run = jax.jit(jax.vmap(chain, (0, None, 0)))
    return lambda starts, root, seed: np.asarray(
        run(starts, root, jax.random.split(jax.random.key(seed), len(starts)))
    )


def in_particles(name: str, mean: np.ndarray, std: np.ndarray, y: np.ndarray) -> SimpleNamespace:
    import particles
    from particles import distributions, mcmc, smc_samplers, state_space_models

    names, theta = [f"u{index}" for index in range(len(mean))], formulas(name, np)[0]
    prior = distributions.StructDist(
        {k: distributions.Normal(m, s) for k, m, s in zip(names, mean, std, strict=True)}
    )

    class Model(state_space_models.StateSpaceModel):
        def __init__(self, **u: float) -> None:
            self.m0, self.s0, self.c, self.a, self.s, self.r = theta([u[key] for key in names])

        def PX0(self) -> Any:
            return distributions.Normal(self.m0, self.s0)

        def PX(self, t: int, xp: Any) -> Any:
            return distributions.Normal(self.c + self.a * xp, self.s)

        def PY(self, t: int, xp: Any, x: Any) -> Any:
            return (
                distributions.Normal(x, self.r) if name == "nile" else distributions.Normal(0, np.exp(x / 2))
            )

    class PMMH(mcmc.PMMH):
        def compute_post(self) -> None:  # its own puts an array in an element, which NumPy 2.4 refuses
            run = self.alg_instance({key: self.prop.theta[0][key] for key in names})
            run.run()
            self.prop.lpost[:] = self.prior.logpdf(self.prop.theta) + run.logLt

    class Gibbs(mcmc.ParticleGibbs):
        def update_theta(self, theta: Any, x: Any) -> Any:  # the user's job there, so it is left out
            return theta

    def options(u: np.ndarray, count: int, length: int) -> dict[str, Any]:
        first = np.array([tuple(u)], prior.dtype)
        return {"ssm_cls": Model, "prior": prior, "data": y, "Nx": count, "niter": length, "theta0": first}

    def smc2(count: int, size: int) -> float:
        target = smc_samplers.SMC2(Model, prior, y, init_Nx=count, wastefree=False, len_chain=3)
        run = particles.SMC(fk=target, N=size)
        run.run()
        return run.logLt

    return SimpleNamespace(
        pmmh=lambda u, root, *sizes: PMMH(adaptive=False, rw_cov=root @ root.T, **options(u, *sizes)).run(),
        gibbs=lambda u, *sizes: Gibbs(backward_step=True, **options(u, *sizes)).run(),
        smc2=smc2,
    )


def blackjax_temper(
    signed: Any, std: Any, formula: str, count: int, kind: str, moves: int
) -> Callable[[int], tuple[float, np.ndarray]]:
    """seed -> the log evidence and the posterior mean of a logistic regression.

    Proposals are fitted to the particles. Negative `moves` are the length of waste-free chains.
    """
    import blackjax
    import jax
    import jax.numpy as jnp
    from blackjax.smc import resampling
    from blackjax.smc.waste_free import waste_free_smc

    def log_prior(w: Any) -> Any:
        return jax.scipy.stats.norm.logpdf(w, 0, std).sum()

    def log_likelihood(w: Any) -> Any:
        z = signed @ w
        return (jax.nn.log_sigmoid(z) if formula == "logsigmoid" else jnp.log(jax.nn.sigmoid(z))).sum()

    def move(key: Any, state: Any, log_density: Any, centre: Any, root: Any) -> Any:
        if kind == "walk":
            jump = blackjax.mcmc.random_walk.normal(2.38 / len(std) ** 0.5 * root)
            return blackjax.additive_step_random_walk.build_kernel()(key, state, log_density, jump)
        whitener = jnp.linalg.inv(root)
        return blackjax.irmh.build_kernel()(
            key,
            state,
            log_density,
            lambda key: centre + root @ jax.random.normal(key, centre.shape),
            lambda _, to: -0.5 * jnp.sum((whitener @ (to.position - centre)) ** 2),
        )

    @jax.jit
    def stage(key: Any, state: Any) -> Any:
        points = state.particles[resampling.systematic(key, state.weights, count)]
        fitted = {"centre": points.mean(0)[None], "root": jnp.linalg.cholesky(jnp.cov(points.T))[None]}
        strategy = {"update_strategy": waste_free_smc(count, -moves)} if moves < 0 else {}
        algorithm = blackjax.adaptive_tempered_smc(
            log_prior,
            log_likelihood,
            move,
            blackjax.irmh.init,
            fitted,
            resampling.systematic,
            0.5,
            num_mcmc_steps=moves if moves > 0 else None,
            **strategy,
        )
        state, info = algorithm.step(jax.random.fold_in(key, 1), state)
        return state, info.log_likelihood_increment

    def run(seed: int) -> tuple[float, np.ndarray]:
        key, evidence = jax.random.key(seed), 0.0
        state = blackjax.adaptive_tempered_smc.init(std * jax.random.normal(key, (count, len(std))))
        while state[2] < 1:
            state, gain = stage(key := jax.random.fold_in(key, 0), state)
            evidence += float(gain)
        return evidence, np.asarray(state.weights) @ np.asarray(state.particles)

    return run
