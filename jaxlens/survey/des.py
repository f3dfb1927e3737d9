"""The numbers of the Dark Energy Survey's Year 3 shear sample, and stand-ins for its files."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlens._arrays import Values
from jaxlens.cosmology import Cosmology, RedshiftDistribution
from jaxlens.survey.survey import Survey

#: A and B of the factor F on a real catalogue's noise, in eq. 14 of arXiv:2403.02314.
DES_Y3_NOISE_CORRECTION = ((0.97, 0.985, 0.990, 0.995), (0.1, 0.05, 0.035, 0.035))

#: Amon et al., "Dark Energy Survey Year 3 results: cosmology from cosmic shear and
#: robustness to data calibration" (arXiv:2105.13543).
_DENSITY_ARCMIN2 = (1.476, 1.479, 1.484, 1.461)
_SIGMA_E = (0.243, 0.262, 0.259, 0.301)
_SHIFT_WIDTHS = (0.018, 0.015, 0.011, 0.017)

_SHEAR_BIASES = ((-0.0063, 0.0091), (-0.0198, 0.0078), (-0.0241, 0.0076), (-0.0369, 0.0076))

#: The centre and width in sqrt(z) of each bin's core, and the share of its long tail.
_CORES = ((0.489, 0.135, 0.04), (0.656, 0.125, 0.05), (0.834, 0.1, 0.025), (0.927, 0.14, 0.04))

#: The outline: (lowest dec, highest dec, western ra at each, eastern ra at each), in degrees.
_STRIPS = (
    (-65, -58, -56, -60, 60, 60),
    (-58, -40, -60, -53, 99, 95),
    (-40, -18, -2, 14, 95, 88),
    (-18, -7, 14, 26, 66, 44),
    (-7, -2, 0, 0, 45, 45),
    (-2, 2, -43, -43, 45, 45),
    (2, 5, 0, 0, 44, 44),
)


def des_y3_priors() -> dict[str, Any]:
    """Table 1 of arXiv:2403.02314, as NumPyro distributions by name.

    The prior on `w0` ends at -1/3, where the table misprints 1/3. `log_m_nu` is the
    natural logarithm of the summed mass in eV. `dz_1` to `dz_4` shift the n(z), with the
    survey's published widths, for use in place of the paper's hyperrank realisations.

    Example:
        >>> list(des_y3_priors())[:3]
        ['Omega_m', 'S8', 'w0']
    """
    from numpyro.distributions import Normal, Uniform

    priors = {
        "Omega_m": Uniform(0.15, 0.52),
        "S8": Uniform(0.5, 1.0),
        "w0": Uniform(-1.0, -1 / 3),
        "n_s": Normal(0.9649, 0.0063),
        "h": Normal(0.7022, 0.0245),
        "Omega_b_h2": Normal(0.02237, 0.00015),
        "log_m_nu": Uniform(math.log(0.06), math.log(0.14)),
        "A_IA": Uniform(-3.0, 3.0),
        "eta_IA": Uniform(-5.0, 5.0),
    }
    priors |= {f"m_{i}": Normal(*bias) for i, bias in enumerate(_SHEAR_BIASES, 1)}
    return priors | {f"dz_{i}": Normal(0.0, width) for i, width in enumerate(_SHIFT_WIDTHS, 1)}


def des_y3_cosmology(parameters: Mapping[str, Any]) -> Cosmology:
    """The cosmology of values that are named as in `des_y3_priors`; `log_m_nu` is optional."""
    p = parameters
    sigma8, Omega_b = p["S8"] * (0.3 / p["Omega_m"]) ** 0.5, p["Omega_b_h2"] / p["h"] ** 2
    m_nu = math.e ** p.get("log_m_nu", -math.inf)
    return Cosmology(p["Omega_m"], sigma8, p["w0"], p["h"], Omega_b, p["n_s"], m_nu)


def des_y3_survey(nz: RedshiftDistribution | None = None, z_max: Values | None = None) -> Survey:
    """Four bins with the densities and shape dispersions of DES Year 3.

    Args:
        nz: The redshift distributions. By default, smooth curves that end at z = 3,
            with the means of the published ones to 0.01.
        z_max: Drop the galaxies whose redshift is higher, such as those beyond a
            lightcone's last shell. The densities fall with them.

    Example:
        >>> des_y3_survey().nz.mean_z.astype(float).round(2).tolist()
        [0.34, 0.52, 0.74, 0.94]
    """
    nz = _smooth_redshifts() if nz is None else nz
    if np.shape(nz.weights)[:-1] != (len(_SIGMA_E),):
        raise ValueError(f"nz must have 4 bins, but its weights have shape {nz.weights.shape}")
    survey = Survey(nz, _DENSITY_ARCMIN2, _SIGMA_E)
    return survey if z_max is None else survey.truncate(z_max)


def des_like_mask(nside: Any) -> np.ndarray:
    """The outline of the DES footprint in equatorial coordinates: 4,900 deg^2, with no holes.

    Returns:
        A boolean HEALPix map in RING order.
    """
    import healpy

    ra, dec = healpy.pix2ang(nside, np.arange(12 * nside**2), lonlat=True)
    ra = (ra + 180) % 360 - 180
    mask = np.zeros(ra.shape, bool)
    for strip in _STRIPS:
        span, west, east = np.reshape(strip, (3, 2))
        between = (ra >= np.interp(dec, span, west)) & (ra < np.interp(dec, span, east))
        mask |= between & (dec >= span[0]) & (dec < span[1])
    return mask


def _smooth_redshifts() -> RedshiftDistribution:
    z = np.arange(0.01, 3, 0.02)
    centre, width, share = np.array(_CORES).T[..., None]
    core = np.exp(-(((np.sqrt(z) - centre) / width) ** 2) / 2)
    tail = z**2 * np.exp(-z / 0.5)
    weights = (1 - share) * core / core.sum(1, keepdims=True) + share * tail / tail.sum()
    return RedshiftDistribution(z, weights)
