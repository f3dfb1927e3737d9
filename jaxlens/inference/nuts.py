"""NumPyro's No-U-Turn sampler for any likelihood, bounded by the prior and checked."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from tqdm.auto import tqdm

from jaxlens._arrays import Values, as_floating, require, whole_number
from jaxlens.inference.prior import Prior, bound, from_quantiles, log_stretch, unbound
from jaxlens.inference.quasi_random import unit_cube
from jaxlens.inference.sampling import ConvergenceWarning, in_threads, prior_extent
from jaxlens.networks.data import host_rng

#: Transitions in the one compiled program, which serves warm-up and any number of draws.
_BLOCK = 25
_MOST_DIVERGENT = 0.01


class Chains(eqx.Module):
    """Markov chains after their warm-up, and their diagnostics.

    Leading axes are those of the observations. R-hat and the effective sample size are those
    of "Rank-normalization, folding, and localization", arXiv:1903.08008.

    Attributes:
        samples: Shape (..., chain, draw, parameter).
        r_hat: The larger of the rank-normalised and folded split R-hat, (..., parameter).
        ess: The bulk effective sample size of all the chains together, (..., parameter).
        divergences: The number of divergent transitions among the draws, (...).
        converged: Whether all three passed their checks, (...).
    """

    samples: np.ndarray
    r_hat: np.ndarray
    ess: np.ndarray
    divergences: np.ndarray
    converged: np.ndarray

    @property
    def pooled(self) -> np.ndarray:
        """The chains end to end, (..., sample, parameter)."""
        return self.samples.reshape(*self.samples.shape[:-3], -1, self.samples.shape[-1])


def sample_nuts(
    key: Array,
    log_likelihood: Callable,
    prior: Any,
    n: int | np.integer,
    *,
    context: Any = None,
    x_observed: Values | None = None,
    start: Values | None = None,
    chains: int = 4,
    warmup: int = 200,
    target_acceptance: float = 0.8,
    max_tree_depth: int = 8,
    vectorise: bool = True,
    max_r_hat: float = 1.05,
    min_ess: float | int = 100,
    progress: bool | str = False,
) -> Chains:
    """Sample a posterior with "The No-U-Turn Sampler", arXiv:1111.4246.

    Bounded parameters are stretched over the whole line, so no draw leaves the prior. Each
    chain climbs from its own point of the prior to a mode, and the curvature at the best mode
    sets a dense mass matrix. The warm-up refines it from all the chains together. Chains
    seldom cross between separate modes: those that find different ones fail the R-hat check.
    This drives compiled programs from the host, so it cannot itself be traced.

    Args:
        key: Decides the starting points and the draws.
        log_likelihood: `log_likelihood(theta, context)`, a differentiable scalar for one
            vector of parameters. NaN counts as impossible. Later calls with the same
            function object and shapes compile nothing.
        prior: A NumPyro distribution, or a list of them; see `Prior.from_numpyro`.
        n: Draws from each chain.
        context: A pytree handed to `log_likelihood`, such as data and plans.
        x_observed: Observations of shape (..., feature), each sampled on its own. One of
            them is then the third argument of `log_likelihood`.
        start: Rough posterior samples, (..., sample, parameter), at least as many as the
            chains and more than the parameters. They replace the climb.
        chains: The number of chains for each observation, at least 2.
        warmup: Discarded transitions of each chain, rounded up to a multiple of 25.
        target_acceptance: Raise it towards 1 if there are divergences.
        max_tree_depth: A transition takes fewer than 2 to this power gradients.
        vectorise: Whether to `vmap` the chains, which then wait for the longest trajectory.
            For a likelihood that takes milliseconds on a CPU, False is faster.
        max_r_hat: The largest R-hat that passes.
        min_ess: The smallest effective sample size that passes.
        progress: Whether to show a progress bar, or its label.

    Warns:
        ConvergenceWarning: R-hat or the effective sample size fails for any parameter, or more
            than 1% of the draws diverged. `Chains.converged` says for which observations.
    """
    prior, n = Prior.from_numpyro(prior), whole_number("n", n, 4)
    chains, warmup = whole_number("chains", chains, 2), whole_number("warmup", warmup)
    max_tree_depth = whole_number("max_tree_depth", max_tree_depth)
    require(0 < target_acceptance < 1, "target_acceptance must lie between 0 and 1")
    batch, observations = _observations(x_observed)
    starts = None if start is None else _stretched_starts(start, prior, batch, chains)
    context, seed = jax.device_put(context), int(host_rng(key).integers(2**63))
    blocks = math.ceil(warmup / _BLOCK), math.ceil(n / _BLOCK)

    def run(index: int) -> tuple[np.ndarray, int]:
        rng, arguments = np.random.default_rng([seed, index]), (context, *observations[index])

        def potential(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            point = as_floating("theta", point)
            return jax.device_get(_potential(log_likelihood, prior, arguments, point))

        def advance(walkers: _Walkers, covariance: np.ndarray, gain: float) -> tuple:
            tuning = as_floating("covariance", covariance), gain, float(target_acceptance)
            static = log_likelihood, max_tree_depth, vectorise
            result = _advance(*static, prior, arguments, walkers, *tuning, rng.integers(2**31))
            result = jax.device_get(result)
            bar.update(_BLOCK)
            return result

        if starts is None:
            points, covariance = _laplace(rng, potential, prior, chains)
        else:
            points, covariance = starts[index][:chains], _covariance(starts[index])
        energy, gradient = map(np.array, zip(*map(potential, points), strict=True))
        require(
            np.isfinite(energy + gradient.sum(axis=1)),
            "log_likelihood or its gradient is not finite where the chains start",
        )
        walkers = _Walkers(points.astype(energy.dtype), energy, gradient, -np.ones_like(energy[0]))
        walkers, covariance = _warm_up(advance, walkers, covariance, blocks[0])
        pieces = []
        for _ in range(blocks[1]):
            walkers, _, *piece = advance(walkers, covariance, 0.0)
            pieces.append(piece)
        theta, diverged = (np.concatenate(part)[:n] for part in zip(*pieces, strict=True))
        return theta.swapaxes(0, 1), int(diverged.sum())

    label = progress if isinstance(progress, str) else "NUTS"
    total = len(observations) * sum(blocks) * _BLOCK
    with tqdm(total=total, desc=label, unit="draw", disable=not progress) as bar:
        results = [run(0), *in_threads(run, range(1, len(observations)))]
    samples, divergences = map(np.array, zip(*results, strict=True))
    return _checked(samples, divergences, batch, max_r_hat, min_ess)


def require_reach(chains: Chains, samples: np.ndarray) -> Chains:
    """Fail the chains whose range leaves out many independent `(..., sample, parameter)`."""
    low, high = (end(chains.pooled, axis=-2, keepdims=True) for end in (np.min, np.max))
    # Chains of n effective draws leave 2 / n of each parameter outside their range anyway.
    allowed = 0.05 + (2 / chains.ess).sum(axis=-1)
    missed = ((samples < low) | (samples > high)).any(axis=-1).mean(axis=-1) > allowed
    if np.any(missed & chains.converged):
        message = "NUTS missed a part of the posterior, such as a separate mode: use sample"
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
    return dataclasses.replace(chains, converged=np.asarray(chains.converged & ~missed))


def _observations(x_observed: Values | None) -> tuple[tuple[int, ...], list[tuple]]:
    """The batch shape, and the last arguments of the likelihood for each of its entries."""
    if x_observed is None:
        return (), [()]
    x = np.atleast_1d(as_floating("x_observed", x_observed))
    require(x.size > 0 and np.isfinite(x), "x_observed is empty, or holds NaN or infinite values")
    return x.shape[:-1], [(row,) for row in x.reshape(-1, x.shape[-1])]


def _stretched_starts(start: Values, prior: Prior, batch: tuple, chains: int) -> np.ndarray:
    theta, least = np.asarray(prior.as_parameters(start)), max(chains, prior.dimensions + 1)
    if theta.ndim < 2 or theta.shape[:-2] != batch or theta.shape[-2] < least:
        raise ValueError(
            f"start must have shape (..., sample, parameter), with leading axes {batch} and at "
            f"least {least} samples, not {theta.shape}"
        )
    rows = theta.reshape(-1, *theta.shape[-2:])
    require(
        np.isfinite(np.array([prior.log_prob(row) for row in rows])), "start lies outside the prior"
    )
    return np.array([unbound(prior, row) for row in rows], float)


def _covariance(points: np.ndarray) -> np.ndarray:
    """Of points of shape (..., parameter), kept positive definite in float32."""
    covariance = np.atleast_2d(np.cov(points.reshape(-1, points.shape[-1]).T))
    return covariance + np.diag(1e-5 * np.diag(covariance) + 1e-30)


def _laplace(
    rng: np.random.Generator, potential: Callable, prior: Prior, chains: int
) -> tuple[np.ndarray, np.ndarray]:
    """A point near a mode for each chain, and the inverse curvature at the best mode."""
    from scipy.optimize import minimize

    centre, root = (np.asarray(a, float) for a in prior_extent(prior))

    def objective(white: np.ndarray) -> tuple[float, np.ndarray]:
        energy, gradient = potential(centre + root @ white)
        if not np.isfinite(energy + gradient.sum()):
            return np.inf, np.zeros_like(white)
        return float(energy), gradient @ root

    theta = from_quantiles(prior, unit_cube(rng, 8 * chains, prior.dimensions))
    draws = np.linalg.solve(root, (np.asarray(unbound(prior, theta)) - centre).T).T
    best = np.argsort([objective(draw)[0] for draw in draws])[:chains]
    options = {"gtol": 0.05, "maxiter": 50 + 10 * prior.dimensions}
    climbs = [minimize(objective, draws[k], jac=True, method="BFGS", options=options) for k in best]
    top = min(climbs, key=lambda climb: climb.fun)

    # Differences over the posterior's own width are immune to rounding. Two passes find it.
    variances, axes = np.linalg.eigh(top.hess_inv)
    axes = axes * np.sqrt(np.clip(variances, 1e-12, 1))
    for _ in range(2):
        slopes = [objective(top.x + a / 2)[1] - objective(top.x - a / 2)[1] for a in axes.T]
        curvature = np.array(slopes) @ axes
        curvatures, turn = np.linalg.eigh((curvature + curvature.T) / 2)
        turn_back, widths, _ = np.linalg.svd(axes @ turn / np.sqrt(abs(curvatures) + 1e-4))
        axes = turn_back * np.minimum(widths, 1)

    points = []
    for climb in climbs:
        # A mode that holds no mass would only trap its chain.
        mode = climb if climb.fun < top.fun + 10 else top
        point = mode.x + axes @ rng.normal(size=len(axes))
        is_typical = objective(point)[0] < mode.fun + 10 + 2 * len(axes)
        points.append(centre + root @ (point if is_typical else mode.x))
    return np.array(points), root @ axes @ axes.T @ root.T


class _Walkers(NamedTuple):
    """The state of each chain, and the logarithm of the step size that they share."""

    point: Any
    energy: Any
    gradient: Any
    log_step: Any


def _warm_up(
    advance: Callable, walkers: _Walkers, covariance: np.ndarray, blocks: int
) -> tuple[_Walkers, np.ndarray]:
    """Tune the step size, and in all but the last quarter of the time the mass matrix."""
    first, visited = covariance, []
    for block in range(blocks):
        settling = block - (blocks - max(blocks // 4, 1))
        gain = 1.0 if settling < 0 else 0.3 / (1 + settling)
        walkers, points, *_ = advance(walkers, covariance, gain)
        visited.append(points)
        if settling < 0:
            recent = np.concatenate(visited[(len(visited) + 1) // 3 :]).astype(float)
            # Each chain is centred on itself, in case they sit in different modes.
            seen = _covariance(recent - recent.mean(axis=0))
            trust = 1 / (1 + 5 * len(first) ** 2 / recent.size)
            covariance = trust * seen + (1 - trust) * covariance
    return walkers, covariance


def _log_target(log_likelihood: Callable, prior: Prior, stretched: Array, *arguments: Any) -> Array:
    """Likelihood times prior, as a density of the stretched parameters; NaN becomes -inf."""
    theta = bound(prior, stretched)
    value = log_likelihood(theta, *arguments)
    if jnp.shape(value) != theta.shape[:-1]:
        raise ValueError(f"log_likelihood must return a scalar, not shape {jnp.shape(value)}")
    value = value + prior.log_prob(theta) - log_stretch(prior, stretched)
    return jnp.where(jnp.isnan(value), -jnp.inf, value).astype(stretched.dtype)


@partial(jax.jit, static_argnums=0)
def _potential(log_likelihood: Callable, prior: Prior, arguments: tuple, point: Array) -> tuple:
    return jax.value_and_grad(lambda z: -_log_target(log_likelihood, prior, z, *arguments))(point)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _advance(
    log_likelihood: Callable,
    max_tree_depth: int,
    vectorise: bool,
    prior: Prior,
    arguments: tuple,
    walkers: _Walkers,
    covariance: Array,
    gain: Array,
    target_acceptance: Array,
    seed: Array,
) -> tuple[_Walkers, Array, Array, Array]:
    """One block of transitions: the last state, and each point, parameter and divergence."""
    from numpyro.infer.util import ParamInfo

    def potential(z: Array) -> Array:
        return -_log_target(log_likelihood, prior, z, *arguments)

    def step(walkers: _Walkers, keys: Array) -> tuple[_Walkers, Any]:
        def transition(chain: tuple) -> tuple:
            start = potential, ParamInfo(*chain[1:]), chain[0], walkers.log_step, max_tree_depth
            state = nuts_transition(*start, inverse_mass_matrix=covariance, dense_mass=True)
            return state.z, state.potential_energy, state.z_grad, state.accept_prob, state.diverging

        each = jax.vmap(transition) if vectorise else partial(jax.lax.map, transition)
        *chains, acceptance, diverged = each((keys, *walkers[:3]))
        log_step = walkers.log_step + gain * (acceptance.mean() - target_acceptance)
        return _Walkers(*chains, log_step), (chains[0], diverged)  # type: ignore[call-arg]

    keys = jax.random.split(jax.random.key(seed), (_BLOCK, len(walkers.point)))
    walkers, path = jax.lax.scan(step, walkers, keys)
    points, diverged = path
    return walkers, points, bound(prior, points), diverged


def nuts_transition(
    potential: Any, point: Any, key: Array, log_step: Any, max_tree_depth: int, **mass: Any
) -> Any:
    """NumPyro's state after one transition, with nothing adapted."""
    from numpyro.infer.hmc import hmc

    begin, move = hmc(potential, algo="NUTS")
    state = begin(
        point,
        num_warmup=0,
        step_size=jnp.exp(log_step),
        adapt_step_size=False,
        adapt_mass_matrix=False,
        trajectory_length=None,
        max_tree_depth=max_tree_depth,
        rng_key=key,
        **mass,
    )
    return move(state)


