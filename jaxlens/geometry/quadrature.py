"""What analysis after synthesis adds to the identity, without either transform.

Jacobi iteration needs only this excess. Up to lmax = 2 nside, HEALPix quadrature errs in three
ways, all local: the rings next to the pole alias their orders, and the sum over rings misses the
integral at the pole and at the edge of the belt, where their spacing has a kink. The last two
equal a weighted sum over a few colatitudes there, whose weights are fitted to every Legendre
polynomial that a product of two harmonics can hold.
"""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens.geometry import legendre
from jaxlens.geometry.basis import Basis, Blocks
from jaxlens.geometry.rings import colatitude
from jaxlens.geometry.staircase import stairs
from jaxlens.geometry.wigner import wigner_d

#: By bytes per number: the rings whose aliasing exceeds rounding, at any nside, and the
#: colatitudes that the edge of the belt needs.
_COUNTS = {4: (48, 12), 8: (112, 32)}


class Excess(eqx.Module):
    """The part of the excess that arises in one place.

    Attributes:
        basis: How coefficients meet the functions.
        blocks: The functions on its colatitudes.
        weights: One for each of those, or at the pole a matrix `(re/im, ring, m, m)`.
    """

    basis: Basis
    blocks: Blocks
    weights: Float[Array, "..."]

    def __call__(self, alm: Array, after: Array | None) -> Array:
        """Apply it to `(map, field, nalm)`."""
        basis, (maps, fields, _) = self.basis, alm.shape
        sums = basis.sums(self.blocks, basis.spread(alm, after), fields, after)
        if self.weights.ndim == 1:
            sums = sums * jnp.broadcast_to(self.weights, sums.shape)
        else:
            sums = jnp.einsum("crmn,npcsr->mpcsr", self.weights, sums, precision="highest")
        rectangles = basis.zeros(maps, fields, sums.dtype)
        return basis.collect(
            basis.accumulate(self.blocks, rectangles, sums, fields, None), alm.shape, after
        )


@dataclasses.dataclass(frozen=True)
class Places:
    """The colatitudes at the pole and at the edge of the belt that hold the excess."""

    nside: int
    lmax: int
    dtype: np.dtype

    @property
    def exist(self) -> bool:
        """Whether no other ring aliases, and the two places are less than the whole sphere."""
        return self.lmax <= 2 * self.nside and self.nside > _COUNTS[self.dtype.itemsize][0]

    @property
    def theta(self) -> tuple[np.ndarray, np.ndarray]:
        """At the pole, the rings that alias and 16 more between them; then at the edge."""
        rings, nodes = _COUNTS[self.dtype.itemsize]
        pole = colatitude(self.nside, np.append(np.arange(rings) + 1, np.arange(16) + 0.5))
        return pole, np.arccos(2 / 3) + (np.arange(nodes) - (nodes - 1) / 2) * 0.38 / self.nside

    def shapes(self, spin: int) -> list[list[legendre.BlockShape]]:
        """The functions that each place needs."""
        return [
            legendre.block_shapes(theta, spin, self.lmax, self.dtype, stairs(self.lmax, count))
            for theta, count in zip(self.theta, (1, 4), strict=True)
        ]

    @property
    def nbytes(self) -> int:
        """The memory of the `weights`."""
        pole, edge = self.theta
        return (2 * pole.size * self.shapes(0)[0][0].m.size ** 2 + edge.size) * self.dtype.itemsize

    def weights(self) -> tuple[Array, Array]:
        """Those of the `Excess` at each place, for any spin."""
        ring, m = np.arange(1, 2 * self.nside + 1), self.shapes(0)[0][0].m
        # The solid angle of each ring and its mirror; the equator has none.
        area = (
            np.minimum(ring, self.nside) * (1 + (ring < ring[-1])) * 4 * np.pi / (3 * self.nside**2)
        )
        pole, edge = np.split(self._fit(colatitude(self.nside, ring), area), [self.theta[0].size])
        matrix = np.tile(pole[:, None, None] * np.eye(m.size), (2, 1, 1, 1))
        for i in range(_COUNTS[self.dtype.itemsize][0]):
            matrix[:, i] += area[i] * _aliases(m, 4 * (i + 1))
        return jax.device_put((matrix.astype(self.dtype), edge.astype(self.dtype)))

    def _fit(self, theta: np.ndarray, area: np.ndarray) -> np.ndarray:
        """Weights whose sum over our colatitudes is the error of the sum over these rings."""

        def harmonics(theta: np.ndarray) -> np.ndarray:
            even = wigner_d(2 * self.lmax, 0, 0, np.cos(theta))[::2]
            return even * np.sqrt(4 * np.arange(self.lmax + 1) + 1)[:, None]

        error, design = harmonics(theta) @ area, harmonics(np.concatenate(self.theta))
        error[0] -= 4 * np.pi
        # Large weights of both signs would fit a little better, and magnify rounding.
        damping = np.diag(np.linalg.norm(design, axis=0) * 4 * np.finfo(self.dtype).eps)
        return np.linalg.lstsq(np.vstack([design, damping]), np.append(error, 0 * damping[0]))[0]


def _aliases(m: np.ndarray, pixels: int) -> np.ndarray:
    """What each order gets from the others, `(re/im, m, other)`, on a ring of the polar cap."""

    def sign(step: np.ndarray) -> np.ndarray:
        return (step % pixels == 0) * (1 - 2 * (step // pixels % 2))

    direct, conjugate = sign(m - m[:, None]) - np.eye(m.size), sign(m + m[:, None]) * (m > 0)
    return np.stack([direct + conjugate, direct - conjugate])
