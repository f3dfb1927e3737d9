"""How the real-sky example's best fit depends on its grids and on its matter power spectrum.

The data are in the des_y3 folder of JAXLENS_TEST_DATA. With --sample, NUTS is also run
for the last row.
"""

import os
import runpy
import sys
from pathlib import Path

import jax
import numpy as np

from benchmarks.harness import optional
from jaxlens.cosmology import PowerTable


def camb_power(camb, p, m_nu):
    """CAMB's halofit spectrum at the same Omega_m and S8, neutrinos included in both."""
    cold = p["Omega_m"] * p["h"] ** 2 - p["Omega_b_h2"] - m_nu / 93.14
    settings = camb.set_params(
        H0=100 * p["h"], ombh2=p["Omega_b_h2"], omch2=cold, mnu=m_nu, ns=p["n_s"]
    )
    settings.set_matter_power(redshifts=np.expm1(np.linspace(1.42, 0, 20)), kmax=30)
    settings.NonLinear = camb.model.NonLinear_pk
    settings.NonLinearModel.set_params(halofit_version="takahashi")
    results = camb.get_results(settings)
    settings.InitPower.As *= 0.3 / p["Omega_m"] * (p["S8"] / results.get_sigma8_0()) ** 2
    results.power_spectra_from_transfer(settings.InitPower)
    return PowerTable(*results.get_matter_power_spectrum(1e-4, 40, 300), extrapolate=True)


def main(sample=False):
    folder = Path(os.environ.get("JAXLENS_TEST_DATA", ".")) / "des_y3"
    if not folder.is_dir():
        print("skipped: JAXLENS_TEST_DATA has no des_y3 folder")
        return
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "des_y3_real_sky.py"))
    load, predict, best_fit = example["load"], example["predict"], example["best_fit"]
    coarse, fine = load(folder), load(folder, ells_per_decade=16, merged_cells=1)
    best = best_fit(coarse)
    point = {name: best.get(name, float(prior.mean)) for name, prior in example["PRIORS"].items()}
    point["w0"] = -1.0
    theta = np.array(list(point.values()))
    powers = {"finer grids": None}
    if camb := optional("camb"):
        powers |= {f"CAMB, m_nu = {mass} eV": camb_power(camb, point, mass) for mass in (0, 0.09)}

    print(f"{'':24}", *(f"{name:>8}" for name in best), " chi^2 of the change")
    print(f"{'the example':24}", *(f"{value:8.3f}" for value in best.values()))
    for title, power in powers.items():
        # The change of the prediction is found at the best fit, and held fixed round it.
        change = np.float64(predict(theta, fine, 192, power) - predict(theta, coarse))
        changed = coarse._replace(observed=coarse.observed - change)
        moved = best_fit(changed)
        print(
            f"{title:24}", *(f"{value:8.3f}" for value in moved.values()), f" {change @ change:.2g}"
        )
    if sample:
        example["report"]({"NUTS": example["by_nuts"](jax.random.key(0), changed)})


if __name__ == "__main__":
    main("--sample" in sys.argv)
