"""A catalogue's noise map, without the clustering that each mock adds anew."""

from typing import Any

import numpy as np

from jaxlens.cosmology import Cosmology, RedshiftDistribution, shell_spectra
from jaxlens.geometry import Sphere, alm_to_map, map_to_alm

_BANDS = 12


def clustering_spectra(nz: RedshiftDistribution, z_edges: np.ndarray, lmax: int) -> np.ndarray:
    """`(bin, ell)` of unbiased sources in a mock of the default cosmology."""
    shares = np.array([np.histogram(nz.z, z_edges, weights=w)[0] for w in np.asarray(nz.weights)])
    return shares**2 @ np.asarray(shell_spectra(Cosmology(), np.arange(lmax + 1.0), z_edges))


def without_clustering(
    variance: np.ndarray, share: np.ndarray, sphere: Sphere, spectra: Any
) -> np.ndarray:
    """Take so much power out of the logarithm of each bin's variance, and keep its mean.

    Real galaxies cluster, and so does their noise. A mock's noise must follow its own matter
    instead, and with both it would be too far from Gaussian. What is left is the survey's depth
    and the scatter of its counts. This is the purpose of F in eq. 14 of arXiv:2403.02314.
    """
    seen, ell = share > 0, np.asarray(sphere.degree)
    band = np.digitize(ell, np.geomspace(8, sphere.lmax + 1, _BANDS)[:-1])
    result = np.zeros_like(variance)
    for own, new, spectrum in zip(variance, result, np.asarray(spectra), strict=True):
        contrast = np.zeros_like(own)
        contrast[seen] = np.log(own[seen]) - np.log(own[seen]).mean()
        alm = np.asarray(map_to_alm(contrast, sphere, iterations=0))
        found, clustered = (np.bincount(band, x) for x in (abs(alm) ** 2, spectrum[ell]))
        kept = np.sqrt(np.maximum(1 - seen.mean() * clustered / np.maximum(found, 1e-30), 0))
        removed = np.asarray(alm_to_map((alm * (1 - kept[band])).astype(alm.dtype), sphere))
        new[seen] = np.exp(contrast - removed)[seen]
        new *= np.average(own, weights=share**2) / np.average(new, weights=share**2)
    return result