def _diagnose(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R-hat and the effective sample size of samples of shape (chain, draw, parameter)."""
    from numpyro.diagnostics import effective_sample_size, gelman_rubin
    from scipy.special import ndtri
    from scipy.stats import rankdata

    half = samples.shape[1] // 2
    halves = np.concatenate([samples[:, :half], samples[:, -half:]]).astype(float)
    rows = halves.reshape(-1, samples.shape[-1])
    bulk, folded = (
        ndtri((rankdata(values, axis=0) - 3 / 8) / (len(rows) + 1 / 4)).reshape(halves.shape)
        for values in (rows, abs(rows - np.median(rows, axis=0)))
    )
    with np.errstate(invalid="ignore", divide="ignore"):
        # Antithetic chains can make the estimated correlation time tiny, or negative.
        time = np.maximum(len(rows) / effective_sample_size(bulk), 1 / np.log10(len(rows)))
        return np.maximum(gelman_rubin(bulk), gelman_rubin(folded)), len(rows) / time


def _checked(
    samples: np.ndarray, divergences: np.ndarray, batch: tuple, max_r_hat: float, min_ess: Any
) -> Chains:
    r_hat, ess = map(np.array, zip(*map(_diagnose, samples), strict=True))
    converged = np.all((r_hat <= max_r_hat) & (ess >= min_ess), axis=1)
    converged &= divergences <= _MOST_DIVERGENT * math.prod(samples.shape[1:3])
    if not converged.all():
        warnings.warn(
            f"NUTS has not converged for {np.sum(~converged)} of {len(samples)} observations: "
            f"R-hat reaches {r_hat.max():.3f} (limit {max_r_hat}), the effective sample size "
            f"falls to {ess.min():.0f} (limit {min_ess}), and up to {divergences.max()} draws "
            "diverged. Raise n, warmup or target_acceptance, and look for separate modes",
            ConvergenceWarning,
            stacklevel=3,
        )
    fields = samples, r_hat, ess, divergences, converged
    return Chains(*(field.reshape(batch + field.shape[1:]) for field in fields))
