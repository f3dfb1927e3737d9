"""A trained ensemble of likelihoods, and the posterior that it gives with a prior."""

import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens import storage
from jaxlens._arrays import Values, is_traced, nan_unless, require, whole_number
from jaxlens.inference import importance
from jaxlens.inference.baseline import Baseline
from jaxlens.inference.nuts import Chains, require_reach, sample_nuts
from jaxlens.inference.posterior import (
    AbstractPosterior,
    OutOfRangeWarning,
)
from jaxlens.inference.prior import (
    NEWEST_VERSION,
    Prior,
    from_quantiles,
    read_prior,
    stored_version,
)
from jaxlens.inference.quasi_random import unit_cube
from jaxlens.inference.region import Region, excludes
from jaxlens.inference.sampling import ConvergenceError, ConvergenceWarning, in_threads
from jaxlens.networks import History, Standardiser, initialise_ensemble
from jaxlens.networks.flows import MaskedAutoregressiveFlow
from jaxlens.networks.mixture import MixtureDensity
from jaxlens.storage import field_arrays, read_field

DENSITIES: dict[str, Any] = {"maf": MaskedAutoregressiveFlow, "mdn": MixtureDensity}

_KIND = "nle_posterior"
_ROWS_AT_ONCE = 512
_LARGEST_ERROR = 0.03
#: The shares of a posterior, and of a prior, that may lie away from the simulations.
_MOST_POSTERIOR_BEYOND, _MOST_PRIOR_BEYOND = 0.05, 1 / 3


class ExtrapolationWarning(OutOfRangeWarning):
    """A prior or a posterior reaches parameters that were not simulated."""


class _Model(NamedTuple):
    """A posterior without its history, whose varying length would force new compilations."""

    networks: Any
    weights: Any
    baseline: Baseline
    prior: Prior
    region: Region


class _Fit(NamedTuple):
    """What importance sampling finds for an observation; on the host, proposals vary in size."""

    log_evidence: Any
    error: Any
    proposal: Any
    beyond: Any


