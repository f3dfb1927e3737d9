"""A matter power spectrum supplied as a table."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, nan_unless, on_host, require
from jaxlens.cosmology.background import as_redshifts
from jaxlens.cosmology.parameters import as_real, common_precision
from jaxlens.cosmology.power import as_wavenumbers_and_redshifts

#: Ranges are widened by this fraction, so that rounding cannot push a node outside.
_ROUNDING = 1e-6


class PowerTable(eqx.Module):
    """P(k, z) from elsewhere, to pass as `power=` in place of halofit.

    log P is interpolated linearly in log k and log(1 + z). Redshifts outside the
    table always raise (NaN if traced). So do wavenumbers, unless `extrapolate`
    is set, with one allowance: a Limber integral always reaches beyond the
    table, and may take up to 1% of its value from there.

    The table does not follow the cosmology that it is used with, which then
    sets distances only. It is a pytree: gradients flow to `power`.

    Args:
        k: Increasing wavenumbers in h/Mpc.
        z: Increasing redshifts.
        power: `(len(z), len(k))` in (Mpc/h)^3. These three are what CAMB's
            `get_matter_power_spectrum` returns.
        extrapolate: Whether to trust the power laws through the two outermost
            wavenumbers at each end.

    Example:
        >>> table = PowerTable([0.1, 10.0], [0.0, 1.0], [[100.0, 1.0], [50.0, 0.5]])
        >>> round(float(table(1.0, 0.0)), 3)
        10.0
    """

    k: Any
    z: Any
    power: Any
    extrapolate: bool = eqx.field(static=True)

    def __init__(self, k: Values, z: Values, power: Values, *, extrapolate: bool = False) -> None:
        self.k = as_real("k", k)
        self.z = as_real("z", z)
        self.power = as_real("power", power)
        self.extrapolate = extrapolate
        check_table(self, self.z)

    def __call__(self, k: Values, z: Values) -> Float[Array, "..."]:
        """Interpolate at `k` in h/Mpc and `z`, which broadcast together."""
        k, z, valid = as_wavenumbers_and_redshifts(k, z)
        valid &= check_table(self, z)
        valid &= require(trusted(self, k), "k lies outside the table: extend it, or extrapolate")
        return _lookup(self, k, z, valid)


def check_table(table: Any, z: Any) -> Any:
    """`require` a well-formed table that spans the redshifts `z`."""
    if not isinstance(table, PowerTable):
        raise ValueError(f"power must be a PowerTable or None, not {type(table)}")
    k, power = on_host(table.k), on_host(table.power)
    nodes, valid = as_redshifts("z", table.z)
    if power.ndim != 2 or power.shape != nodes.shape + k.shape or min(power.shape) < 2:
        raise ValueError(
            "power must have shape (len(z), len(k)), two or more each way, "
            f"but power is {power.shape}, z is {nodes.shape} and k is {k.shape}"
        )
    for name, values in (("k", k), ("power", power)):
        valid &= require((values > 0) & (values < np.inf), f"{name} must be positive and finite")
    for name, values in (("k", k), ("z", nodes)):
        valid &= require(values[1:] > values[:-1], f"{name} must increase")
    return valid & require(
        _spans(nodes, z), "the PowerTable does not span the redshifts that are needed"
    )


def trusted(table: PowerTable, k: Any) -> Any:
    """Whether each wavenumber lies in the table, or may be extrapolated to."""
    return _spans(on_host(table.k), k) | table.extrapolate


def interpolate(table: PowerTable, k: Array, z: Array) -> Array:
    """`PowerTable.__call__`, unchecked."""
    i, across = _locate(jnp.log1p(table.z), jnp.log1p(z))
    j, along = _locate(jnp.log(table.k), jnp.log(k))
    log_power = jnp.log(table.power)
    near, far = (
        (1 - along) * log_power[row, j] + along * log_power[row, j + 1] for row in (i, i + 1)
    )
    return jnp.exp((1 - across) * near + across * far)


def _spans(nodes: Any, x: Any) -> Any:
    return (x >= nodes[0] * (1 - _ROUNDING)) & (x <= nodes[-1] * (1 + _ROUNDING))


def _locate(nodes: Array, x: Array) -> tuple[Array, Array]:
    """The interval that holds each x, or the outermost, and the fraction of the way along it."""
    i = jnp.searchsorted(nodes[1:-1], x)
    return i, (x - nodes[i]) / (nodes[i + 1] - nodes[i])


@jax.jit
def _lookup(table: PowerTable, k: Array, z: Array, valid: Any) -> Array:
    return nan_unless(valid, interpolate(*common_precision(table, k, z)))
