"""Learnt statistics of the shape of a mass map, octave by octave."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxlens.geometry.patch import Patch
from jaxlens.networks.stem import Slow

#: The first units measure the area-weighted excess of the first map over these many deviations.
_THRESHOLDS = (-1.5, -0.75, 0.0, 0.75, 1.5, 3.0)
#: Each octave has a map, its finest detail and its surroundings.
_VIEWS = 3


class OctaveUnits(nnx.Module):
    """Rectified units on each pixel of smoothed mass maps, averaged over the unmasked area.

    Octave `n` smooths by `2**n / 2` pixels, on a grid `2**n` times coarser. Every map is divided
    by its own rms. So the units measure the shape of the field, and leave its amplitude, which
    would swamp that, to the spectra. Shear enters through its E mode, and the kernels are round,
    so the result does not change when a block is flipped or turned.

    Args:
        modes: How many of the leading maps of a block are used.
        octaves: The number of scales.
        units: Units in each octave.
        rngs: Draws the weights.
    """

    def __init__(self, *, modes: int, octaves: int, units: int, rngs: nnx.Rngs) -> None:
        self.modes = modes
        shape = (octaves, units, _VIEWS * modes + 2)
        # The first map has the most signal. The last two inputs are the mask and a constant.
        spread = np.append(np.tile(0.7 * 0.5 ** np.arange(modes), _VIEWS), [0.0, 1.0])
        weights = jax.random.normal(rngs.params(), shape, jnp.float32) * spread[None, None]
        hinges = np.zeros((len(_THRESHOLDS), shape[2]), np.float32)
        hinges[:, 0], hinges[:, -1] = 1, np.negative(_THRESHOLDS)
        self.weights = Slow(weights.at[:, : len(hinges)].set(hinges[None, :units]))

    def __call__(self, maps: Array) -> Float[Array, " feature"]:
        """Describe one sample, `(block, map, ny, nx)`, by `units + 1` numbers for each octave."""
        seen = jnp.any(maps != 0, axis=1).astype(maps.real.dtype)
        fields = maps[:, : self.modes]
        if jnp.iscomplexobj(maps):
            fields = _e_mode(fields)
        # With rows before blocks, neither product of a smoothing has to move data.
        fields, seen = fields.transpose(1, 2, 0, 3), seen.swapaxes(0, 1)[None]
        features = []
        for octave, weights in enumerate(self.weights()):
            step = 2**octave
            own, wider, widest = (_smooth(fields, step, step * s) for s in (0.5, 1, 2))
            views, area = jnp.concatenate([own, own - wider, widest]), _smooth(seen, step, step / 4)
            views, area = views.reshape(len(views), -1), area.ravel() / area.sum()
            hidden = 1 - _smooth(seen, step, step).reshape(1, -1)
            power = views**2 @ area
            views *= jax.lax.rsqrt(jnp.where(power > 0, power, 1))[:, None]
            inputs = jnp.concatenate([views, hidden, jnp.ones_like(hidden)])
            # A rectified unit is linear where it is on. Summing its inputs there first leaves
            # no map to be kept for the gradient, which then costs nothing.
            sums = jnp.where(weights @ inputs > 0, area[None], 0) @ inputs.T
            features += [(weights * sums).sum(axis=1), hidden @ area]
        return jnp.concatenate(features)


def _e_mode(gamma: Array) -> Array:
    """Kaiser-Squires without the mean, and without the Nyquist modes, which have no handedness."""
    y, x = np.meshgrid(*map(np.fft.fftfreq, gamma.shape[-2:]), indexing="ij")
    kept = (np.maximum(abs(y), abs(x)) < 0.5 - 1e-9) & (np.hypot(y, x) > 0)
    phase = jnp.where(kept, Patch(gamma.shape[-2:], 1.0).spin_phase.conj(), 0)
    return jnp.fft.ifft2(jnp.fft.fft2(gamma) * phase[None, None].astype(gamma.dtype)).real


def _smooth(maps: Array, step: int, sigma: float | int) -> Array:
    """Smooth `(map, y, block, x)` without wrapping round, and sample it every `step` pixels."""

    def matrix(n: int) -> np.ndarray:
        count = -(-n // step)
        centres = (np.arange(count) + 0.5) * n / count - 0.5
        kernels = np.exp(-0.5 * (np.subtract.outer(centres, np.arange(n)) / sigma) ** 2)
        # Subnormal numbers would slow the products down.
        kernels[kernels < 1e-10] = 0
        return (kernels / kernels.sum(1, keepdims=True)).astype(maps.dtype)

    return jnp.einsum("iy,mybx->mibx", matrix(maps.shape[1]), maps @ matrix(maps.shape[3]).T)