class LikelihoodPosterior(AbstractPosterior):
    """A learned likelihood p(x | theta) times a prior, as `fit_nle` returns it.

    `log_prob` and `sample` use adaptive importance sampling, which suits separate or curved
    modes of up to about 5 parameters, and nearly Gaussian ones of up to about 16. `nuts` suits
    one mode of any number. Observations are checked as by `NeuralPosterior`.

    If importance sampling fails its checks, `ConvergenceError` is raised. Only for an observation
    far outside the simulations does `sample` still return points, with a `ConvergenceWarning`.
    An `ExtrapolationWarning` is given if over 5% of a posterior lies away from the simulations.

    It is a pytree, so pass it through `jit` as an argument. Traced calls cannot raise: where
    importance sampling fails they give NaN. Untraced ones are faster, since they use every
    core, compile once for all batch shapes, and remember the evidence of recent observations.

    Attributes:
        networks: The members' densities, stacked.
        weights: Each member's share of the likelihood, (member,).
        baseline: The scaling, and the Gaussian fit that the members correct.
        prior: The prior; every sample lies within its edges.
        design: The distinct parameters that were simulated, (simulation, parameter).
        region: Their neighbourhood.
        x_range: The least and greatest simulated value of each feature.
        history: The losses, (member, epoch). They are -log q(x | theta), up to a constant.
    """

    networks: MaskedAutoregressiveFlow | MixtureDensity
    weights: np.ndarray | Array
    baseline: Baseline
    prior: Prior
    design: np.ndarray | Array
    region: Region
    x_range: np.ndarray | Array
    history: History

    def log_likelihood(self, theta: Values, x_observed: Values) -> Float[Array, "..."]:
        """The ensemble's log p(x | theta), whatever the prior; shapes are as in `log_prob`.

        It is the density of the features that `fit_nle` models: of the data themselves,
        unless some were redundant or so many that they were summarised.
        """
        return self._evaluate(*self._paired(theta, self._observation(x_observed)), 0)

    def log_evidence(self, x_observed: Values) -> Float[Array, "..."]:
        """The log of the likelihood's mean over the prior, for each observation."""
        x = self._observation(x_observed)
        return jax.device_put(self._fit(x).log_evidence.reshape(x.shape[:-1]))

    def log_prob(self, theta: Values, x_observed: Values) -> Float[Array, "..."]:
        """The normalised log density; -inf outside the prior.

        The evidence is integrated on fixed nodes, so the result is repeatable and does not
        depend on the rest of the batch.

        Args:
            theta: Shape (..., parameter).
            x_observed: Shape (..., feature). The leading axes of the two broadcast, so
                the result of `sample` pairs with `x_observed[..., None, :]`.
        """
        theta, x = self._paired(theta, self._observation(x_observed))
        return _minus(self._evaluate(theta, x, 1), self._fit(x).log_evidence.reshape(x.shape[:-1]))

    def sample(
        self, key: Array, x_observed: Values, n: int | np.integer
    ) -> Float[Array, "... n parameter"]:
        """Draw `n` samples for each observation of shape (..., feature).

        They are resampled from so many weighted points that they are independent, except
        that up to 2% may repeat their neighbour. They cannot be differentiated.
        """
        x = self._observation(x_observed)
        excused = False if is_traced(x, self.x_range) else self._remote(x).any(axis=1)
        return self._draw(key, x, whole_number("n", n), self._fit(x, excused), excused)[0]

    def sample_with_log_prob(
        self, key: Array, x_observed: Values, n: int | np.integer
    ) -> tuple[Float[Array, "... n parameter"], Float[Array, "... n"]]:
        """The samples of `sample`, and their log densities at no extra cost."""
        x = self._observation(x_observed)
        return self._draw(key, x, whole_number("n", n), self._fit(x))

    def nuts(self, key: Array, x_observed: Values, n: int | np.integer, **options: Any) -> Chains:
        """Run checked NUTS chains of `n` draws each, for each observation.

        The chains start from importance samples, and fail their check if they never reach over
        5% of those, as when all of them sit in one of several modes.

        Args:
            key: Decides the starting points and the draws.
            x_observed: Shape (..., feature).
            n: Draws from each chain.
            **options: Those of `sample_nuts`. `warmup` is 100 by default.
        """
        x = self._observation(x_observed)
        start_key, key = jax.random.split(key)
        with warnings.catch_warnings():
            # A rough start will do, and the chains have checks of their own.
            warnings.simplefilter("ignore", ConvergenceWarning)
            start = np.asarray(
                self._draw(start_key, x, 256, self._fit(x, True, retry=False), True)[0]
            )
        # Neighbours may be repeats.
        start = start[..., np.arange(256).reshape(-1, 4).T.ravel(), :]
        options = {"warmup": 100, "start": start, **options}
        chains = sample_nuts(
            key, _log_likelihood, self.prior, n, context=self._model(), x_observed=x, **options
        )
        return require_reach(chains, start)

    def with_prior(self, prior: Any) -> "LikelihoodPosterior":
        """The same likelihood with another prior; see `Prior.from_numpyro`.

        An `ExtrapolationWarning` is given if over a third of it lies away from the simulations.
        """
        prior, size = Prior.from_numpyro(prior), self.prior.dimensions
        require(prior.dimensions == size, f"prior has {prior.dimensions} parameters, not {size}")
        draws = from_quantiles(prior, unit_cube(np.random.default_rng(0), 1024, size))
        beyond = np.mean(np.asarray(excludes(self.region, draws)))
        if beyond > _MOST_PRIOR_BEYOND:
            warnings.warn(
                f"{beyond:.0%} of the prior lies away from every simulation. The likelihood is "
                "only extrapolated there, and may miss a mode: narrow the prior, or simulate more",
                ExtrapolationWarning,
                stacklevel=3,
            )
        return replace(self, prior=prior)

    def member(self, index: int | np.integer) -> "LikelihoodPosterior":
        """The posterior from one member alone: the ensemble with all its weight on that one."""
        return replace(self, weights=np.eye(len(self.weights), dtype=self.weights.dtype)[index])

    def save(
        self,
        path: str | os.PathLike,
        *,
        metadata: Mapping[str, Any] | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write everything, prior and scaling included, in the format of `jaxlens.storage`.

        `metadata` holds JSON values, such as the parameters' names, seeds and configuration. It
        is stored under "user" in the file's own.
        """
        arrays = storage.module_arrays(self.networks, "networks/")
        arrays |= field_arrays(self, "weights", "baseline", "prior", "design", "region")
        arrays |= field_arrays(self, "x_range", "history")
        (density,) = (name for name, kind in DENSITIES.items() if isinstance(self.networks, kind))
        header = {"density": density, "config": self.networks.config, "user": metadata or {}}
        version = stored_version(self.prior)
        storage.save(path, _KIND, arrays, header, version=version, overwrite=overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike) -> "LikelihoodPosterior":
        """Read a file written by `save`."""
        arrays, metadata, version = storage.load(path, _KIND, version=NEWEST_VERSION)
        read, members = partial(read_field, arrays), len(arrays["weights"])

        def build() -> Any:
            kind = DENSITIES[metadata["density"]]
            return initialise_ensemble(jax.random.key(0), members, kind, **metadata["config"])

        names = ("x_scaling", "theta_scaling")
        scalings = {name: read(Standardiser, f"baseline/{name}") for name in names}
        return cls(
            storage.restore_module(build, arrays, "networks/"),
            arrays["weights"],
            read(Baseline, "baseline", **scalings),
            read_prior(arrays, version),
            arrays["design"],
            read(Region, "region"),
            arrays["x_range"],
            read(History, "history"),
        )

    def _model(self) -> _Model:
        return _Model(self.networks, self.weights, self.baseline, self.prior, self.region)

    def _evaluate(self, theta: Any, x: Any, which: int) -> Array:
        """The log likelihood (0) or its product with the prior (1), in blocks of one size."""
        model = self._model()
        if is_traced(model, theta, x):
            return _densities(model, theta, x)[which]
        batch = np.broadcast_shapes(theta.shape[:-1], x.shape[:-1])
        size = math.prod(batch)
        theta, x = (np.broadcast_to(a, (1, *batch, a.shape[-1])) for a in (theta, x))

        def block(first: int) -> tuple[Array, Array]:
            rows = np.unravel_index((first + np.arange(_ROWS_AT_ONCE)) % size, (1, *batch))
            return _densities(model, theta[rows], x[rows])

        blocks = [pair[which] for pair in in_threads(block, range(0, size, _ROWS_AT_ONCE))]
        return jax.device_put(np.ravel(blocks)[:size].reshape(batch))

    def _fit(self, x: Any, excused: Any = False, retry: bool = True) -> _Fit:
        """Adapt to each observation and check the result, which has one leading axis."""
        require(x.size > 0, "x_observed holds no observations")
        model = self._model()
        if is_traced(model, x):
            nodes = importance.standard_nodes(self.prior.dimensions, np.dtype(x.dtype))
            return _fit_traced(model, x.reshape(-1, x.shape[-1]), nodes)
        rows = np.asarray(x).reshape(-1, x.shape[-1])
        fits = in_threads(lambda r: _remembered_fit(self, r.tobytes(), r.dtype, retry), rows, 2)
        fit = _stack([each._replace(proposal=None) for each in fits])
        _check(
            ~(fit.error <= _LARGEST_ERROR),
            excused & np.isfinite(fit.error),
            f"the evidence is uncertain by over {_LARGEST_ERROR:.0%}",
        )
        if (beyond := fit.beyond > _MOST_POSTERIOR_BEYOND).any():
            warnings.warn(
                f"up to {fit.beyond.max():.0%} of the posterior lies away from every simulation, "
                f"for {_which(beyond)}. The likelihood is only extrapolated there: see "
                "propose_simulations",
                ExtrapolationWarning,
                stacklevel=5,
            )
        return fit._replace(proposal=[each.proposal for each in fits])

    def _draw(self, key: Array, x: Any, n: int, fit: _Fit, excused: Any = False) -> tuple:
        model, chunks = self._model(), math.ceil(n / importance.CHUNK)
        traced, each = is_traced(model, key, x), math.ceil(n / chunks)
        rows = (x if traced else np.asarray(x)).reshape(-1, x.shape[-1])
        labels = np.arange(len(rows) * chunks)
        draw = partial(_draw_chunk, key, each, traced)
        if traced:
            proposals = fit.proposal
            if isinstance(proposals, list):
                proposals = _stack([importance.padded(proposal) for proposal in proposals])
            jobs = jax.tree.map(lambda a: a[labels // chunks], (rows, proposals))
            theta, density, effective = jax.lax.map(partial(draw, model), (labels, *jobs))
        else:
            jobs = [(k, rows[k // chunks], fit.proposal[k // chunks]) for k in labels]
            drawn = in_threads(lambda job: draw(_resident(self), job), jobs, 2)
            theta, density, effective = _stack(drawn)
        density = density - fit.log_evidence[labels // chunks, None]
        enough = 2 * effective >= each
        if traced:
            theta = nan_unless(enough[:, None, None] & ~jnp.isnan(density[:, :1, None]), theta)
            density = nan_unless(enough[:, None], density)
        else:
            failed = ~enough.reshape(-1, chunks).all(axis=1)
            _check(failed, excused, "the effective sample size is under half the number of samples")
        theta, density = (
            a[:, :each].reshape(len(rows), chunks * each, -1)[:, :n] for a in (theta, density)
        )
        batch = x.shape[:-1]
        return jax.device_put((theta.reshape(*batch, n, -1), density.reshape(*batch, n)))


def _which(rows: np.ndarray) -> str:
    return f"{rows.sum()} of {len(rows)} observations (first number {rows.argmax()})"


def _check(failed: np.ndarray, excused: Any, cause: str) -> None:
    """Raise if any observation failed, or only warn if all of those are excused."""
    if failed.any():
        message = (
            f"importance sampling did not converge for {_which(failed)}: {cause}. Infer fewer "
            "parameters, narrow the prior, or use nuts if there is one mode"
        )
        if np.any(failed & np.logical_not(excused)):
            raise ConvergenceError(message)
        warnings.warn(message, ConvergenceWarning, stacklevel=6)


def _stack(trees: list) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _log_likelihood(theta: Array, model: _Model, x: Array) -> Array:
    value, condition, log_det = model.baseline(theta, x)

    def weighted(pair: tuple) -> Array:
        member, weight = pair
        return jax.lax.cond(
            weight > 0,
            lambda: (member.log_prob(value, condition) + jnp.log(weight)).astype(value.dtype),
            lambda: jnp.full(value.shape[:-1], -jnp.inf, value.dtype),
        )

    # On a CPU, many rows are quicker one member at a time, and a single row all at once.
    each = partial(jax.lax.map, weighted) if value.ndim > 1 else jax.vmap(weighted)
    return jax.nn.logsumexp(each((model.networks, model.weights)), axis=0) + log_det


def _target(model: _Model, x: Any) -> Callable:
    # Repeating the observation lets the samplers and log_prob share one compiled program.
    return lambda theta: _densities(model, theta, x[None].repeat(len(theta), axis=0))[1]


@jax.jit
def _minus(a: Array, b: Array) -> Array:
    return jnp.subtract(*jnp.broadcast_arrays(a, b))


@jax.jit
def _densities(model: _Model, theta: Array, x: Array) -> tuple[Array, Array]:
    likelihood, prior = jnp.broadcast_arrays(
        _log_likelihood(theta, model, x), model.prior.log_prob(theta)
    )
    # Infinite parameters give a likelihood of NaN.
    return likelihood, jnp.where(prior == -jnp.inf, -jnp.inf, likelihood + prior)


@jax.jit
def _summarise(region: Region, found: importance.Evidence) -> _Fit:
    beyond = (found.weights * excludes(region, found.theta)).sum()
    return _Fit(found.log_value, found.error, found.proposal, beyond)


def _resident(posterior: LikelihoodPosterior) -> _Model:
    """The model on the device, so that a sampler's many short calls need not copy it."""
    return _placed(posterior, jax.config.read("jax_enable_x64"))


@lru_cache(maxsize=8)
def _placed(posterior: LikelihoodPosterior, x64: bool) -> _Model:
    return jax.device_put(posterior._model())


@lru_cache(maxsize=4096)
def _remembered_fit(posterior: LikelihoodPosterior, x: bytes, dtype: np.dtype, retry: bool) -> _Fit:
    """Densities and samples of one observation are usually asked for in separate calls."""
    nodes = importance.standard_nodes(posterior.prior.dimensions, dtype)
    model = _resident(posterior)
    target = _target(model, np.frombuffer(x, dtype))
    found = importance.integrate(target, model.prior, nodes, traced=False, retry=retry)
    return jax.device_get(_summarise(model.region, found))


@jax.jit
def _fit_traced(model: _Model, rows: Array, nodes: Array) -> _Fit:
    def fit_row(x: Array) -> _Fit:
        fixed = jax.lax.stop_gradient((model, x))
        found = importance.integrate(_target(*fixed), fixed[0].prior, nodes, traced=True)
        fit = _summarise(fixed[0].region, found)
        # The derivative of the log evidence is the posterior mean of that of the log target.
        density = jnp.where(found.weights > 0, _target(model, x)(found.theta), 0)
        mean = (found.weights * density).sum()
        value = fit.log_evidence + (mean - jax.lax.stop_gradient(mean))
        return fit._replace(log_evidence=nan_unless(fit.error <= _LARGEST_ERROR, value))

    return jax.lax.map(fit_row, rows)


@jax.custom_jvp
def _constant(tree: Any) -> Any:
    return tree


@_constant.defjvp
def _refuse_derivative(primals: tuple, tangents: tuple) -> tuple:
    raise TypeError("resampled points have no derivative: differentiate log_prob instead")


def _draw_chunk(key: Array, n: int, traced: bool, model: _Model, job: tuple) -> tuple:
    """Samples, their unnormalised log densities, and the effective size of their source."""
    model, (label, x, proposal) = _constant((model, job)) if traced else (model, job)
    return importance.resample(key, label, _target(model, x), model.prior, proposal, n, traced)
