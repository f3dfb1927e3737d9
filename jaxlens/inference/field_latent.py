"""The posterior of latent shells, in coordinates that a Hamiltonian sampler crosses quickly."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlens._arrays import Values, require
from jaxlens.inference.field_model import FieldModel
from jaxlens.lensing import shear_from_convergence

#: Combinations of the slices that guide the coordinates. Further ones hold almost only noise.
_COMBINATIONS = 2
_INPAINTING_STEPS = 30


class Observation(NamedTuple):
    """Shear, and a few combinations of its slices that have unit noise."""

    gamma: Array
    combinations: Array
    modes: Array


def field_numpyro_model(model: FieldModel, gamma: Values) -> Callable[[], None]:
    """The joint posterior of the cosmology and the shells, for any NumPyro sampler.

    The sampled sites are the names of the free parameters, and "latent", of shape
    `model.latent_shape`. The site "kappa" records the convergence, `(slice, ny, nx)`.

    The white noise behind the shells would be a poor thing to sample, since the data pin its
    long waves and tie them to the cosmology. "latent" is that noise, standardised in each
    Fourier mode by the posterior that it would have for Gaussian shells, no holes and the
    current cosmology. The Jacobian is included, so nothing is approximated. "latent" is then
    nearly standard normal, and needs no mass matrix.

    Args:
        model: The forward model.
        gamma: One observation, `(slice, ny, nx)`. Masked pixels may hold anything.

    Returns:
        A NumPyro model without arguments, whose log density holds up to a constant.
    """
    return functools.partial(_sites, model, observe(model, gamma))


def _sites(model: FieldModel, observation: Observation) -> None:
    import numpyro
    import numpyro.distributions as dist

    theta = jnp.stack([*map(numpyro.sample, model.names, model.distributions)])
    # The prior of the shells is in the factor; this distribution only starts the chains.
    unit = dist.Normal().expand(model.latent_shape).to_event(3).mask(False)
    density, kappa = log_joint(model, observation, theta, numpyro.sample("latent", unit))
    numpyro.factor("shells_and_shear", density)
    numpyro.deterministic("kappa", kappa)


def observe(model: FieldModel, gamma: Values) -> Observation:
    """Check one observation, and prepare what the coordinates need of it."""
    gamma = model.as_observed(gamma)
    require(gamma.ndim == 3, f"gamma must be one observation, but has shape {gamma.shape}")
    return _observe(model, gamma)


def log_joint(
    model: FieldModel, observation: Observation, theta: Array, latent: Array
) -> tuple[Array, Array]:
    """The log density of the latent and the shear given `theta`, and the convergence."""
    targets = model.targets(theta)
    white, log_det = _white(model, observation, targets, latent)
    kappa = model.convergence(targets, white)
    residual = observation.gamma - shear_from_convergence(kappa, model.patch)
    # Each term is centred on its mean, so that float32 keeps the digits that matter.
    misfit = 1 - _power(residual) / (2 * model.noise_sigma[:, None, None] ** 2)
    prior = model.copies * ((1 - _power(white)).sum(0) / 2 + log_det)
    return jnp.where(model.mask[None], misfit, 0).sum() + prior.sum(), kappa


def _white(
    model: FieldModel, observation: Observation, targets: tuple, latent: Array
) -> tuple[Array, Array]:
    """The shells' modes of unit power, and each mode's log Jacobian from `latent`."""
    updates = _updates(model, observation, targets)
    white, log_det = model.unit_modes(latent), jnp.zeros((), latent.dtype)
    for row, spread, surprise in reversed(updates):
        step = surprise / spread**2 - (row * white).sum(0) / (spread * (1 + spread))
        white, log_det = white + row * step[None], log_det - jnp.log(spread)
    return white, log_det


def rough_log_likelihood(model: FieldModel, observation: Observation, theta: Array) -> Array:
    """That of Gaussian shells and no holes: good enough to start chains."""
    updates = _updates(model, observation, model.targets(theta))
    each = sum(_power(surprise / spread) / 2 + jnp.log(spread) for _, spread, surprise in updates)
    return -(model.copies * each).sum()


def _updates(model: FieldModel, observation: Observation, targets: tuple) -> list[tuple]:
    """Condition standard normal modes on each combination in turn: Potter's square-root filter.

    Each update has the combination's response to the modes as the earlier ones left them,
    the dispersion of its prediction, and what the prediction missed.
    """
    spectra, _, weights = targets
    patch = model.patch
    amplitude = patch.per_mode(jnp.sqrt(spectra * model.mask.mean(dtype=spectra.dtype)))
    if model.window is not None:
        amplitude *= patch.per_mode(model.window)[None]
    amplitude *= patch.shear_factor[None] / patch.pixel_area_sr**0.5
    mixing = jnp.matmul(observation.combinations, weights, precision="highest")
    updates: list[tuple] = []
    for mix, surprise in zip(mixing, observation.modes, strict=True):
        row = mix[:, None] * amplitude
        for earlier, spread, missed in updates:
            overlap = (row * earlier).sum(0)
            surprise -= missed * (overlap / spread**2)
            row -= earlier * (overlap / (spread * (1 + spread)))[None]
        updates.append((row, jnp.sqrt(1 + (row**2).sum(0)), surprise))
    return updates


@jax.jit
def _observe(model: FieldModel, gamma: Array) -> Observation:
    """Combine the slices, and fill the holes, whose edges would pass for small-scale power."""
    patch = model.patch
    spectra, _, weights = model.targets(jnp.asarray(model.basis.centre))
    weights /= model.noise_sigma[:, None]
    signal = jnp.einsum("as,s,bs->ab", weights, spectra.mean(1), weights, precision="highest")
    leading = jnp.linalg.eigh(signal)[1].T[::-1][:_COMBINATIONS]
    combinations = leading / model.noise_sigma[None]
    maps = jnp.tensordot(combinations.astype(gamma.dtype), gamma, 1, precision="highest")
    mixing = jnp.matmul(leading, weights, precision="highest")
    ratio = patch.per_mode(jnp.matmul(mixing**2, model.windowed(spectra), precision="highest"))
    ratio *= patch.shear_factor[None] / patch.pixel_area_sr

    def inpaint(_: Any, filled: Array) -> Array:
        wiener = patch.to_harmonic(filled, 2)[:, 0] * (ratio / (1 + ratio))
        return jnp.where(model.mask[None], maps, patch.from_harmonic(wiener[:, None], 2))

    filled = jax.lax.fori_loop(0, _INPAINTING_STEPS, inpaint, maps)
    scale = jnp.sqrt(model.mask.mean(dtype=spectra.dtype) / patch.pixel_area_sr)
    return Observation(gamma, combinations, patch.to_harmonic(filled, 2)[:, 0] * scale)


def _power(values: Array) -> Array:
    return values.real**2 + values.imag**2
