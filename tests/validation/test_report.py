import json
import runpy
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

from benchmarks.reference import validation as toy
from jaxlens.inference import Prior, fit_nle
from jaxlens.validation import ensemble_shifts, systematic_shifts, validate

KEY = jax.random.key(0)
THETA, X, GROUPS = toy.simulate(np.random.default_rng(0), 400, repeats=2)
OBSERVED = np.array([0.24, 0.72, -1.0])
CLEAN = np.tile([0.3, 0.8, -0.7], (5, 1))


class Ensemble(toy.EdgedGaussian):
    weights = (1.0, 0.0)

    def __init__(self, **second):
        super().__init__()
        self.members, self.rows = [toy.EdgedGaussian(), toy.EdgedGaussian(**second)], 0

    def member(self, index):
        return self.members[index]

    def sample_with_log_prob(self, key, x, n):
        self.rows += len(x)
        return super().sample_with_log_prob(key, x, n)


def report(posterior, **options):
    options = {"names": toy.NAMES, "groups": GROUPS, "n_samples": 100} | options
    return validate(KEY, posterior, THETA, X, **options)


def failures(result):
    return {name for name, check in result.checks.items() if check.passed is False}


def test_an_exact_posterior_passes_and_is_sampled_once():
    posterior = Ensemble(offset=0.1)
    result = report(
        posterior, observed=OBSERVED, baseline=CLEAN, systematics={"mild": CLEAN + 0.001}
    )
    assert all(check.passed for check in result.checks.values())
    assert result.passed
    assert len(X) <= posterior.rows < 1.1 * len(X)
    assert "9 passed, 0 failed, 0 skipped" in str(result)
    numbers = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    exact = posterior.log_prob(THETA[:, :2], X, [0, 1]).mean()
    assert numbers["marginal"]["log_posterior"] == pytest.approx(exact, abs=0.005)
    assert numbers["joint"]["coverage_68"] == result.calibration.coverage(0.68)
    assert numbers["plane"] == ["Omega_m", "S8"]


def test_what_is_not_tested_says_so():
    result = report(toy.EdgedGaussian())
    skipped = {name for name, check in result.checks.items() if check.passed is None}
    assert skipped == {"ensemble", "systematics", "observation"}
    assert "not an ensemble" in str(result)
    assert result.to_dict()["observation"] is None


def test_a_single_parameter():
    class Shrunk:
        prior = Prior.from_numpyro(dist.Normal())

        def sample(self, key, x, n):
            rng = np.random.default_rng(jax.random.key_data(key).tolist())
            return rng.normal(x[..., None] / 2, 0.5**0.5, (*x.shape[:-1], n, 1))

        def log_prob(self, theta, x):
            return -((theta - x / 2) ** 2)[..., 0] - np.log(np.pi) / 2

        def sample_with_log_prob(self, key, x, n):
            samples = self.sample(key, x, n)
            return samples, self.log_prob(samples, x[:, None])

    theta, noise = np.random.default_rng(0).normal(size=(2, 1000))
    result = validate(KEY, Shrunk(), theta, theta + noise, names=["a"], observed=1, n_samples=100)
    assert result.passed
    limits = result.unblind().to_dict()["observation"]["intervals"]["a"]
    assert (limits["lower"], limits["upper"]) == pytest.approx((-0.203, 1.203), abs=0.04)


class Ignorant:
    prior = toy.PRIOR

    def sample(self, key, x, n):
        rng, shape = np.random.default_rng(jax.random.key_data(key).tolist()), (*x.shape[:-1], n)
        return toy.simulate(rng, np.prod(shape))[0].reshape(*shape, 3)

    def log_prob(self, theta, x):
        return self.prior.log_prob(theta)

    def sample_with_log_prob(self, key, x, n):
        samples = self.sample(key, x, n)
        return samples, self.log_prob(samples, x)


