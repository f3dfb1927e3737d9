"""Where the mocks come from: lognormal skies over the prior, or a suite of N-body runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from jaxlens.analyses.csst.blocks import GROUPS, SkyBlocks
from jaxlens.analyses.csst.config import FIDUCIAL, PRIOR
from jaxlens.analyses.csst.mocks import Mocks
from jaxlens.analyses.csst.observer import Observation
from jaxlens.analyses.csst.sizes import Size
from jaxlens.analyses.job import Job, apply_stages
from jaxlens.analyses.lightcone import FINE_SHELLS, shell_edges
from jaxlens.analyses.suite import Suite
from jaxlens.cosmology import Cosmology
from jaxlens.inference import design_prior
from jaxlens.networks.hybrid import each_sample
from jaxlens.production import draw_mocks
from jaxlens.survey import random_crop

#: The sky group of N-body shells that stands for the observation; it is on the equator.
OBSERVED_GROUP = 13

_LIMITS = np.array(list(PRIOR.values()))


class Set(NamedTuple):
    """The parameters `(mock, 6)`, and what is kept of the mocks, by name."""

    parameters: np.ndarray
    x: dict[str, Any]


class NetworkSets(NamedTuple):
    """The mocks of each network, and how many of the Transformer's train it and do not validate.

    If its mocks are not kept, it has more parameters than maps.
    """

    transformer: Set
    training: int
    hybrid: Set


def draw_parameters(key: Array, count: int, limits: np.ndarray = _LIMITS) -> np.ndarray:
    """`(count, 6)` from the uniform priors."""
    low, high = limits.astype(np.float32).T
    # Kept off the edges by more than the rounding of a change of variables.
    unit = np.asarray(jax.random.uniform(key, (count, len(PRIOR)), jnp.float32, 1e-5, 1 - 1e-5))
    return low + (high - low) * unit


def uniform_prior(limits: np.ndarray = _LIMITS) -> Any:
    """That of Omega_m and sigma8. The other four vary in the mocks, and so are marginalised."""
    import numpyro.distributions as dist

    return dist.Uniform(*limits[:2].T)


def _halved(observation: Observation) -> dict[str, Array]:
    """The maps in half precision, which errs by a thousandth of the noise, and the summaries."""
    return observation.fixed | {"maps": observation.maps.astype(jnp.float16)}


def observing(mocks: Mocks) -> Callable:
    """The stage that turns a key and a noise-free sample into an `Observation`."""
    return Partial(_observe, mocks)


def _observe(mocks: Mocks, sample: tuple[Array, Array]) -> Observation:
    return mocks.observe(*sample)


def _with_own_keys(key: Array, parameters: Array) -> tuple[Array, ...]:
    """Those of the sky and of the survey, as in `Mocks.draw`."""
    return *jax.random.split(key), parameters


def _with_one_key(key: Array, parameters: Any) -> tuple[Any, ...]:
    return key, key, parameters


def _shear(mocks: Mocks, row: tuple[Array, ...]) -> tuple[Array, Array]:
    sky_key, survey_key, parameters = row
    return survey_key, mocks.shear(sky_key, parameters)


def _without_key(sample: tuple[Array, Array]) -> Array:
    return sample[1]


def _signal(mocks: Mocks, sample: tuple[Array, Array]) -> dict[str, Array]:
    return {"signal": mocks.signal(sample[1])}


class LognormalSkies:
    """A new cosmology for every mock. The sets share their stages, so each is compiled once."""

    def __init__(self, mocks: Mocks, size: Size, limits: np.ndarray) -> None:
        self.mocks, self.size, self.limits = mocks, size, limits
        self.prior, self.shear = uniform_prior(limits), Partial(_shear, mocks)

    def fiducial(self, key: Array) -> tuple[np.ndarray, np.ndarray]:
        """One noise-free sample and its parameters: `FIDUCIAL`, where the priors allow."""
        inside = (self.limits[:, 0] < FIDUCIAL) & (self.limits[:, 1] > FIDUCIAL)
        parameters = np.where(inside, FIDUCIAL, self.limits.mean(1))
        rows = _with_one_key(key[None], parameters[None].astype(np.float32))
        return apply_stages([self.shear, Partial(_without_key)], rows)[0], parameters

    def for_networks(self, job: Job, transformer_keys: Array, hybrid_keys: Array) -> NetworkSets:
        """Separate skies for each network."""
        size = self.size
        first = draw_parameters(transformer_keys[0], size.training + size.validation, self.limits)
        rows = self._observed(first if size.keep_maps else first[:256], Partial(_halved))
        maps = job.mocks("transformer", transformer_keys[1], **rows)
        second = draw_parameters(hybrid_keys[0], size.hybrid, self.limits)
        rows = {"simulate": Partial(_with_one_key), "parameters": second}
        then = self.shear, Partial(_signal, self.mocks)
        signal = job.mocks("hybrid", hybrid_keys[1], then=then, **rows)
        return NetworkSets(Set(first, dict(maps)), size.training, Set(second, dict(signal)))

    def for_posteriors(self, job: Job, keys: Array, summarise: Callable) -> tuple[Set, int]:
        """Summaries of further skies, and how many of the last are held out."""
        parameters = draw_parameters(keys[0], self.size.flow + self.size.test, self.limits)
        return self.summarised(job, "posteriors", keys[1], parameters, summarise), self.size.test

    def summarised(
        self, job: Job, name: str, key: Array, parameters: np.ndarray, summarise: Callable
    ) -> Set:
        """The summaries of a sky for each row of parameters."""
        made = job.mocks(name, key, **self._observed(parameters, summarise))
        return Set(parameters, {name: column[:] for name, column in made.items()})

    def _observed(self, parameters: np.ndarray, keep: Callable) -> dict[str, Any]:
        then = self.shear, observing(self.mocks), keep
        return {"simulate": Partial(_with_own_keys), "parameters": parameters, "then": then}


class RunSkies:
    """Every sky group of each run, with other crops, noise and lognormal remainders."""

    def __init__(self, mocks: Mocks, size: Size, suite: Suite) -> None:
        self.mocks, self.size, self.suite = mocks, size, suite
        self.prior = design_prior(suite.parameters[:, :2], suite.labels)
        self.z_edges = shell_edges(FINE_SHELLS, float(mocks.z_edges[mocks.near]))
        self.cut = Partial(_cut, mocks.blocks(), mocks, self.z_edges)

    def fiducial(self, key: Array) -> tuple[np.ndarray, np.ndarray]:
        """One noise-free sample and its parameters, of the held-out run nearest to `FIDUCIAL`."""
        run = self.suite.nearest(dict(zip(PRIOR, FIDUCIAL[:3], strict=False)))
        rows = self._cutting(np.array([run]))
        gamma = draw_mocks(key, then=[Partial(_one_sample, self.mocks, key)], **rows)
        return gamma[0], rows["parameters"][0]

    def for_networks(self, job: Job, transformer_keys: Array, hybrid_keys: Array) -> NetworkSets:
        """The same runs for both networks. A tenth of their cosmologies validate."""
        wanted = max(self.size.training + self.size.validation, self.size.hybrid)
        made = self._make(job, "compressors", transformer_keys[1], wanted, Partial(_for_networks))
        labels = self.suite.labels[self.suite.parts["compressors"]]
        runs = labels.searchsorted(round(0.9 * (labels[-1] + 1)))
        return NetworkSets(made, int(runs * len(made.parameters) // len(labels)), made)

    def for_posteriors(self, job: Job, keys: Array, summarise: Callable) -> tuple[Set, int]:
        """Summaries of the other runs, and how many of the last mocks are held out."""
        keep = Partial(_for_posteriors, summarise)
        flow = self._make(job, "posteriors", keys[0], self.size.flow, keep)
        test = self._make(job, "tests", keys[1], self.size.test, keep)
        joined = jax.tree.map(lambda *parts: np.concatenate([x[:] for x in parts]), flow, test)
        return joined, len(test.parameters)

    def _make(self, job: Job, part: str, key: Array, wanted: int, keep: Callable) -> Set:
        suite = self.suite
        runs, count = suite.parts[part], GROUPS * suite.draws(part, wanted / GROUPS)
        rows, then = self._cutting(runs), [_Samples(self.mocks, keep, count)]
        made = job.mocks(part, key, suite.origins(runs), then=then, **rows)
        columns = {name: column.merged() for name, column in made.items()}
        return Set(rows["parameters"].repeat(count, axis=0), columns)

    def _cutting(self, runs: np.ndarray) -> dict[str, Any]:
        suite, nside = self.suite, self.mocks.nside
        assert nside is not None
        rows = {"simulate": self.cut, "parameters": suite.parameters[runs, : len(PRIOR)]}
        return rows | suite.reading(runs, nside, self.z_edges)


def _cut(
    blocks: SkyBlocks, mocks: Mocks, z_edges: Any, key: Array, parameters: Any, delta: Any
) -> tuple[Any, ...]:
    """A run's key, parameters and blocks, and the model of the rest of its matter."""
    cut = blocks(Cosmology(*parameters), delta, z_edges, mocks.survey)
    return key, parameters, cut, mocks.model(parameters)


