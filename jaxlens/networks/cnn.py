"""The networks that compress maps on a few flat faces.

Images are laid out as `(channel, y, x, batch)` and convolutions are matrix products:
XLA's own convolutions are many times slower on a CPU once they are vmapped.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxlens._arrays import require
from jaxlens.networks.data import Standardiser
from jaxlens.networks.ensembles import initialise_ensemble
from jaxlens.networks.mlp import Perceptron
from jaxlens.networks.ridge import affine
from jaxlens.networks.stem import Scaling, Slow

_MOST_PIXELS_MEASURED = 2**16


class Pyramid(nnx.Module):
    """What all networks of an ensemble share: the maps at each octave, and their moments.

    Channels are standardised, and combined into the modes whose variance changes most
    from row to row, which leaves out those that hold only noise. Each level is the one
    before, averaged over squares of four pixels.

    Args:
        shape: `(face, channel, ny, nx)`.
        modes: Combinations of channels that are kept.
        levels: The number of octaves.
        kernel: The side of the convolutions' window.
    """

    def __init__(self, *, shape: Any, modes: int, levels: int, kernel: int) -> None:
        self.shape, self.kernel = tuple(shape), kernel
        config = {"shape": self.shape, "modes": modes, "levels": levels, "kernel": kernel}
        self.config = nnx.static(tuple(config.items()))
        self.centre = Scaling(np.zeros((shape[1], 1, 1), np.float32))
        self.scale = Scaling(np.ones((shape[1], 1, 1), np.float32))
        self.mixing = Scaling(np.eye(modes, shape[1], dtype=np.float32))
        self.gain = Scaling(np.ones((levels, modes), np.float32))

    def adapt(self, faces: np.ndarray) -> None:
        """Measure the scales and the modes on some training rows."""
        seen = (faces != 0).any(axis=2, keepdims=True)
        require(seen.any(axis=(2, 3, 4)), "faces holds a face that is zero everywhere")
        pixels = np.moveaxis(faces, 2, -1)[seen[:, :, 0]]
        scaling = Standardiser.fit(pixels[:: 1 + len(pixels) // _MOST_PIXELS_MEASURED])
        centre, scale = scaling.centre[:, None, None], scaling.scale[:, None, None]
        scaled = (seen * (faces - centre) / scale).reshape(*faces.shape[:3], -1)
        products = (scaled @ scaled.mT).sum(axis=1) / seen.sum(axis=(1, 2, 3, 4))[:, None, None]
        variances, axes = np.linalg.eigh(products.mean(axis=0, dtype=float))
        whitening = axes / np.sqrt(variances + 1e-6)
        changes = whitening.T @ (products - products.mean(axis=0)) @ whitening
        directions = np.linalg.eigh((changes @ changes).sum(axis=0))[1][:, ::-1]
        levels, modes = self.gain.shape
        mixing = (whitening @ directions[:, :modes]).T.astype(np.float32)
        maps = (mixing @ scaled).reshape(-1, modes, *faces.shape[-2:], 1)
        rms = np.empty((levels, modes), np.float32)
        for level in range(levels):
            rms[level] = np.sqrt(np.mean(maps**2, axis=(0, 2, 3, 4)) / seen.mean())
            maps = _halve(maps)
        self.centre.set_value(centre)
        self.scale.set_value(scale)
        self.mixing.set_value(mixing)
        self.gain.set_value(1 / np.maximum(rms, 1e-6))

    def __call__(self, faces: Array) -> tuple[list[Array], Array, Array]:
        """Each level's windows, the sums of products of modes, and the unmasked area.

        All have the face first and the batch last.
        """
        seen = jnp.any(faces != 0, axis=2, keepdims=True)
        scaled = (faces - self.centre[...][None, None]) / self.scale[...][None, None]
        # A product for each image, and then a plain transpose, is the fastest order on a CPU.
        mixing = jnp.broadcast_to(self.mixing[...], faces.shape[:2] + self.mixing.shape)
        maps = jnp.matmul(mixing, jax.lax.collapse(scaled, 3), precision="highest")
        maps, seen = (
            jax.lax.collapse(x, 1).T.reshape(faces.shape[1], -1, *faces.shape[3:], len(faces))
            for x in (maps * jax.lax.collapse(seen, 3), seen.astype(maps.dtype))
        )
        area = seen.sum(axis=(2, 3))
        windows, sums = [], []
        for level, gain in enumerate(self.gain[...]):
            modes = maps * gain[None, :, None, None, None]
            # With the square of the leading mode, the products include third moments.
            factors = jnp.concatenate([modes, modes[:, :1] ** 2], axis=1)
            for i in range(len(gain) + 1):
                sums.append(4**level * (factors[:, i, None] * factors[:, i:]).sum(axis=(2, 3)))
            maps, seen = _halve(maps), _halve(seen)
            windows.append(jnp.concatenate([_windows(modes, self.kernel), seen], axis=1))
        return windows, jnp.concatenate(sums, axis=1), area


class Trunk(nnx.Module):
    """Convolutions of stride 2, each pooled over the unmasked area.

    A layer sees its level of the `Pyramid` and the layer before. Half of its units are
    rectified and half are squared, since the signal lies in variances and skewnesses.
    The bias multiplies the unmasked fraction, so masked regions give exactly zero.

    Args:
        modes: As in the `Pyramid`.
        levels: Likewise.
        kernel: Likewise.
        filters: Units of each layer.
        rngs: Draws the weights.
    """

    def __init__(
        self, *, modes: int, levels: int, kernel: int, filters: int, rngs: nnx.Rngs
    ) -> None:
        inputs = modes * kernel**2
        weights = jax.random.normal(rngs.params(), (levels, filters, inputs + filters), jnp.float32)
        # Units start mostly on the leading modes and the middle of their window.
        taper = np.exp(-0.5 * (np.arange(kernel) - (kernel - 1) / 2) ** 2)
        size = np.einsum("y,x,m->yxm", taper, taper, 0.4 ** np.arange(modes)).ravel()
        size = np.append(size / np.linalg.norm(size), np.full(filters, 0.3 / filters**0.5))
        weights *= size.astype(np.float32)[None, None]
        bias = np.broadcast_to(np.linspace(0.5, -1.5, filters)[:, None], (levels, filters, 1))
        self.window = Slow(jnp.concatenate([weights[..., :inputs], bias], axis=-1))
        self.carry = Slow(weights[1:, :, inputs:])

    def __call__(self, windows: list[Array], sums: Array, area: Array) -> Float[Array, "batch _"]:
        """The moments of one face: the pyramid's own, then those of each layer."""
        window, carry, pooled = self.window(), self.carry(), [sums]
        squared = (np.arange(window.shape[1]) % 2 == 0)[:, None]
        units = None
        for level, inputs in enumerate(windows):
            linear = jnp.matmul(window[level], jax.lax.collapse(inputs, 1), precision="highest")
            if units is not None:
                before = jnp.log1p(jax.lax.collapse(units, 1))
                linear += jnp.matmul(carry[level - 1], before, precision="highest")
            units = jnp.where(squared, linear**2, jax.nn.relu(linear))
            units = _halve(units.reshape(-1, *inputs.shape[1:]))
            pooled.append(4 ** (level + 2) * units.sum(axis=(1, 2)))
        return jnp.arcsinh(jnp.concatenate(pooled) / area).T


