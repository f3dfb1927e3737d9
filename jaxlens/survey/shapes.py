"""Shape noise from a real catalogue, by turning each of its galaxies at random."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, as_floating, require
from jaxlens.geometry import Sphere
from jaxlens.survey._deviates import direction, uniform_pair
from jaxlens.survey.placing import sphere_pixels


class ShapeCatalogue(eqx.Module):
    """The sizes of real galaxies' ellipticities, and their pixels, for a `MockPlan`.

    A pixel's noise is F sum(w e) / sum(w), with every e turned by a new random angle:
    the last term of eq. 14 of arXiv:2403.02314. It has the catalogue's varying depth and
    its non-Gaussian tails. Signs and conventions of the shapes do not matter. The
    catalogue keeps 8 bytes for each galaxy.

    Args:
        sky: The pixels.
        ra_deg: `(galaxies,)` right ascensions.
        dec_deg: Declinations.
        e1: First components of the ellipticity, already divided by the response.
        e2: Second components.
        bins: The tomographic bin of each galaxy, from 0.
        weights: Not negative; equal by default. A galaxy of zero weight is left out.
        correction: A and B in F = A sqrt(1 - B variance), each one number or one for each
            bin; the variance is the pixel's, of both components together. F removes the
            source clustering that real galaxies already have, which the mock adds
            again. Use `DES_Y3_NOISE_CORRECTION`, or `(1, 0)` for mocks with no source bias.

    Attributes:
        variance: `(bin, npix)`, of each component of the noise, F included; 0 where empty.
    """

    variance: Any = eqx.field(repr=False)
    cell: Any = eqx.field(repr=False)
    modulus: Any = eqx.field(repr=False)

    def __init__(
        self,
        sky: Sphere,
        ra_deg: Values,
        dec_deg: Values,
        e1: Values,
        e2: Values,
        bins: Values,
        weights: Values | None = None,
        *,
        correction: Any,
    ) -> None:
        weights = np.ones(np.shape(ra_deg)) if weights is None else weights
        ra, dec, x, y, label, w = _weighted_rows(
            ra_deg=ra_deg, dec_deg=dec_deg, e1=e1, e2=e2, bins=bins, weights=weights
        )
        require(abs(dec) <= 90, "dec_deg must lie from -90 to 90")
        labels = np.unique(label)
        require(
            np.array_equal(labels, np.arange(labels.size)),
            f"bins must count from 0 and leave none out, but holds {labels[:10]}",
        )
        npix = sky.pixel_shape[0]
        require(labels.size * npix < 2**31, "bins times pixels must be below 2**31")
        cell = label.astype(int) * npix + sphere_pixels(sky.nside, *np.radians([ra, dec]))
        order = np.argsort(cell, kind="stable")
        modulus = w * np.hypot(x, y) / np.bincount(cell, w)[cell]
        variance = np.bincount(cell, modulus**2, labels.size * npix).reshape(-1, npix)
        factor = _noise_factor(correction, variance)
        modulus *= factor.ravel()[cell]
        self.cell = jax.device_put(cell[order].astype(np.int32))
        self.modulus = jax.device_put(modulus[order].astype(sky.dtype))
        self.variance = jax.device_put((factor**2 * variance / 2).astype(sky.dtype))

    def draw(self, key: Array) -> Array:
        """One noise map for each bin."""
        return _draw(key, self)


@jax.jit
def _draw(key: Array, catalogue: ShapeCatalogue) -> Array:
    turn, _ = uniform_pair(key, catalogue.modulus.shape, catalogue.modulus.dtype)
    shapes = jax.lax.complex(*direction(turn, catalogue.modulus))
    sums = jax.ops.segment_sum(shapes, catalogue.cell, catalogue.variance.size, True)
    return jnp.reshape(sums, catalogue.variance.shape)


def _weighted_rows(**given: Values) -> list[np.ndarray]:
    """The columns, in double precision, of the galaxies that have weight."""
    shape = np.shape(given["ra_deg"])
    for name, column in given.items():
        if np.shape(column) != shape or len(shape) != 1 or np.iscomplexobj(column):
            raise ValueError(
                f"{name} must be a real vector as long as ra_deg, {shape}, not {np.shape(column)}"
            )
    columns: dict[str, Any] = {
        name: np.ma.filled(np.ma.asarray(x, float), np.nan) for name, x in given.items()
    }
    weights = columns["weights"]
    require((weights >= 0) & (weights < np.inf), "weights must be finite and not negative")
    require(weights.any(), "the catalogue has no galaxy with weight")
    columns = {name: column[weights > 0] for name, column in columns.items()}
    for name, column in columns.items():
        require(np.isfinite(column), f"{name} holds NaN, infinite or masked values")
    return list(columns.values())


def _noise_factor(correction: Any, variance: np.ndarray) -> np.ndarray:
    parts = [np.asarray(as_floating("correction", part), float) for part in correction]
    if len(parts) != 2 or any(part.shape not in ((), variance.shape[:1]) for part in parts):
        raise ValueError(
            f"correction must be (A, B), each one number or one for each of {len(variance)} bins"
        )
    a, b = (part.reshape(-1, 1) for part in parts)
    square = a * abs(a) * (1 - b * variance)
    require((square > 0) & (square < np.inf), "correction must give a positive, finite F")
    return np.sqrt(square)
