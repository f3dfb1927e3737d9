"""Infer wCDM from the published DES Year 3 xi+-, by NUTS and by a neural likelihood.

Usage: python examples/des_y3_real_sky.py DATA_FOLDER OUT_FOLDER

The data folder holds the 2point file named below, and scale_cuts.csv with the columns
statistic (xip or xim), bin1, bin2 and theta_min_arcmin.
"""

import csv
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Uniform
from scipy.optimize import least_squares

import jaxlens as jl

TWO_POINT = "DES-Y3_xipm_and_KiDS-1000_COSEBIs_2.0_300.0.fits"
#: Table 3 of arXiv:2403.02314: the mean, and the distances to the 68% limits.
PAPER = {"Omega_m": (0.303, 0.040, 0.051), "S8": (0.813, 0.020, 0.029)}
PAPER_W0_LIMIT = -0.707

#: The Eisenstein-Hu spectrum does not depend on the neutrino mass.
PRIORS = {name: prior for name, prior in jl.des_y3_priors().items() if name != "log_m_nu"}
PLACE = {name: index for index, name in enumerate(PRIORS)}
#: The neural likelihood is a function of these, and marginalises the rest implicitly.
LEARNT = ["Omega_m", "S8", "w0", "A_IA", "eta_IA"]


class Analysis(NamedTuple):
    nz: jl.RedshiftDistribution
    plan: jl.TheoryCorrelationPlan
    whitening: np.ndarray  # applies the cuts, and makes the noise independent with variance 1
    observed: np.ndarray  # cut and whitened


def load(folder, ells_per_decade=7, merged_cells=3):
    data = jl.io.read_correlation(Path(folder) / TWO_POINT)
    smallest = np.full((2, 4, 4), np.inf)
    with open(Path(folder) / "scale_cuts.csv") as file:
        for row in csv.DictReader(file):
            place = (
                ["xip", "xim"].index(row["statistic"]),
                int(row["bin1"]) - 1,
                int(row["bin2"]) - 1,
            )
            smallest[place] = float(row["theta_min_arcmin"])
    keep = data.angle_arcmin > smallest[data.is_minus.astype(int), *data.bins.T]
    root = np.linalg.cholesky(data.select(keep).covariance)
    whitening = np.linalg.solve(root, np.eye(keep.size)[keep])

    # Reading normalises each bin. The file's sums include 1 + m, which `predict` applies.
    nz = jl.io.read_nz(Path(folder) / TWO_POINT, name="nz_source_des")
    z_edges = np.append(nz.cells[0, ::merged_cells], nz.cells[1, -1])
    nz = nz.from_histogram(z_edges, nz.weights.reshape(4, -1, merged_cells).sum(-1))
    low, high = data.edges_arcmin.T
    plan = jl.TheoryCorrelationPlan(np.append(np.unique(low), high.max()), ells_per_decade)
    return Analysis(nz, plan, whitening, whitening @ data.vector)


def predict(theta, analysis, nodes=40, power=None):
    """The whitened xi+- for one vector of the parameters in `PRIORS`."""
    p = dict(zip(PRIORS, theta, strict=True))
    m, dz = (jnp.stack([p[f"{name}_{i}"] for i in "1234"]) for name in ("m", "dz"))
    cosmo = jl.des_y3_cosmology(p)
    options = {"A_IA": p["A_IA"], "eta_IA": p["eta_IA"], "nodes": nodes, "power": power}
    spectra = jl.convergence_spectra(cosmo, analysis.plan.ell, analysis.nz.shift(dz), **options)
    bias = jnp.outer(1 + m, 1 + m)[np.triu_indices(4)]
    xi = jl.theory_correlation(bias[:, None] * spectra, analysis.plan)
    return jnp.matmul(analysis.whitening, xi.vector, precision="highest")


def from_low_pivot(theta):
    """Turn the amplitude of alignments at z = 0.27 into A_IA, and give the log Jacobian."""
    log_ratio = theta[..., PLACE["eta_IA"]] * np.log(1.62 / 1.27)
    return jnp.asarray(theta).at[..., PLACE["A_IA"]].multiply(jnp.exp(log_ratio)), log_ratio


def log_likelihood(pivoted, analysis):
    """The Gaussian likelihood, times the prior on A_IA as a density of the pivoted amplitude."""
    theta, log_jacobian = from_low_pivot(pivoted)
    chi2 = jnp.sum((predict(theta, analysis) - analysis.observed) ** 2)
    allowed = PRIORS["A_IA"].support(theta[PLACE["A_IA"]])
    return jnp.where(allowed, log_jacobian - chi2 / 2, -jnp.inf)


