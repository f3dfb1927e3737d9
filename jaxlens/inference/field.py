"""Explicit field-level inference: NUTS over the cosmology and every pixel of every shell."""

import math
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from tqdm.auto import tqdm

from jaxlens._arrays import Values, as_floating, require, whole_number
from jaxlens.inference.field_latent import Observation, log_joint, observe, rough_log_likelihood
from jaxlens.inference.field_model import FieldModel
from jaxlens.inference.nuts import _BLOCK, Chains, _checked, _Walkers, _warm_up, nuts_transition
from jaxlens.inference.prior import bound, from_quantiles, log_stretch, unbound
from jaxlens.inference.quasi_random import unit_cube
from jaxlens.lensing import shear_from_convergence
from jaxlens.networks.data import host_rng

#: Draws for each convergence map that is kept.
_THIN = 5


class FieldSamples(eqx.Module):
    """The result of `sample_field`.

    Attributes:
        chains: The free parameters, in the order of the model's names, and their diagnostics.
        kappa: Every fifth draw of the convergence, `(chain, draw, slice, ny, nx)`. Shear does
            not see the mean of a map, which therefore follows mostly its prior.
        gradients: How many gradients all the chains took, warm-up included.
    """

    chains: Chains
    kappa: np.ndarray
    gradients: int