class _FaceNetwork(nnx.Module):
    """A trunk, linear summaries of its standardised moments, and a perceptron on those."""

    def __init__(
        self, *, modes: int, levels: int, kernel: int, filters: int, rngs: nnx.Rngs, **head: int
    ) -> None:
        self.trunk = Trunk(modes=modes, levels=levels, kernel=kernel, filters=filters, rngs=rngs)
        moments = count_moments(modes, levels, filters)
        self.centre = Scaling(jnp.zeros(moments, jnp.float32))
        self.scale = Scaling(jnp.ones(moments, jnp.float32))
        self.projection = Slow(jnp.zeros((moments + 1, head["inputs"])))
        self.head = Perceptron(rngs=rngs, **head)

    def __call__(self, inputs: Any, targets: Array) -> Array:
        scaled = Standardiser(self.centre[...], self.scale[...])(self.trunk(*inputs))
        return self.head(affine(scaled, self.projection()), targets)


class FaceNetworks(nnx.Module):
    """One member of an ensemble: a network for each face, and their targets.

    The sizes are those of `Trunk` and `Perceptron`.
    """

    def __init__(self, *, faces: int, outputs: int, rngs: nnx.Rngs, **sizes: int) -> None:
        self.config = nnx.static(tuple((sizes | {"faces": faces, "outputs": outputs}).items()))
        self.targets = Scaling(jnp.arange(outputs, dtype=jnp.int32))
        self.each = initialise_ensemble(
            rngs.params(), faces, _FaceNetwork, outputs=outputs, **sizes
        )

    def __call__(self, inputs: Any) -> Float[Array, "face batch output"]:
        """Each face's prediction from the output of a `Pyramid`."""
        return self._map(lambda network, face: network(face, self.targets[...]), inputs)

    def moments(self, inputs: Any) -> Float[Array, "face batch moment"]:
        """The output of each face's trunk."""
        return self._map(lambda network, face: network.trunk(*face), inputs)

    def _map(self, function: Callable, inputs: Any) -> Array:
        """One face at a time, recomputed for gradients: that is both smaller and faster."""
        graph, state = nnx.split(self.each)
        one = jax.checkpoint(lambda pair: function(nnx.merge(graph, pair[0]), pair[1]))
        return jax.lax.map(one, (state, inputs))


def count_moments(modes: int, levels: int, filters: int) -> int:
    """The length of the output of a `Trunk`."""
    return levels * ((modes + 1) * (modes + 2) // 2 + filters)


def _halve(images: Any) -> Any:
    """Average `(..., y, x, batch)` over squares of four pixels; an odd side gains a blank edge."""
    *leading, ny, nx, batch = images.shape
    if ny % 2 or nx % 2:
        xp = np if isinstance(images, np.ndarray) else jnp
        images = xp.pad(images, len(leading) * [(0, 0)] + [(0, ny % 2), (0, nx % 2), (0, 0)])
    return images.reshape(*leading, -(-ny // 2), 2, -(-nx // 2), 2, batch).mean(axis=(-4, -2))


def _windows(images: Array, kernel: int) -> Array:
    """Stack along the channels each shift of `(face, channel, y, x, batch)`, at stride 2."""
    for axis in (3, 2):
        size, padding = images.shape[axis], [(0, 0)] * 5
        padding[axis] = (kernel // 2 - 1, kernel // 2 - 1 + size % 2)
        padded = jnp.pad(images, padding)
        shifts = [
            jax.lax.slice_in_dim(padded, i, i + size - 1 + size % 2, 2, axis) for i in range(kernel)
        ]
        images = jnp.concatenate(shifts, axis=1)
    return images
