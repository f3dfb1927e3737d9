"""A compressor that joins fixed summaries of a sample with what a network finds in its maps."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxlens import storage
from jaxlens._arrays import Values, as_floating, is_traced, require, require_good_pixels
from jaxlens._device import on_cpu
from jaxlens.networks.data import Standardiser, map_batches
from jaxlens.networks.flows import Flow
from jaxlens.networks.octaves import OctaveUnits
from jaxlens.networks.ridge import affine, tame
from jaxlens.networks.rows import count_rows
from jaxlens.networks.stem import Scaling, Slow

_KIND = "hybrid-compressor"
#: Keeps the stretched parameters finite at and beyond the ends of their range.
_EDGE = 1e-4
ROWS_AT_ONCE = 32


class InformationHead(nnx.Module):
    """Turns features into a summary, and bounds the information that the summary holds.

    Args:
        features: The length of the input.
        parameters: How many are to be constrained.
        summaries: The length of the summary, at least `parameters`.
        width: Linear combinations of the features, and units in each layer after them.
        rngs: Draws the weights.
    """

    def __init__(
        self, *, features: int, parameters: int, summaries: int, width: int, rngs: nnx.Rngs
    ) -> None:
        def fixed(*shape: int) -> Scaling:
            return Scaling(jnp.zeros(shape, jnp.float32))

        self.centre, self.scale = fixed(features), fixed(features)
        self.whitening = fixed(features, features)
        self.projection = Slow(jnp.zeros((features, width)))
        self.middle, self.reach = fixed(parameters), fixed(parameters)
        self.regression, self.root = fixed(width + 1, parameters), fixed(parameters, parameters)
        self.layers = nnx.List([nnx.Linear(width, width, rngs=rngs) for _ in range(2)])
        self.last = nnx.Linear(width, summaries, rngs=rngs)
        self.last.kernel[...] *= np.arange(summaries)[None] >= parameters
        self.flow = Flow(parameters, summaries, blocks=2, rngs=rngs)

    def __call__(self, features: Array) -> Float[Array, "row summary"]:
        """The summaries of `(row, feature)`. The first estimate the stretched parameters."""
        scaled = Standardiser(self.centre[...], self.scale[...])(features)
        hidden = linear = tame(scaled @ self.whitening[...] @ self.projection())
        for layer in self.layers:
            hidden += jax.nn.silu(layer(hidden))
        corrections, rest = jnp.split(self.last(hidden), [len(self.root[...])], axis=1)
        estimates = affine(linear, self.regression[...]) + corrections @ self.root[...].T
        return jnp.concatenate([estimates, rest], axis=1)

    def loss(self, features: Array, theta: Array) -> Float[Array, ""]:
        """Minus the flow's mean log probability, over that of a prior uniform on theta's range.

        Up to a constant, that is minus a lower bound on the mutual information of the summary
        and the parameters.
        """
        summary, stretched, root = self(features), self.stretch(theta), self.root[...]
        offsets = (stretched - summary[:, : len(root)]) @ jnp.linalg.inv(root).T
        log_prior = jax.scipy.stats.norm.logpdf(stretched).sum(axis=1)
        log_prob = self.flow.log_prob(offsets, summary) - jnp.log(jnp.diag(root)).sum()
        return jnp.mean(log_prior - log_prob)

    def stretch(self, theta: Any) -> Array:
        """Take a uniform distribution over the range of the parameters to a unit normal."""
        unit = Standardiser(self.middle[...], self.reach[...])(theta)
        return math.sqrt(2) * jax.lax.erf_inv(jnp.clip(unit, _EDGE - 1, 1 - _EDGE))


class HybridCompressor(nnx.Module):
    """The result of `fit_hybrid_compressor`, whose arguments these are. Call it on samples.

    Args:
        shape: That of the maps of one sample, `(block, map, ny, nx)`.
        spin: 2 for complex shear, and 0 for real maps.
        fixed: The length of the fixed summary.
    """

    def __init__(
        self,
        *,
        shape: tuple[int, ...],
        spin: int,
        fixed: int,
        parameters: int,
        summaries: int,
        modes: int,
        octaves: int,
        units: int,
        width: int,
        rngs: nnx.Rngs,
    ) -> None:
        stem = {"modes": modes, "octaves": octaves, "units": units}
        head = {"parameters": parameters, "summaries": summaries, "width": width}
        self.config = nnx.static(
            tuple(({"shape": shape, "spin": spin, "fixed": fixed} | stem | head).items())
        )
        self.stem = OctaveUnits(**stem, rngs=rngs) if octaves else None
        self.head = InformationHead(features=fixed + octaves * (units + 1), **head, rngs=rngs)

    def __call__(self, maps: Values, fixed: Values) -> Float[Array, "... summary"]:
        """Compress samples with any leading axes; this can be traced.

        The result is data for `fit_npe`. Give that other simulations than those which trained
        the compressor, and not merely other noise, or its posterior will be too narrow.

        Args:
            maps: `(..., block, map, ny, nx)`, zero where masked.
            fixed: Their fixed summary, `(..., feature)`.
        """
        maps, fixed = as_floating("maps", maps), as_floating("fixed", fixed)
        self.check_shapes(maps, fixed)
        require_good_pixels("maps", maps)
        summary = _compress(*nnx.split(self), maps, fixed)
        if not is_traced(summary):
            message = "fixed holds NaN or infinite values, or a sample's maps are zero everywhere"
            require(np.isfinite(summary), message)
        return summary

    def summarise(self, maps: Any, fixed: Any) -> Float[np.ndarray, "row summary"]:
        """Compress rows a batch at a time, so that they may be on disk.

        Unlike `Compressor.summarise`, this cannot recognise the rows of the training.
        """
        count_rows("maps and fixed", (maps, fixed))
        self.check_shapes(maps, fixed)
        require(len(fixed.shape) == 2, f"fixed must be (row, feature), not {fixed.shape}")
        return map_batches(lambda batch, _: self(*batch), (maps, fixed), ROWS_AT_ONCE)

    def check_shapes(self, maps: Any, fixed: Any) -> None:
        """Raise unless these are samples like those of the training."""
        config = dict(self.config)
        if (maps.shape[-4:], 2 * (maps.dtype.kind == "c")) != (config["shape"], config["spin"]):
            raise ValueError(
                f"maps must be {'complex' if config['spin'] else 'real'} and end in "
                f"{config['shape']}, not {maps.dtype} of shape {maps.shape}"
            )
        if (
            fixed.shape != (wanted := (*maps.shape[:-4], config["fixed"]))
            or fixed.dtype.kind == "c"
        ):
            raise ValueError(f"fixed must be real and of shape {wanted}, not {fixed.shape}")

    def features(self, maps: Array, fixed: Array) -> Float[Array, " feature"]:
        """The fixed summary of one sample, followed by its learnt statistics."""
        return fixed if self.stem is None else jnp.concatenate([fixed, self.stem(maps)])

    def save(
        self,
        path: str | os.PathLike,
        *,
        overwrite: bool = False,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the sizes, weights and scales, in the format of `jaxlens.storage`.

        The arguments are those of `Compressor.save`.
        """
        storage.save_module(
            path, _KIND, self, dict(self.config), overwrite=overwrite, metadata=metadata
        )

    @classmethod
    def load(cls, path: str | os.PathLike) -> Any:
        """Read a file written by `save`."""
        return storage.load_module(path, _KIND, cls)


def each_sample(function: Callable, *rows: Any) -> Any:
    """Map over the first axis: in turn on a CPU, whose cache holds one sample, else at once."""
    if on_cpu():
        return jax.lax.map(lambda row: function(*row), rows)
    return jax.vmap(function)(*rows)


@functools.partial(jax.jit, static_argnums=0)
def _compress(graph: Any, state: Any, maps: Array, fixed: Array) -> Array:
    model, batch = nnx.merge(graph, state), fixed.shape[:-1]
    rows = maps.reshape(-1, *maps.shape[-4:]), fixed.reshape(math.prod(batch), fixed.shape[-1])
    with jax.default_matmul_precision("highest"):
        return model.head(each_sample(model.features, *rows)).reshape(*batch, -1)
