import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy import stats

import jaxlens as jl

RNG = np.random.default_rng(0)


def test_spectra_become_logarithms_and_correlation_coefficients():
    fields = RNG.normal(size=(2, 3, 3)) @ RNG.normal(size=(2, 3, 50)) * 1e-5
    upper = np.triu_indices(3)
    spectra = np.stack([np.cov(band)[upper] for band in fields], axis=-1)
    expected = [np.corrcoef(band) + np.diag(np.log(band.var(1, ddof=1)) - 1) for band in fields]
    expected = np.stack([matrix[upper] for matrix in expected], axis=-1).ravel()
    np.testing.assert_allclose(jl.normalised_spectra(spectra), expected, atol=1e-5)
    np.testing.assert_allclose(jax.vmap(jl.normalised_spectra)(spectra[None])[0], expected, 1e-5)
    check_grads(jl.normalised_spectra, (spectra / spectra.max() + 1,), 1, eps=1e-2)


def test_bad_spectra_raise_or_give_nan():
    with pytest.raises(ValueError, match="all pairs"):
        jl.normalised_spectra(np.ones((4, 2)))
    with pytest.raises(ValueError, match="do not subtract the noise"):
        jl.normalised_spectra([[1.0], [0.5], [-1.0]])
    assert np.isnan(jax.jit(jl.normalised_spectra)(np.array([[1.0], [0.5], [0.0]]))[1:]).all()


def test_moments_become_skewness_and_kurtosis_whatever_each_bins_amplitude():
    plan = jl.MomentPlan(jl.Patch((8, 8), 10.0), [0, 10], coarsen=False)
    maps = RNG.exponential(size=(2, 8, 8))
    maps -= maps.mean((1, 2), keepdims=True)
    amplitudes = np.array([[1, 1], [1e-3, 3e-2]])[..., None, None]
    plain, scaled = np.asarray(jl.normalised_moments(jl.map_moments(amplitudes * maps, plan)))
    changed = np.flatnonzero(abs(scaled - plain) > 1e-4)
    np.testing.assert_allclose((scaled - plain)[changed], np.log([1e-6, 1e-6, 9e-4, 9e-4]), 1e-5)
    # After 4 absolute and 6 second moments come 8 third and 4 fourth ones, scale by scale.
    pixels = maps.reshape(2, -1)
    np.testing.assert_allclose(plain[[10, 16]], stats.skew(pixels, axis=1), rtol=1e-4)
    np.testing.assert_allclose(np.exp(plain[[18, 20]]), stats.kurtosis(pixels, 1, False), rtol=1e-4)