def _sample(mocks: Mocks, key: Array, parameters: Array, blocks: Array, model: Any) -> Array:
    crop_key, rest_key = jax.random.split(key)
    crops = random_crop(crop_key, blocks, mocks.crop.shape)
    return crops + mocks.shear(rest_key, parameters, model)


def _one_sample(mocks: Mocks, key: Array, cut: tuple[Any, ...]) -> Array:
    _, parameters, blocks, model = cut
    return _sample(mocks, key, parameters, blocks[OBSERVED_GROUP], model)


class _Samples(eqx.Module):
    """Turns a run's blocks into what `keep` makes of each of `count` samples."""

    mocks: Mocks
    keep: Callable
    count: int = eqx.field(static=True)

    def __call__(self, cut: tuple[Any, ...]) -> dict[str, Array]:
        (key, parameters, blocks, model), mocks = cut, self.mocks

        def one(index: Array) -> dict[str, Array]:
            sky_key, survey_key = jax.random.split(jax.random.fold_in(key, index))
            gamma = _sample(mocks, sky_key, parameters, blocks[index % GROUPS], model)
            return self.keep(mocks.observe(survey_key, gamma), mocks.signal(gamma))

        return each_sample(one, jnp.arange(self.count))


def _for_networks(observation: Observation, signal: Array) -> dict[str, Array]:
    return _halved(observation) | {"signal": signal}


def _for_posteriors(summarise: Callable, observation: Observation, _: Array) -> dict[str, Array]:
    return summarise(observation)