@pytest.mark.parametrize(
    ("posterior", "options", "expected"),
    [
        (Ignorant(), {}, {"information", "TARP"}),
        (toy.EdgedGaussian(0.7), {}, {"coverage", "marginal coverage", "TARP"}),
        (toy.EdgedGaussian(offset=np.array([0, 0.3, 0])), {}, {"bias"}),
        (Ensemble(offset=np.array([0, 0.7, 0])), {}, {"ensemble"}),
        (Ensemble(width=0.6), {}, {"ensemble"}),
        (toy.EdgedGaussian(), {"observed": [0.3, 0.8, -2.0]}, {"observation"}),
        (
            toy.EdgedGaussian(),
            {"baseline": CLEAN, "systematics": {"large": CLEAN + np.array([0, 0.007, 0])}},
            {"systematics: large"},
        ),
    ],
)
def test_each_fault_fails_its_own_tests(posterior, options, expected):
    result = report(posterior, **options)
    assert failures(result) == expected
    assert not result.passed


@pytest.mark.parametrize(("width", "verdict"), [(0.9, "undecided"), (0.5, "FAIL")])
def test_few_simulations_never_excuse_a_missed_coverage(width, verdict):
    theta, x, _ = toy.simulate(np.random.default_rng(0), 40, repeats=8, shared=0.9)
    result = validate(KEY, toy.EdgedGaussian(width), theta, x, names=toy.NAMES, n_samples=100)
    check = result.checks["coverage"]
    assert check.value > 0.05
    assert (check.verdict, check.passed, result.passed) == (verdict, False, False)
    assert ("too few simulations to tell" in check.detail) == (verdict == "undecided")
    assert verdict in str(result).splitlines()[2]
    assert result.to_dict()["checks"]["coverage"]["passed"] is False


def test_a_design_replaces_the_prior_only_for_the_held_out_mocks():
    class Changeable(toy.EdgedGaussian):
        prior = Prior.from_numpyro([dist.Normal(toy.CENTRE, 3), dist.Uniform(*toy.EDGES)])

        def with_prior(self, prior):
            assert prior is toy.PRIOR
            return toy.EdgedGaussian()

    posterior = Changeable(width=0.5)
    result = report(posterior, design=toy.PRIOR, observed=OBSERVED, blind=False)
    assert result.passed
    assert result.samples[:, 1].std() == pytest.approx(posterior.covariance[1, 1] ** 0.5, rel=0.1)
    with pytest.raises(ValueError, match="design_prior"):
        report(posterior)
    with pytest.raises(ValueError, match="design needs a posterior whose prior can be changed"):
        report(toy.EdgedGaussian(), design=toy.PRIOR)


def test_the_mean_mock_shows_a_large_bias():
    result = report(toy.EdgedGaussian(offset=np.array([0, -1.5, 0])))
    assert "mean mock" in failures(result)
    assert result.mean_mock.each[1] == pytest.approx(-1.5, abs=0.15)


def test_shifts_of_a_gaussian():
    posterior, step = toy.EdgedGaussian(0.05), 0.05 * toy.SIGMA * [0.2, 0.2, -0.1]
    shift = systematic_shifts(KEY, posterior, CLEAN, {"step": CLEAN + step})["step"]
    moved, covariance = posterior.gain @ step, posterior.covariance
    np.testing.assert_allclose(shift.each, moved / np.sqrt(np.diag(covariance)), rtol=0.03)
    expected = np.sqrt(moved[:2] @ np.linalg.solve(covariance[:2, :2], moved[:2]))
    assert shift.plane == shift.largest == pytest.approx(expected, rel=0.03)
    assert abs(shift.each).max() < 0.3 < shift.plane


