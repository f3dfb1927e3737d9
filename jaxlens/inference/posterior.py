"""A trained neural posterior: sampling, densities, saving and loading."""

import os
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxlens import storage
from jaxlens._arrays import Values, as_floating, is_traced, require, whole_number
from jaxlens.inference.conditioning import Conditioning
from jaxlens.inference.prior import (
    NEWEST_VERSION,
    Prior,
    bound,
    is_outside,
    log_stretch,
    read_prior,
    stored_version,
    unbound,
)
from jaxlens.networks import Flow, History, Standardiser
from jaxlens.networks.flows import (
    Body,
    body_from_noise,
    body_of,
    body_to_noise,
    draw_noise,
    embed,
    normal_log_prob,
)
from jaxlens.storage import field_arrays, read_field

_KIND = "npe_posterior"

#: An observation is unusual beyond this fraction of a feature's range from either end.
_MARGIN = 0.25

type _Parts = tuple[Flow, Prior, Conditioning, Any]


class AbstractPosterior(eqx.Module):
    """The checks on arguments that every trained posterior makes, given `prior` and `x_range`."""

    def __hash__(self) -> int:
        # jax.jit(posterior.sample) hashes the posterior, and arrays have no hash.
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def _paired(self: Any, theta: Values, x: Any) -> tuple[Any, Any]:
        theta = self.prior.as_parameters(theta)
        if not is_traced(theta):
            require(~np.isnan(theta), "theta holds NaN")
        pairs = zip(theta.shape[-2::-1], x.shape[-2::-1], strict=False)
        require(
            all(a == b or 1 in (a, b) for a, b in pairs),
            f"the leading axes of theta {theta.shape} and x_observed {x.shape} do not broadcast",
        )
        return theta, x

    def _observation(self: Any, x_observed: Values) -> Any:
        x, features = as_floating("x_observed", x_observed), self.x_range.shape[-1]
        x = x[None] if x.ndim == 0 else x
        if x.shape[-1] != features or np.iscomplexobj(x):
            raise ValueError(
                f"x_observed must be real and of shape (..., {features}), "
                f"not {x.dtype} of shape {x.shape}"
            )
        if is_traced(x):
            return x
        rows = np.asarray(x).reshape(-1, features)
        require(np.isfinite(rows), "x_observed holds NaN or infinite values")
        if not is_traced(self.x_range):
            remote = self._remote(rows)
            if remote.any():
                warnings.warn(
                    f"x_observed is far outside the range of the simulations in "
                    f"{remote.any(axis=1).sum()} of {len(rows)} observations (first in feature "
                    f"{remote.any(axis=0).argmax()}): the posterior there is unreliable",
                    OutOfRangeWarning,
                    stacklevel=5,  # Equinox adds a frame to each method.
                )
        return x

    def _remote(self: Any, x: Any) -> np.ndarray:
        """Which entries of concrete observations lie far outside the range: (row, feature)."""
        least, most = np.asarray(self.x_range)
        rows, margin = np.asarray(x).reshape(-1, len(least)), _MARGIN * (most - least)
        return (rows < least - margin) | (rows > most + margin)


