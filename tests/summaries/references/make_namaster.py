"""Store NaMaster's results for the tests.

Run it from the repository's root with PYTHONPATH=. and JAXLENS_TEST_DATA set.
"""

import os
from pathlib import Path

import healpy as hp
import numpy as np
import pymaster as nmt

from benchmarks.reference import spectra as reference

NSIDE, EDGES = 32, [4, 14, 26, 40, 52, 65]


def des_band_powers():
    """With NaMaster's defaults for the mask, and with ours."""
    path = Path(os.environ["JAXLENS_TEST_DATA"], "des_y3", "DESY3_Mask.fits")
    mask, gamma = (
        hp.ud_grade(hp.read_map(path, dtype=float), NSIDE),
        reference.seeded_shear(NSIDE, 2),
    )
    stored = {"edges": EDGES}
    for name, options in {
        "default": {},
        "exact": {"lmax_mask": 4 * NSIDE, "n_iter_mask": 0},
    }.items():
        workspace = reference.namaster_workspace(nmt, mask, 2 * NSIDE, EDGES, **options)
        stored[name] = reference.namaster_pseudo_cl(nmt, workspace, gamma, mask, 2 * NSIDE, 0)
    return stored | {"windows": workspace.get_bandpower_windows()[:, :, 0]}


def apodised():
    rng = np.random.default_rng(0)
    sphere = 0.5 * (rng.random(768) > 0.02) * (hp.pix2vec(8, np.arange(768))[0] > -0.2)
    patch = 0.5 * (rng.random((12, 17)) > 0.03)
    stored = {"sphere": sphere, "patch": patch}
    for taper in ("C1", "C2"):
        stored[f"sphere_{taper}"] = nmt.mask_apodization(sphere, 25.0, taper)
        sides = np.radians([17, 12])
        stored[f"patch_{taper}"] = nmt.mask_apodization_flat(patch, *sides, 3.5, taper)
    return stored


if __name__ == "__main__":
    np.savez_compressed(Path(__file__).parent / "namaster.npz", **des_band_powers(), **apodised())
