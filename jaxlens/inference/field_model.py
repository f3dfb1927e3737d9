"""The forward model of field-level inference: from white noise and a cosmology to shear."""

import functools
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from jaxlens._arrays import Values, nan_unless, on_host, require
from jaxlens.cosmology import Cosmology
from jaxlens.cosmology.limber import check_shells
from jaxlens.geometry import Patch
from jaxlens.geometry._weights import as_one_mask
from jaxlens.inference.chebyshev import ChebyshevBasis
from jaxlens.inference.prior import Prior, is_outside
from jaxlens.lensing import lensing_weights, shear_from_convergence
from jaxlens.simulate.gaussian import as_spectra, filtered, gaussian_from_white, safe_sqrt
from jaxlens.simulate.shells import lognormal_from_white, match_lognormal
from jaxlens.simulate.targets import physical_shift, shell_targets
from jaxlens.survey import Survey

_FREE = ("Omega_m", "sigma8", "w0", "h", "Omega_b", "n_s")
#: The largest relative error of the table, and the degrees that are tried in turn to meet it.
_TOLERANCE, _DEGREES = 1e-3, (4, 6, 8, 10, 12, 16)
_MOST_TERMS = 3003
#: Cosmologies in the one compiled program that fills the table.
_BATCH = 16
#: How often chance puts a chi-squared beyond a limit. It leaves room for a fit on a coarse grid.
_FALSE_ALARMS = 1e-9