class NeuralPosterior(AbstractPosterior):
    """p(theta | x) for any observation, as `fit_npe` returns it.

    It is a pytree, so pass it through `jit` as an argument. A concrete observation with
    NaN raises, and a traced one gives NaN. One far outside the simulations' range warns,
    since the posterior there cannot be trusted.

    Attributes:
        flow: The trained density.
        prior: The prior; every sample lies within its edges.
        conditioning: The scaling and linear summaries of the data.
        widening: The standard deviation of the flow's normal: 1, or a little more if
            the validation rows found the flow too narrow.
        x_range: The least and greatest simulated value of each feature.
        history: The losses of the training. They are -log q(theta | x), up to a constant.
    """

    flow: Flow
    prior: Prior
    conditioning: Conditioning
    widening: np.ndarray | Array
    x_range: np.ndarray | Array
    history: History

    def sample(
        self, key: Array, x_observed: Values, n: int | np.integer
    ) -> Float[Array, "... n parameter"]:
        """Draw `n` independent samples for each observation of shape (..., feature)."""
        given = _given(self._without_history(), self._observation(x_observed))
        return _sample(given, key, whole_number("n", n))[0]

    def sample_with_log_prob(
        self, key: Array, x_observed: Values, n: int | np.integer
    ) -> tuple[Float[Array, "... n parameter"], Float[Array, "... n"]]:
        """The samples of `sample`, and their log densities at no extra cost."""
        given = _given(self._without_history(), self._observation(x_observed))
        return _sample(given, key, whole_number("n", n))

    def log_prob(self, theta: Values, x_observed: Values) -> Float[Array, "..."]:
        """The normalised log density; -inf outside the prior.

        Args:
            theta: Shape (..., parameter).
            x_observed: Shape (..., feature). The leading axes of the two broadcast, so
                the result of `sample` pairs with `x_observed[..., None, :]`.
        """
        theta, x = self._paired(theta, self._observation(x_observed))
        return _log_prob(_given(self._without_history(), x), theta)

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
        arrays = storage.module_arrays(self.flow, "flow/")
        arrays |= field_arrays(self, "prior", "conditioning", "widening", "x_range", "history")
        header, version = (
            {"flow": self.flow.config, "user": metadata or {}},
            stored_version(self.prior),
        )
        storage.save(path, _KIND, arrays, header, version=version, overwrite=overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike) -> "NeuralPosterior":
        """Read a file written by `save`."""
        arrays, metadata, version = storage.load(path, _KIND, version=NEWEST_VERSION)
        read = partial(read_field, arrays)
        scaling = read(Standardiser, "conditioning/scaling")
        return cls(
            storage.restore_module(
                lambda: Flow(**metadata["flow"], rngs=nnx.Rngs(0)), arrays, "flow/"
            ),
            read_prior(arrays, version),
            read(Conditioning, "conditioning", scaling=scaling),
            arrays["widening"],
            arrays["x_range"],
            read(History, "history"),
        )

    def _without_history(self) -> _Parts:
        """The history's length varies from fit to fit, and would force a new compilation."""
        return self.flow, self.prior, self.conditioning, self.widening


class OutOfRangeWarning(UserWarning):
    """An observation is unlike every simulation that trained the posterior."""


class _Given(NamedTuple):
    """A posterior for some observations. Data of any length share the programs that take this."""

    body: Body
    prior: Prior
    root: Any
    widening: Any
    embedded: Any
    mean: Any
    finite: Any


def _given(parts: _Parts, x: Any) -> _Given:
    flow, prior, conditioning, widening = parts
    observed = _condition(flow.embed.weights, conditioning, x)
    return _Given(body_of(flow), prior, conditioning.root, widening, *observed)


@jax.jit
def _condition(weights: tuple, conditioning: Conditioning, x: Array) -> tuple[Array, Array, Array]:
    condition, mean = conditioning(x + jnp.where(jnp.isfinite(x), 0, jnp.nan))
    return embed(weights, condition), mean, jnp.isfinite(x).all(axis=-1)


def _log_volume(given: _Given) -> Array:
    return jnp.log(given.widening * jnp.diag(given.root)).sum()


def _log_density(prior: Prior, stretched: Array, noise: Array, log_det: Array) -> Array:
    flow_density, stretch = jnp.broadcast_arrays(
        normal_log_prob(noise) + log_det, log_stretch(prior, stretched)
    )
    return flow_density + stretch


@partial(jax.jit, static_argnums=2)
def _sample(given: _Given, key: Array, n: int) -> tuple[Array, Array]:
    body, prior, root, widening, embedded, mean, _ = given
    noise = draw_noise(key, (*mean.shape[:-1], n, body.dimensions), mean.dtype)
    values, log_det = body_from_noise(body, widening * noise, embedded[..., None])
    stretched = mean[..., None, :] + jnp.matmul(values, root.T, precision="highest")
    density = _log_density(prior, stretched, noise, -log_det - _log_volume(given))
    return bound(prior, stretched), density


def to_noise(parts: _Parts, stretched: Array, x: Array) -> tuple[Array, Array]:
    """The standard normal behind stretched parameters, and the log-determinant of that map."""
    return _to_noise(_given(parts, x), stretched)


def _to_noise(given: _Given, stretched: Array) -> tuple[Array, Array]:
    offsets = jnp.subtract(*jnp.broadcast_arrays(stretched, given.mean))
    columns = offsets.reshape(-1, given.body.dimensions).T
    root = given.root.astype(columns.dtype)
    values = jax.lax.linalg.triangular_solve(root, columns, left_side=True, lower=True)
    noise, log_det = body_to_noise(given.body, values.T.reshape(offsets.shape), given.embedded)
    return noise / given.widening, log_det - _log_volume(given)


@jax.jit
def _log_prob(given: _Given, theta: Array) -> Array:
    stretched = unbound(given.prior, theta)
    density = _log_density(given.prior, stretched, *_to_noise(given, stretched))
    excluded = jnp.logical_and(*jnp.broadcast_arrays(is_outside(given.prior, theta), given.finite))
    return jnp.where(excluded, -jnp.inf, density)