def test_a_blind_report_shows_no_location():
    places = OBSERVED, OBSERVED + toy.NOISE[:, :2] @ [30, 200]
    fiducial = np.array([0.3, 0.8, -0.7])
    reports = [report(Ensemble(offset=0.2), observed=x, fiducial=fiducial) for x in places]
    for result, x in zip(reports, places, strict=True):
        assert result.blind
        assert result.to_dict()["observation"].keys() == {"blind", "covariance", "fom"}
        assert "w +- " in str(result)
        np.testing.assert_allclose(np.mean(result.samples, axis=0), fiducial)
        member = result.ensemble[1]
        sigma = np.std(result.samples, axis=0)
        np.testing.assert_allclose(np.mean(member.samples, axis=0), fiducial + member.each * sigma)
        assert repr(result).count("Blinded") == 3

        opened = result.unblind()
        real = toy.EdgedGaussian().sample(KEY, x, 8000).mean(axis=0)
        np.testing.assert_allclose(opened.to_dict()["observation"]["mean"], real, atol=0.006)
        np.testing.assert_allclose(opened.ensemble[0].samples, opened.samples)
        assert result.blind
        assert not opened.blind
    assert "w < -0.8" in str(reports[0].unblind())
    assert not report(toy.EdgedGaussian(), observed=OBSERVED, blind=False).blind


def test_an_impossible_truth_fails_and_is_still_json():
    class Cut(toy.EdgedGaussian):
        def log_prob(self, theta, x):
            return np.where(theta[..., 0] == np.float32(THETA[0, 0]), -np.inf, 0) + (
                super().log_prob(theta, x)
            )

    result = report(Cut())
    assert "information" in failures(result)
    assert (
        json.loads(json.dumps(result.to_dict(), allow_nan=False))["joint"]["log_posterior"] is None
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": ["a", "b"]}, "names must"),
        ({"names": "abc"}, "names must"),
        ({"plane": (0, 3)}, "plane must"),
        ({"groups": GROUPS % 10}, "at least 40"),
        ({"observed": [0, np.nan, 0]}, "observed holds NaN"),
        ({"observed": CLEAN}, "observed must"),
        ({"systematics": {"a": CLEAN}}, "together"),
        ({"baseline": CLEAN[0], "systematics": {"a": CLEAN}}, "baseline must"),
        ({"baseline": CLEAN, "systematics": {"a": CLEAN[:, :2]}}, r"systematics\['a'\] must"),
        ({"baseline": CLEAN, "systematics": {"a": CLEAN * np.nan}}, "holds NaN"),
        ({"baseline": CLEAN, "systematics": {"baseline": CLEAN}}, "named 'baseline'"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        report(toy.EdgedGaussian(), **options)


def test_rows_with_equal_parameters_are_one_simulation():
    given, default = (report(toy.EdgedGaussian(), groups=groups) for groups in (GROUPS, None))
    assert str(default) == str(given)


def test_mocks_from_another_prior_are_refused():
    narrow = (THETA + THETA.mean(axis=0)) / 2
    with pytest.raises(ValueError, match="does not follow the posterior's prior"):
        validate(KEY, toy.EdgedGaussian(), narrow, X, names=toy.NAMES)


def test_only_an_ensemble_has_members():
    with pytest.raises(ValueError, match="ensemble"):
        ensemble_shifts(KEY, toy.EdgedGaussian(), OBSERVED)


@pytest.mark.slow
def test_a_learned_likelihood_passes_and_scores_as_the_exact_posterior():
    theta, x, _ = toy.simulate(np.random.default_rng(1), 4000)
    result = report(fit_nle(KEY, theta, x, toy.PRIOR), observed=OBSERVED)
    assert result.passed
    assert len(result.ensemble) == 4
    exact = toy.EdgedGaussian().log_prob(THETA[:, :2], X, [0, 1]).mean()
    assert result.calibration.marginal.log_posterior == pytest.approx(exact, abs=0.03)


@pytest.mark.recipe
def test_the_example(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "validate_posterior.py"
    result = runpy.run_path(str(script))["main"](tmp_path)
    assert result.passed
    assert not result.blind
    offsets = (result.samples.mean(axis=0) - [0.27, 0.76, -1.0]) / result.samples.std(axis=0)
    assert abs(offsets).max() < 3
    assert {path.name for path in tmp_path.iterdir()} == {"coverage.png", "corner.png"}