class FieldModel(eqx.Module):
    """Masked, noisy tomographic shear on a periodic patch, as a function of latent shells.

    The shells are those of `lognormal_shells` or `gaussian_shells`, lensed by
    `born_convergence` and `shear_from_convergence`. The noise is Gaussian, with the variance
    that `add_shape_noise` has at zero shear. There are no systematics.

    The data must be made in that way, or S8 is biased by several errors. Maps that average over
    their pixels, as those of a catalogue do, need `window`. A cut-out of a wider sky is not
    periodic: put it inside a larger patch, and mask the margin.

    Halofit and Limber's integral are too slow for every gradient of a sampler. So the spectra,
    shifts and lensing weights of the shells are tabulated over the prior, as a polynomial
    whose degree rises until it is within 0.1% at cosmologies that it was not fitted to. If it
    cannot be, as may happen with all six parameters free, this raises.

    Build the model once, outside `jit`, and give it to `sample_field`, `field_numpyro_model`
    or `GaussianFieldPosterior`.

    Args:
        patch: The pixels.
        survey: The galaxies; each slice makes one map.
        z_edges: The edges of the shells, which must all have some width.
        priors: For each free parameter of `Cosmology`, by name, a NumPyro `Uniform` or
            two-sided `TruncatedNormal`. Their order is that of `theta`.
        mask: 1 where the sky is observed and 0 elsewhere, shared by the slices.
        window: A multiplier on the shear at each `patch.spectrum_ell`, as in `lognormal_model`.
            Power that averaging folds in from beyond the band limit is not modelled.
        lognormal: False makes the shells Gaussian.
        fixed: The values of the other parameters; by default those of `Cosmology()`.

    Attributes:
        names: The free parameters.
        prior: Their joint `Prior`.
        noise_sigma: The dispersion of each component of a pixel, `(slice,)`.
        table_error: The largest relative error that the check of the table found.
    """

    patch: Patch
    names: tuple[str, ...] = eqx.field(static=True)
    lognormal: bool = eqx.field(static=True)
    distributions: tuple[Any, ...]
    prior: Prior
    mask: Any = eqx.field(repr=False)
    window: Any = eqx.field(repr=False)
    noise_sigma: Any
    basis: ChebyshevBasis = eqx.field(repr=False)
    factors: tuple[Any, Any] = eqx.field(repr=False)
    table_error: Any

    def __init__(
        self,
        patch: Any,
        survey: Survey,
        z_edges: Values,
        priors: Any,
        *,
        mask: Values | None = None,
        window: Values | None = None,
        lognormal: bool = True,
        fixed: Cosmology | None = None,
    ) -> None:
        require(isinstance(patch, Patch), f"patch must be a Patch, not {type(patch).__name__}")
        if not isinstance(priors, Mapping) or not priors or not set(priors) <= set(_FREE):
            raise ValueError(f"priors must be a dict of distributions with keys among {_FREE}")
        self.patch, self.names, self.lognormal = patch, tuple(priors), lognormal
        self.distributions = tuple(priors.values())
        self.prior = Prior.from_numpyro(self.distributions)
        low, high = np.asarray(self.prior.low), np.asarray(self.prior.high)
        require(len(low) == len(priors), "priors must hold one scalar distribution for each name")
        require(np.isfinite(low), "priors must be bounded: use Uniform or TruncatedNormal")

        seen = as_one_mask(mask, patch)
        require((seen == 0) | (seen == 1), "mask must hold only 0 and 1")
        require(seen.any(), "mask hides every pixel")
        self.mask = seen == 1
        self.window = None if window is None else as_spectra("window", window, patch)[0]
        require(np.ndim(self.window) < 2, "window must be a vector")
        self.noise_sigma = survey.sigma_e / jnp.sqrt(survey.galaxies_per_pixel(patch))
        require(on_host(self.noise_sigma) > 0, "survey must have noise, but a sigma_e is 0")

        fixed = Cosmology() if fixed is None else fixed
        z_edges, _ = check_shells(fixed, z_edges, None)
        require(np.diff(z_edges) > 0, "z_edges must increase: drop shells of zero width")
        # These raise if the priors leave the range of Cosmology, or sources lie too far.
        _cosmology(fixed, self.names, np.meshgrid(*zip(low, high, strict=True)))
        lensing_weights(fixed, z_edges, survey.nz)
        exact = functools.partial(_exact, self.names, fixed, z_edges, survey.nz, patch)
        self.basis, self.factors, self.table_error = _tabulate(exact, low, high, lognormal)

    @property
    def latent_shape(self) -> tuple[int, ...]:
        """`(shell, ny, nx)`."""
        slices, nodes = len(self.noise_sigma), np.prod(np.array(self.patch.shape) // 2 + 1)
        return int(self.factors[1].shape[1] - slices) // int(nodes + 1 + slices), *self.patch.shape

    @property
    def copies(self) -> np.ndarray:
        """How many real Fourier modes each of the patch's complex ones stands for."""
        ny, nx = self.patch.shape
        return np.tile(np.where(2 * np.arange(nx // 2 + 1) % nx == 0, 1, 2), ny)

    def shear(self, theta: Values, white: Values) -> Complex[Array, "slice ny nx"]:
        """The shear before noise and mask; map over batches with `jax.vmap`.

        Args:
            theta: The free parameters, within the prior.
            white: Standard normal deviates of `latent_shape`. `jax.random.normal(key, shape)`
                gives the shells that `lognormal_shells` or `gaussian_shells` draws from `key`.
        """
        white = self.patch.as_maps("white", white, spin=0)
        if white.shape != self.latent_shape:
            raise ValueError(f"white has shape {white.shape}, but must be {self.latent_shape}")
        require(abs(on_host(white)) < np.inf, "white must be finite")
        return _shear(self, self.as_theta(theta), white)

    def as_theta(self, theta: Values) -> Any:
        """Convert one vector of parameters, which must lie within the prior if it is concrete."""
        theta = self.prior.as_parameters(theta)
        require(theta.ndim == 1, f"theta must be one vector, but has shape {theta.shape}")
        low, high = (
            on_host(edge).astype(theta.dtype) for edge in (self.prior.low, self.prior.high)
        )
        inside = (on_host(theta) >= low) & (on_host(theta) <= high)
        require(inside, "theta must lie within the priors, over which the model is tabulated")
        return theta

    def as_observed(self, gamma: Values) -> Any:
        """Convert concrete shear `(..., slice, ny, nx)`, and zero its masked pixels."""
        gamma = self.patch.as_maps("gamma", gamma, spin=2)
        expected = len(self.noise_sigma), *self.patch.shape
        if gamma.shape[-3:] != expected or gamma.size == 0:
            raise ValueError(f"gamma has shape {gamma.shape}, but must end in {expected}")
        gamma = np.where(self.mask, gamma, 0)
        require(abs(gamma) < 1, "gamma must be finite, of modulus below 1, where it is not masked")
        require(
            (gamma != 0).any(axis=-3)[..., self.mask],
            "gamma is zero in pixels that the model observes: give FieldModel their mask",
        )
        return gamma

    def require_fit(self, chi_squared: np.ndarray) -> None:
        """Raise if all of an observation's good fits, on the last axis, are far from the noise."""
        from scipy.stats import chi2

        count = 2 * len(self.noise_sigma) * int(np.sum(self.mask))
        low, high = chi2.ppf([_FALSE_ALARMS, 1 - _FALSE_ALARMS], count)
        bad = (chi_squared < low).all(axis=-1) | (chi_squared > high).all(axis=-1)
        if bad.any():
            raise ValueError(
                f"the model does not fit gamma: chi-squared is {chi_squared[bad][0].mean():.0f} "
                f"for {count} numbers. Check the signs of the shear, the noise and the mask"
            )

    def windowed(self, spectra: Array) -> Array:
        """Spectra `(shell, nodes)` as the pixels see them."""
        return spectra if self.window is None else spectra * self.window[None] ** 2

    def targets(self, theta: Array) -> tuple[Array, Array, Array]:
        """Tabulated spectra `(shell, nodes)`, shifts and lensing weights; NaN beyond the prior."""
        values = self.basis(theta)
        for factor in self.factors:
            values = jnp.matmul(values, factor.astype(theta.dtype), precision="highest")
        shells, slices = self.latent_shape[0], len(self.noise_sigma)
        shares, logarithms = jnp.split(values, [slices * shells])
        total, shift, spectra = jnp.split(jnp.exp(logarithms), [slices, slices + shells])
        weights = shares.reshape(slices, shells) * total[:, None]
        weights = nan_unless(~is_outside(self.prior, theta), weights)
        return spectra.reshape(shells, -1), physical_shift(shift), weights

    def convergence(self, targets: tuple, white: Array) -> Float[Array, "slice ny nx"]:
        """The convergence for `targets`, from the shells' modes of unit power."""
        spectra, shift, weights = targets
        if self.lognormal:
            shells = match_lognormal(spectra, shift, self.patch)[0]
            delta = lognormal_from_white(white, shells, self.patch)
        else:
            delta = gaussian_from_white(white, safe_sqrt(spectra), self.patch)
        kappa = jnp.tensordot(weights.astype(delta.dtype), delta, 1, precision="highest")
        if self.window is None:
            return kappa
        modes = filtered(self.patch.to_harmonic(kappa), self.window.astype(kappa.dtype), self.patch)
        return self.patch.from_harmonic(modes)

    def unit_modes(self, maps: Array) -> Array:
        """The modes of maps, scaled so that standard normal pixels have unit power."""
        return self.patch.to_harmonic(maps) / self.patch.pixel_area_sr**0.5


@jax.jit
def _shear(model: FieldModel, theta: Array, white: Array) -> Array:
    kappa = model.convergence(model.targets(theta), model.unit_modes(white))
    return shear_from_convergence(kappa, model.patch)


def _cosmology(fixed: Cosmology, names: tuple[str, ...], theta: Any) -> Cosmology:
    return Cosmology(**vars(fixed) | dict(zip(names, theta, strict=True)))


@functools.partial(jax.jit, static_argnums=0)
def _exact(
    names: tuple[str, ...],
    fixed: Cosmology,
    z_edges: Array,
    nz: Any,
    patch: Patch,
    theta: Array,
) -> tuple[Array, Array]:
    """What `FieldModel.targets` tabulates, for rows of parameters, and the shells that fail."""

    def row(theta: Array) -> tuple[Array, Array]:
        cosmo = _cosmology(fixed, names, theta)
        spectra, shift, _ = shell_targets(cosmo, z_edges, patch, None)
        weights = lensing_weights(cosmo, z_edges, nz)
        total = weights.sum(1)
        logarithms = jnp.log(jnp.concatenate([total, shift, spectra.ravel()]))
        missed = match_lognormal(spectra, physical_shift(shift), patch)[1]
        return jnp.append(weights / total[:, None], logarithms), missed

    return jax.lax.map(row, theta)


def _tabulate(
    exact: Any, low: np.ndarray, high: np.ndarray, lognormal: bool
) -> tuple[ChebyshevBasis, tuple, Any]:
    """A basis, its coefficients as a product of two thin matrices, and their largest error."""
    values: list[np.ndarray] = []
    error = np.inf
    for degree in _DEGREES:
        basis = ChebyshevBasis(low, high, degree)
        if len(basis.degrees) > _MOST_TERMS:
            break
        # A longer design begins with the shorter one. Its last quarter is kept for the check.
        theta = basis.nodes(4)
        while len(values) < len(theta):
            rows = np.resize(theta[len(values) :][:_BATCH], (_BATCH, len(low)))
            table, missed = jax.device_get(exact(rows))
            require(
                not (lognormal and missed.any()),
                f"within the priors, no lognormal field has the spectrum of shells "
                f"{np.flatnonzero(missed.any(0))}: widen them in z_edges",
            )
            require(np.isfinite(table), "survey has a slice that the shells do not lens")
            values += list(table[: len(theta) - len(values)].astype(float))
        terms, wanted, fitted = basis.on_host(theta), np.array(values), 3 * len(basis.degrees)
        coefficients = np.linalg.pinv(terms[:fitted]) @ wanted[:fitted]
        left, sizes, right = np.linalg.svd(coefficients, full_matrices=False)
        rank = np.sum(sizes * abs(right).max(1) > _TOLERANCE / 30)
        factors = left[:, :rank] * sizes[:rank], right[:rank]
        error = abs(terms @ factors[0] @ factors[1] - wanted).max()
        if error < _TOLERANCE:
            return basis, jax.device_put(factors), np.asarray(error)
    raise ValueError(
        f"the model cannot be tabulated to {_TOLERANCE:.1%} over the priors, only to "
        f"{error:.2%}: narrow them, or free fewer parameters"
    )
