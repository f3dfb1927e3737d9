"""Sets of mocks: their parameters, their summaries, and the compressors that they train."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxlens.analyses.des.mocks import FIDUCIAL, FOOTPRINTS, Mocks
from jaxlens.analyses.des.sizes import Size
from jaxlens.analyses.runs import stack_batches
from jaxlens.cosmology import PowerTable
from jaxlens.inference import quasi_random_design
from jaxlens.networks import Compressor, fit_cnn_compressor, fit_mlp_compressor
from jaxlens.networks.data import host_rng
from jaxlens.survey import des_y3_priors

#: The parameters that each compressor estimates.
TARGETS = ("Omega_m", "S8", "w0", "A_IA")

#: These are drawn anew for every mock. The others belong to its sky.
_PER_MOCK = ("A_IA", "m_1", "m_2", "m_3", "m_4")


class Design(NamedTuple):
    """Parameters by name: `(sky,)`, or `(sky, draw, footprint)` for those of a mock."""

    skies: dict[str, np.ndarray]
    mocks: dict[str, np.ndarray]

    @classmethod
    def draw(cls, key: Array, skies: int, draws: int = 1) -> "Design":
        """Spread the parameters evenly over the priors."""
        priors, keys = des_y3_priors(), jax.random.split(key, 3)
        own = [priors.pop(name) for name in _PER_MOCK]
        shared = quasi_random_design(keys[0], list(priors.values()), skies).astype(np.float32)
        rows = quasi_random_design(keys[1], own, skies * draws * FOOTPRINTS).astype(np.float32)
        # Two such sequences are correlated row by row, until one is shuffled.
        columns = host_rng(keys[2]).permutation(rows).T.reshape(-1, skies, draws, FOOTPRINTS)
        return cls(
            dict(zip(priors, shared.T, strict=True)), dict(zip(_PER_MOCK, columns, strict=True))
        )

    @classmethod
    def fiducial(cls, skies: int) -> "Design":
        """The same parameters for every mock."""
        values = {name: float(prior.mean) for name, prior in des_y3_priors().items()} | FIDUCIAL
        own = {n: np.full((skies, 1, FOOTPRINTS), values.pop(n), np.float32) for n in _PER_MOCK}
        return cls({name: np.full(skies, v, np.float32) for name, v in values.items()}, own)

    @property
    def shape(self) -> tuple[int, ...]:
        """`(sky, draw, footprint)`."""
        return self.mocks["A_IA"].shape

    @property
    def groups(self) -> np.ndarray:
        """The sky behind each mock."""
        return np.indices(self.shape)[0].ravel()

    def row(self, sky: Any, draw: int = 0) -> dict[str, Any]:
        """The parameters of one draw on one sky."""
        return {name: x[sky] for name, x in self.skies.items()} | {
            name: x[sky, draw] for name, x in self.mocks.items()
        }

    def table(self, names: tuple[str, ...]) -> np.ndarray:
        """`(mock, name)`."""
        columns = {name: x[self.groups] for name, x in self.skies.items()} | self.mocks
        return np.column_stack([columns[name].ravel() for name in names])


def simulate(
    key: Array,
    mocks: Mocks,
    design: Design,
    keep: Callable[[Array], Any],
    label: str | None = None,
    *,
    source_bias: float = 1.0,
    power: PowerTable | None = None,
    **options: Any,
) -> Any:
    """Stack what `keep` makes of each draw's four footprints, in the rows of `design.table`.

    A sky's mocks depend on the key and its own row alone. `label` and `options` are
    those of `stack_batches`.
    """
    skies, draws, _ = design.shape

    def make(rows: np.ndarray) -> Any:
        sky_key, *noise_keys = jax.random.split(jax.random.fold_in(key, rows[0]), 1 + draws)
        sky = mocks.sky(sky_key, design.row(rows[0]), power)
        kept = [
            keep(mocks.observe(noise_key, sky, design.row(rows[0], draw), source_bias))
            for draw, noise_key in enumerate(noise_keys)
        ]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[None], *jax.device_get(kept))

    stacked = stack_batches(make, skies, 1, label, **options)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), stacked)


def on_disk(folder: Path) -> Callable[[tuple[int, ...], Any], np.ndarray]:
    """Allocates arrays in nameless files, which vanish however the run ends."""

    def allocate(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        with tempfile.TemporaryFile(dir=folder) as file:
            return np.memmap(file, dtype, "w+", shape=shape)

    return allocate


def train_compressors(
    key: Array, mocks: Mocks, summaries: Any, size: Size, scratch: Path, progress: bool
) -> dict[str, Compressor]:
    """Fit a compressor to each summary, on skies that serve nothing else, kept in `scratch`."""
    keys = jax.random.split(key, 3)
    design = Design.draw(keys[0], size.compressor_skies, size.compressor_draws)
    label = "simulating for the compressors" if progress else None
    options: dict[str, Any] = {"threads": size.threads, "allocate": on_disk(scratch)}
    x = simulate(keys[1], mocks, design, summaries, label, **options)
    return fit_compressors(keys[2], design, x, summaries.faces.sky_fraction, size, progress)


def fit_compressors(
    key: Array, design: Design, x: dict[str, Any], sky_fraction: Array, size: Size, progress: bool
) -> dict[str, Compressor]:
    """Fit a compressor to each of the results of `Summaries`."""
    theta = design.table(TARGETS)

    def fit(key: Array, name: str) -> Compressor:
        options: dict[str, Any] = {"groups": design.groups}
        options["progress"] = progress and f"compressor of {name}"
        if name == "cnn":
            return fit_cnn_compressor(key, theta, x[name], sky_fraction, **options | size.cnn)
        return fit_mlp_compressor(key, theta, x[name], **options | size.mlp)

    return {name: fit(k, name) for k, name in zip(jax.random.split(key, len(x)), x, strict=True)}
