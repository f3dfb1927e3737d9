"""The parameters of a flat wCDM universe."""

import functools
import warnings
from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, as_floating, is_traced, nan_unless, on_host, require

#: The closed range of each parameter, over which every quadrature here holds.
_RANGES = {
    "Omega_m": (0.01, 1.0),
    "sigma8": (1e-3, 5.0),
    "w0": (-5.0, -0.1),
    "h": (0.1, 2.0),
    "Omega_b": (1e-4, 1.0),
    "n_s": (0.5, 1.5),
    "m_nu": (0.0, 10.0),
}


class Cosmology(eqx.Module):
    """Flat wCDM without radiation: a pytree for `jax.jit`, `jax.vmap` and `jax.grad`.

    Arrays of parameters are broadcast together into a batch of cosmologies,
    which `jax.vmap` maps over. Values out of range raise, or give NaN in every
    result if they are traced.

    Args:
        Omega_m: The density of matter, neutrinos included; 0.01 to 1.
        sigma8: The linear rms density in spheres of 8 Mpc/h today; 0.001 to 5.
        w0: The equation of state of dark energy; -5 to -0.1.
        h: The Hubble constant over 100 km/s/Mpc; 0.1 to 2.
        Omega_b: The density of baryons; 0.0001 to `Omega_m`.
        n_s: The primordial spectral index; 0.5 to 1.5.
        m_nu: The summed neutrino mass in eV; 0 to 10. It is only a record: the
            built-in spectrum has no free streaming, but a `PowerTable` may.

    Example:
        >>> Cosmology(Omega_m=0.3, sigma8=0.8).S8
        0.8
        >>> Cosmology(Omega_m=[0.2, 0.3, 0.4]).h.shape
        (3,)
    """

    Omega_m: Any
    sigma8: Any
    w0: Any
    h: Any
    Omega_b: Any
    n_s: Any
    m_nu: Any

    def __init__(
        self,
        Omega_m: Values = 0.3,
        sigma8: Values = 0.8,
        w0: Values = -1.0,
        h: Values = 0.7,
        Omega_b: Values = 0.047,
        n_s: Values = 0.965,
        m_nu: Values = 0.0,
    ) -> None:
        given = dict(zip(_RANGES, (Omega_m, sigma8, w0, h, Omega_b, n_s, m_nu), strict=True))
        arrays = {name: as_real(name, value) for name, value in given.items()}
        shapes = {name: array.shape for name, array in arrays.items()}
        try:
            shape = np.broadcast_shapes(*shapes.values())
        except ValueError:
            raise ValueError(f"the parameters' shapes do not broadcast: {shapes}") from None
        for name, array in arrays.items():
            if is_traced(array):
                value: Any = jnp.broadcast_to(array, shape)
            elif shape:
                value = np.broadcast_to(array, shape)
            else:
                # A Python float keeps every digit, and adopts the precision of other input.
                value = float(np.asarray(given[name]))
            setattr(self, name, value)
        _check_values(self)

    @property
    def S8(self) -> Any:
        """sigma8 sqrt(Omega_m / 0.3)."""
        return self.sigma8 * (self.Omega_m / 0.3) ** 0.5

    @classmethod
    def from_jax_cosmo(cls, other: Any) -> "Cosmology":
        """Convert a `jax_cosmo.Cosmology` that has no curvature, `wa` or growth index."""
        if other.gamma is not None:
            raise ValueError("other has a growth index gamma, but growth here follows from wCDM")
        valid = True
        for name in ("Omega_k", "wa"):
            value = on_host(getattr(other, name))
            require(value == 0, f"other.{name} must be 0 for flat wCDM")
            valid = valid & (value == 0)
        Omega_m = other.Omega_m
        if is_traced(valid):
            Omega_m = nan_unless(valid, jnp.asarray(Omega_m, float))
        return cls(Omega_m, other.sigma8, other.w0, other.h, other.Omega_b, other.n_s)

    def to_jax_cosmo(self) -> Any:
        """Convert to a `jax_cosmo.Cosmology`, where neutrinos count as cold dark matter."""
        return import_jax_cosmo().Cosmology(
            Omega_c=self.Omega_m - self.Omega_b,
            Omega_b=self.Omega_b,
            h=self.h,
            n_s=self.n_s,
            sigma8=self.sigma8,
            Omega_k=0.0,
            w0=self.w0,
            wa=0.0,
        )


@functools.cache
def import_jax_cosmo() -> ModuleType:
    """Import jax-cosmo without its warning about `pkg_resources`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*pkg_resources")
        import jax_cosmo
    return jax_cosmo


def as_real(name: str, value: Values) -> Any:
    """Convert to a real floating array: NumPy unless it is traced."""
    array = on_host(as_floating(name, value if is_traced(value) else np.asanyarray(value)))
    if array.dtype.kind == "c":
        raise ValueError(f"{name} must be real, but is {array.dtype}")
    return array


def require_within(name: str, value: Any, low: float | int, high: float | int) -> Any:
    """`require` that values lie in a closed range, naming the first that does not."""
    value = on_host(value)
    inside = (value >= low) & (value <= high)
    culprit = "" if is_traced(inside) else value[~inside][:1]
    return require(inside, f"{name} must lie between {low:g} and {high:g}, but holds {culprit}")


def _check_values(cosmo: Cosmology) -> Any:
    valid = True
    for name, (low, high) in _RANGES.items():
        valid &= require_within(name, getattr(cosmo, name), low, high)
    return valid & require(
        on_host(cosmo.Omega_b) <= on_host(cosmo.Omega_m),
        "Omega_b must not exceed Omega_m, which includes it",
    )


def check_cosmology(cosmo: Any) -> Any:
    """`require` one valid cosmology; tree operations can bypass the constructor."""
    if not isinstance(cosmo, Cosmology):
        raise ValueError(
            f"cosmo must be a jaxlens Cosmology, not {type(cosmo)}; see Cosmology.from_jax_cosmo"
        )
    if any(np.ndim(leaf) for leaf in jax.tree.leaves(cosmo)):
        raise ValueError("cosmo is a batch of cosmologies: map over it with jax.vmap")
    return _check_values(cosmo)


def common_precision(*trees: Any) -> tuple[Any, ...]:
    """Cast the leaves of all trees to the widest floating type among them."""
    dtype = jnp.result_type(float, *jax.tree.leaves(trees))
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), trees)


def expand(constant: Any, like: Array) -> Array:
    """Give a vector the type of `like`, and the rank of `like[..., None]`."""
    return jnp.asarray(constant, like.dtype).reshape((1,) * like.ndim + (-1,))