@jax.jit
def predict_rows(theta, analysis):
    return jax.lax.map(lambda row: predict(row, analysis), theta)


def best_fit(analysis, free=("Omega_m", "S8", "A_IA")):
    """Minimise chi^2 at w = -1, with the other parameters at their priors' means."""
    centre = {name: float(prior.mean) for name, prior in PRIORS.items()} | {"w0": -1.0}

    def residuals(offsets):
        values = centre | {
            name: centre[name] + x - 1 for name, x in zip(free, offsets, strict=True)
        }
        row = np.array([list(values.values())])
        return np.float64(predict_rows(row, analysis)[0]) - analysis.observed

    fit = least_squares(residuals, np.ones(len(free)), jac="3-point", diff_step=2e-3, x_scale=0.03)
    best = {name: centre[name] + x - 1 for name, x in zip(free, fit.x, strict=True)}
    return best | {"chi^2": 2 * fit.cost}


def by_nuts(key, analysis, draws=500):
    """Sample all 16 parameters.

    The data fix the alignments of the nearest galaxies, so A_IA and eta_IA form a funnel,
    in which NUTS diverges. It moves in the amplitude at a lower redshift instead.
    """
    priors = PRIORS | {"A_IA": Uniform(-11.0, 11.0)}  # holds every allowed amplitude
    options = {"context": analysis, "warmup": 150, "vectorise": False, "progress": True}
    chains = jl.sample_nuts(key, log_likelihood, list(priors.values()), draws, **options)
    print(
        f"NUTS: R-hat at most {chains.r_hat.max():.3f}, effective samples at least "
        f"{chains.ess.min():.0f}, {chains.divergences} divergences"
    )
    return np.asarray(from_low_pivot(chains.pooled)[0])[:, [PLACE[name] for name in LEARNT]]


def by_nle(key, analysis, simulations=2**15, lost_chi2=0.1):
    """Simulate the data with the published covariance, and learn their likelihood."""
    design_key, noise_key, fit_key, sample_key = jax.random.split(key, 4)
    theta = jl.quasi_random_design(design_key, list(PRIORS.values()), simulations)
    signal = np.float64(predict_rows(theta, analysis))
    # The noise is white, so only directions in which the signal varies carry information.
    variance, directions = np.linalg.eigh(np.cov(signal.T))
    basis = directions[:, variance.cumsum() > lost_chi2]
    print(f"NLE: {basis.shape[1]} modes hold all but a mean chi^2 of {lost_chi2}")
    x = (signal + np.asarray(jax.random.normal(noise_key, signal.shape))) @ basis
    theta = theta[:, [PLACE[name] for name in LEARNT]]
    posterior = jl.fit_nle(fit_key, theta, x, [PRIORS[name] for name in LEARNT], progress=True)
    return np.asarray(posterior.sample(sample_key, analysis.observed @ basis, 8000))


def report(posteriors):
    """Print the posteriors beside the paper's, and return their offsets in its deviations."""
    layout, offsets = "{:.3f} +{:.3f} -{:.3f}".format, {}
    print(f"{'':6}{'Omega_m':22}{'S8':22}{'w0 (68%)':10}offsets / sigma")
    print(f"{'paper':5}", *(f"{layout(*row):21}" for row in PAPER.values()), f"< {PAPER_W0_LIMIT}")
    for method, samples in posteriors.items():
        limits = jl.credible_intervals(samples[:, :2])
        rows = np.array([(x.mean, x.upper - x.mean, x.mean - x.lower) for x in limits])
        published = np.array(list(PAPER.values()))
        offsets[method] = (rows[:, 0] - published[:, 0]) / published[:, 1:].mean(1)
        cells = [f"{layout(*row):21}" for row in rows]
        limit = f"< {np.quantile(samples[:, 2], 0.68):.3f} "
        print(f"{method:5}", *cells, limit, *(f"{x:+.2f}" for x in offsets[method]))
    return offsets


def main(folder, out):
    Path(out).mkdir(parents=True, exist_ok=True)
    analysis = load(folder)
    best = ", ".join(f"{name} = {value:.3f}" for name, value in best_fit(analysis).items())
    print(f"Best fit to {analysis.observed.size} points at w = -1: {best}")
    nuts_key, nle_key = jax.random.split(jax.random.key(0))
    posteriors = {"NUTS": by_nuts(nuts_key, analysis), "NLE": by_nle(nle_key, analysis)}
    figure = jl.plot.corner({name: x[:, :4] for name, x in posteriors.items()}, LEARNT[:4])
    figure.savefig(Path(out) / "des_y3_real_sky.png")
    return posteriors, report(posteriors)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
