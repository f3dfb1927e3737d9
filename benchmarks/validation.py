"""The accuracy, false alarms and power of the tests of a posterior, on exact posteriors."""

import contextlib
import io

import jax
import numpy as np

from benchmarks.harness import compare, optional
from benchmarks.reference import validation as toy
from jaxlens.inference import calibrate
from jaxlens.validation import credible_intervals, observation_p_value, tarp_coverage, to_getdist

KEY = jax.random.key(0)


def marginals(rng):
    theta, x, _ = toy.simulate(rng, 1000)
    for width, keep in [(1, [0, 1]), (1, [0, 2]), (1, [0]), (0.7, [0, 1]), (0.7, [0, 2])]:
        posterior = toy.EdgedGaussian(width)
        result = calibrate(KEY, posterior, theta, x, marginal=keep).marginal
        exact = posterior.log_prob(theta[:, keep], x, keep)
        ranks = np.mean(posterior.log_prob(result.samples, x[:, None], keep) > exact[:, None], 1)
        misses = [result.coverage(level) - np.mean(ranks <= level) for level in (0.68, 0.95)]
        print(
            f"marginal {keep}, width {width}: log posterior off by "
            f"{np.mean(result.log_prob - exact):+.4f} (worst row "
            f"{abs(result.log_prob - exact).max():.4f}), coverage by {np.round(misses, 3)}"
        )


def tarp_speed(rng):
    theta, x, _ = toy.simulate(rng, 1000)
    samples, points = toy.EdgedGaussian().sample(KEY, x, 500), rng.permutation(theta)
    levels = np.linspace(0, 1, 101)
    rivals = {
        "NumPy": lambda: np.mean(
            toy.tarp_credibility(theta, samples, points) < levels[:-1, None], 1
        )
    }
    if tarp := optional("tarp"):
        unit = (points - theta.min(0)) / np.ptp(theta, axis=0)
        rivals["tarp"] = lambda: tarp.get_tarp_coverage(
            samples.swapaxes(0, 1), theta, unit, norm=True
        )[0][:-1]
    compare(
        "TARP coverage with its p-value, 1,000 posteriors x 500 samples",
        lambda: tarp_coverage(KEY, theta, samples, references=points).coverage(levels[:-1]),
        rivals,
        rounds=3,
    )


def tarp_failures(rng, trials, simulations, repeats, posterior, grouped=True):
    failures = 0
    for key in jax.random.split(KEY, trials):
        theta, x, groups = toy.simulate(rng, simulations, repeats, shared=0.9)
        samples = (
            toy.simulate(rng, 50 * len(x))[0].reshape(-1, 50, 3)
            if posterior is None
            else posterior.sample(key, x, 50)
        )
        test = tarp_coverage(
            key, theta, samples, x, groups=groups if grouped else np.arange(len(x))
        )
        failures += not test.passed
    return f"{failures} of {trials}"


def observation_alarms(rng, trials, simulations, repeats, grouped=True):
    alarms = 0
    for key in jax.random.split(KEY, trials):
        _, x, groups = toy.simulate(rng, simulations + 1, repeats, shared=0.9)
        labels = groups[repeats:] if grouped else None
        alarms += observation_p_value(key, x[0], x[repeats:], groups=labels) <= 0.05
    return f"{alarms} of {trials}"


def limits(rng):
    if not optional("getdist"):
        return
    posterior, errors, kinds = toy.EdgedGaussian(), [], []
    for key, x in zip(jax.random.split(KEY, 40), toy.simulate(rng, 40)[1], strict=True):
        samples = posterior.sample(key, x, 8192)
        with contextlib.redirect_stdout(io.StringIO()):
            theirs = to_getdist(samples, toy.NAMES, toy.PRIOR).getMargeStats()
        for name, ours in zip(toy.NAMES, credible_intervals(samples), strict=True):
            limit = theirs.parWithName(name).limits[0]
            ends = [(ours.lower, limit.lower), (ours.upper, limit.upper)]
            open_ends = (ours.lower is None, ours.upper is None)
            kinds.append(open_ends == toy.GETDIST_OPEN_ENDS[limit.limitTag()])
            errors += [abs(a - b) / ours.sigma for a, b in ends if kinds[-1] and a is not None]
    print(
        f"68% limits against GetDist: {sum(kinds)} of {len(kinds)} of the same kind, apart by "
        f"{np.mean(errors):.3f} sigma on average and {max(errors):.3f} at most"
    )


def main():
    """The row of `python -m benchmarks`."""
    tarp_speed(np.random.default_rng(0))


def study():
    rng, exact = np.random.default_rng(0), toy.EdgedGaussian()
    marginals(rng)
    limits(rng)
    tarp_speed(rng)
    biased = toy.EdgedGaussian(offset=np.array([0, 0.5, 0]))
    for title, arguments in {
        "exact, 100 simulations x 4": (500, 100, 4, exact),
        "exact, 40 simulations x 10": (200, 40, 10, exact),
        "the same with every row taken as independent": (50, 40, 10, exact, False),
        "the prior, 40 simulations": (20, 40, 1, None),
        "width 0.8, 1000 simulations": (20, 1000, 1, toy.EdgedGaussian(0.8)),
        "S8 off by 0.5 sigma, 1000 simulations": (20, 1000, 1, biased),
    }.items():
        print(f"TARP fails, {title}: {tarp_failures(rng, *arguments)}", flush=True)
    print("Observation alarms, 100 simulations x 4:", observation_alarms(rng, 3000, 100, 4))
    print("  the same without groups:", observation_alarms(rng, 500, 100, 4, False))


if __name__ == "__main__":
    study()
