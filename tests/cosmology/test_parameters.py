import subprocess
import sys

import equinox as eqx
import jax
import numpy as np
import pytest

from jaxlens.cosmology import Cosmology, comoving_distance


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("Omega_m", -0.3),
        ("Omega_m", [0.3, 1.2]),
        ("sigma8", np.nan),
        ("w0", 1 / 3),
        ("h", 70),
        ("Omega_b", 0.4),
        ("n_s", 1j),
        ("m_nu", -0.06),
    ],
)
def test_bad_parameters_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        Cosmology(**{name: value})


def test_bad_traced_parameters_spoil_only_their_own_results_and_gradients():
    def chi(Omega_m, h):
        return comoving_distance(Cosmology(Omega_m, h=h), 1.0)

    results = jax.jit(jax.vmap(jax.value_and_grad(chi)))(
        np.array([0.3, 0.3, 0.04]), np.array([0.7, 70, 0.7])
    )
    np.testing.assert_array_equal(np.isnan(results), [[False, True, True]] * 2)


def test_parameters_changed_by_tree_operations_are_checked():
    with pytest.raises(ValueError, match="sigma8"):
        comoving_distance(eqx.tree_at(lambda c: c.sigma8, Cosmology(), -1.0), 1.0)


def test_a_batch_needs_vmap():
    batch = Cosmology(Omega_m=[0.3, 1.0], sigma8=0.9)
    np.testing.assert_allclose(batch.S8, [0.9, 0.9 / 0.3**0.5], rtol=1e-6)
    chi = jax.vmap(comoving_distance, (0, None))(batch, 1.0)
    np.testing.assert_allclose(chi, [2312.680, 2 * 2997.92458 * (1 - 0.5**0.5)], rtol=1e-6)
    with pytest.raises(ValueError, match="vmap"):
        comoving_distance(batch, [1.0, 2.0])
    with pytest.raises(ValueError, match="broadcast"):
        Cosmology(Omega_m=[0.3, 0.4], h=[0.6, 0.7, 0.8])


def test_conversion_to_and_from_jax_cosmo():
    cosmo = Cosmology(0.25, 0.9, -0.8, 0.6, 0.05, 1.0)
    other = cosmo.to_jax_cosmo()
    names = ("Omega_c", "Omega_b", "h", "n_s", "sigma8", "Omega_k", "w0", "wa")
    values = {name: getattr(other, name) for name in names}
    assert list(values.values()) == pytest.approx([0.2, 0.05, 0.6, 1.0, 0.9, 0, -0.8, 0])
    assert jax.tree.leaves(Cosmology.from_jax_cosmo(other)) == pytest.approx(jax.tree.leaves(cosmo))
    for name in ("Omega_k", "wa", "gamma"):
        with pytest.raises(ValueError, match=name):
            Cosmology.from_jax_cosmo(type(other)(**values | {name: 0.1}))
    curved = type(other)(**values | {"Omega_k": 0.1})
    assert np.isnan(jax.jit(lambda c: comoving_distance(Cosmology.from_jax_cosmo(c), 1))(curved))


@pytest.mark.slow
def test_first_import_of_jax_cosmo_inside_a_trace_is_silent_and_leaks_nothing():
    script = """
import sys, jax
from jaxlens.cosmology import Cosmology, matter_power
assert "jax_cosmo" not in sys.modules
with jax.checking_leaks():
    jax.jit(matter_power)(Cosmology(), 1.0, 0.0)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "pkg_resources" not in result.stderr