def sample_field(
    key: Array,
    model: FieldModel,
    gamma: Values,
    n: int | np.integer = 400,
    *,
    chains: int = 4,
    warmup: int = 100,
    target_acceptance: float = 0.8,
    max_tree_depth: int = 8,
    max_r_hat: float = 1.05,
    min_ess: float | int = 100,
    progress: bool | str = False,
) -> FieldSamples:
    """Sample the cosmology and the shells together, given every unmasked pixel.

    This is NumPyro's No-U-Turn sampler on the posterior of `field_numpyro_model`. Under the
    model no summary holds more information, so the result is the ceiling for all of them. The
    chains start scattered about a rough posterior, run one after another, and share a step size
    and the mass matrix of the cosmology. This drives a compiled program from the host, so it
    cannot be traced. Further observations and models of the same shapes compile nothing.

    Args:
        key: Decides the starting points and the draws.
        model: The forward model.
        gamma: One observation, `(slice, ny, nx)`. Masked pixels may hold anything.
        n: Draws from each chain.
        chains: The number of chains, at least 2.
        warmup: Discarded transitions of each chain, rounded up to a multiple of 25.
        target_acceptance: Raise it towards 1 if there are divergences.
        max_tree_depth: A transition takes fewer than 2 to this power gradients.
        max_r_hat: The largest R-hat that passes.
        min_ess: The smallest effective sample size that passes.
        progress: Whether to show a progress bar, or its label.

    Raises:
        ValueError: What the draws leave of the shear is far from the noise.

    Warns:
        ConvergenceWarning: As for `sample_nuts`. Only the cosmology's chains are checked.
    """
    n, chains = whole_number("n", n, _THIN), whole_number("chains", chains, 2)
    blocks = math.ceil(whole_number("warmup", warmup) / _BLOCK), math.ceil(n / _BLOCK)
    max_tree_depth = whole_number("max_tree_depth", max_tree_depth)
    require(0 < target_acceptance < 1, "target_acceptance must lie between 0 and 1")
    observation, rng, gradients = observe(model, gamma), host_rng(key), []
    model = jax.device_put(model)

    def advance(walkers: _Walkers, covariance: np.ndarray, gain: float) -> tuple:
        tuning = as_floating("covariance", covariance), gain, float(target_acceptance)
        seed = rng.integers(2**31)
        *result, steps = jax.device_get(
            _advance(max_tree_depth, model, observation, walkers, *tuning, seed)
        )
        gradients.append(int(steps))
        bar.update(_BLOCK)
        return tuple(result)

    label = progress if isinstance(progress, str) else "NUTS"
    with tqdm(total=sum(blocks) * _BLOCK, desc=label, unit="draw", disable=not progress) as bar:
        walkers, covariance = _warm_up(advance, *_start(rng, model, observation, chains), blocks[0])
        pieces = []
        for _ in range(blocks[1]):
            walkers, _, *piece = advance(walkers, covariance, 0.0)
            pieces.append(piece)
    theta, diverged, kappa = (np.concatenate(part) for part in zip(*pieces, strict=True))
    samples, divergences = theta[:n].swapaxes(0, 1)[None], diverged[:n].sum()[None]
    checked = _checked(samples, divergences, (), max_r_hat, min_ess)
    residuals = np.asarray(shear_from_convergence(kappa[-1], model.patch) - observation.gamma[None])
    scaled = residuals[..., model.mask] / np.asarray(model.noise_sigma)[:, None]
    model.require_fit((abs(scaled) ** 2).sum(axis=(1, 2)))
    return FieldSamples(checked, kappa[: n // _THIN].swapaxes(0, 1), sum(gradients))


def _start(
    rng: np.random.Generator, model: FieldModel, observation: Observation, chains: int
) -> tuple[_Walkers, np.ndarray]:
    """Chains scattered over a rough posterior, widened, and its covariance."""
    theta = from_quantiles(model.prior, unit_cube(rng, 256 * chains, model.prior.dimensions))
    stretched, rough = jax.device_get(_rough(model, observation, as_floating("theta", theta)))
    best = np.argsort(-rough / 2 - rng.gumbel(size=len(rough)))[: 8 * chains]
    latent = rng.normal(size=(chains, *model.latent_shape)).astype(rough.dtype)
    point = stretched[best[:chains]], latent
    walkers = _Walkers(point, None, None, np.array(-3, rough.dtype))
    return walkers, np.atleast_2d(np.cov(stretched[best].T)) / 2


@jax.jit
def _rough(model: FieldModel, observation: Observation, theta: Array) -> tuple[Array, Array]:
    rough = jax.lax.map(partial(rough_log_likelihood, model, observation), theta)
    return unbound(model.prior, theta), rough


@partial(jax.jit, static_argnums=0)
def _advance(
    max_tree_depth: int,
    model: FieldModel,
    observation: Observation,
    walkers: _Walkers,
    covariance: Array,
    gain: Array,
    target_acceptance: Array,
    seed: Array,
) -> tuple:
    """One block of transitions, with the thinned convergence and the number of gradients."""
    prior, root = model.prior, jnp.linalg.cholesky(covariance)

    def potential(point: tuple[Array, Array]) -> tuple[Array, Array]:
        stretched = jnp.matmul(root, point[0], precision="highest")
        theta = bound(prior, stretched)
        density, kappa = log_joint(model, observation, theta, point[1])
        return log_stretch(prior, stretched) - prior.log_prob(theta) - density, kappa

    def step(carry: tuple, keys: Array) -> tuple[tuple, Any]:
        points, log_step = carry

        def transition(chain: tuple) -> tuple:
            state = nuts_transition(
                lambda point: potential(point)[0], chain[1], chain[0], log_step, max_tree_depth
            )
            return state.z, state.accept_prob, state.diverging, state.num_steps

        points, acceptance, *counts = jax.lax.map(transition, (keys, points))
        log_step += gain * (acceptance.mean() - target_acceptance)
        return (points, log_step), (points, *counts)

    stretched, latent = walkers.point
    points = jnp.linalg.solve(root, stretched.T).T, latent
    keys = jax.random.split(jax.random.key(seed), (_BLOCK, len(latent)))
    (points, log_step), (path, diverged, steps) = jax.lax.scan(
        step, (points, walkers.log_step), keys
    )
    kept = jax.tree.map(lambda x: x[_THIN - 1 :: _THIN], path)
    kappa = jax.vmap(jax.vmap(potential))(kept)[1]
    stretched = jnp.matmul(path[0], root.T, precision="highest")
    walkers = _Walkers((stretched[-1], points[1]), None, None, log_step)
    return walkers, stretched, bound(prior, stretched), diverged, kappa, (steps + 1).sum()
