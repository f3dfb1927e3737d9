"""Every kernel lowers for CUDA and TPU, with no callback, and physics keeps full precision.

Nothing is compiled for those platforms or run on them.
"""

import re
import sys
from functools import cached_property
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlens as jl
from benchmarks.cases import catalogue
from benchmarks.cases.case import gradient_of
from benchmarks.cases.inputs import ROWS, Inputs

TESTS = Path(__file__).parent
PHYSICS, LEARNING = map(catalogue.by_title, (catalogue.PHYSICS, catalogue.LEARNING))

#: Built on the host, and handed to kernels.
PLANS = """
    BandPlan CorrelationPlan Cosmology FacePlan Geometry GridSphere MockPlan MomentPlan Patch
    PatchCutter PeakPlan PseudoClPlan RegridPlan RotationPlan RowSubset ScatteringPlan Sphere
    Survey TheoryCorrelationPlan LearntSummary
"""
RESULTS = """
    AlignmentSpectra BinnedShear Blinded Calibration Chains Check Column Comparison Estimate
    FieldSamples Fisher History HybridFit Interval LognormalModel MockSet Moments Prediction Rays
    Scattering Scores ShearCorrelation Shift Spectra SummaryFisher Tarp TheoryCorrelation TracedSky
    Typicality ValidationReport ConvergenceError ConvergenceWarning ExtrapolationWarning
    OutOfRangeWarning
"""
#: Tables, files and statistics, made in NumPy.
ON_THE_HOST = """
    CSST_SOURCE_PLANES DES_RADII_ARCMIN DES_Y3_NOISE_CORRECTION io plot storage
    apodise bin_catalogue csst_survey des_like_mask des_y3_cosmology des_y3_priors des_y3_survey
    frame_rotation healpix_window pixel_window sky_block_centres sky_to_pixel
    design_prior ensemble_weights fit_cca moped quasi_random_design split_rows
    GaussianFieldPosterior gaussian_field_log_likelihood masked_field_fisher
    assess_typicality blind compare_calibrations credible_intervals observation_p_value
    tarp_coverage to_arviz to_getdist
"""
#: They prepare arguments for kernels of the catalogue or for `DRIVERS`, and call those.
CALLERS = """
    calibrate compare_summaries concatenate_summaries ensemble_shifts field_numpyro_model
    fine_tune_npe fit_peak_ranges initialise initialise_ensemble mean_mock_shift produce_mocks
    propose_simulations share_rows stream_lognormal systematic_shifts train train_ensemble
    validate
"""


class Shapes(Inputs):
    """Inputs that need little compilation: results are zeros, and fitted models are stored ones."""

    def result(self, function, *arguments, **options):
        shapes = jax.eval_shape(lambda: function(*arguments, **options))
        return jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), shapes)

    @cached_property
    def npe(self):
        return jl.NeuralPosterior.load(TESTS / "inference/references/posterior_v2.npz")

    @cached_property
    def nle(self):
        return jl.LikelihoodPosterior.load(TESTS / "inference/references/likelihood_v2.npz")

    @cached_property
    def mlp(self):
        return jl.Compressor.load(TESTS / "networks/references/mlp_compressor_v1.npz")

    @cached_property
    def cnn(self):
        return jl.Compressor.load(TESTS / "networks/references/cnn_compressor_v1.npz")


@pytest.fixture(scope="module")
def inputs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        yield Shapes()


def lowered(jitted, *arguments, **options):
    """`jax.export` also refuses callbacks, and custom calls that a platform may lack."""
    exported = jax.export.export(jitted, platforms=("cuda", "tpu"))(*arguments, **options)
    text = exported.mlir_module()
    assert not re.search(r"custom_call @\w*callback", text)
    return text


def rounded_products(text):
    """The floating-point products that an accelerator may do in TF32 or bfloat16."""
    products = re.findall(r"stablehlo\.(?:dot_general|dot|convolution)\b.*", text)
    return [line for line in products if "f32" in line and line.count("HIGHEST") != 2]


def with_gradient(case, inputs):
    function, *arguments = case.bind(inputs)
    return lowered(jax.jit(gradient_of(function) if case.gradient else function), *arguments)


@pytest.mark.parametrize("title", PHYSICS)
def test_physics_and_its_gradient_lower_at_full_precision(title, inputs):
    assert rounded_products(with_gradient(PHYSICS[title], inputs)) == []


@pytest.mark.parametrize("title", LEARNING)
def test_networks_and_their_gradients_lower(title, inputs):
    assert "func.func public @main" in with_gradient(LEARNING[title], inputs)


def normal(theta, context):
    return -(theta**2).sum()


def noisy(key, theta):
    return {"x": theta + jax.random.normal(key, theta.shape)}


def sample_field(s):
    gamma = s.gamma(s.field_model.patch) / 10
    return jl.sample_field(s.key, s.field_model, gamma, chains=2)


def fit_hybrid(s):
    x = s.complex(ROWS, 1, 2, 8, 8), s.simulations[1]
    return jl.fit_hybrid_compressor(s.key, s.simulations[0], x, modes=1, octaves=1)


#: Loops on the host, and the name of the compiled step that each repeats.
DRIVERS = {
    "fit_npe": ("descend", lambda s: Inputs.npe.func(s)),
    "fit_nle": ("descend", lambda s: Inputs.nle.func(s)),
    "fit_mlp_compressor": ("descend", lambda s: Inputs.mlp.func(s)),
    "fit_cnn_compressor": ("descend", lambda s: Inputs.cnn.func(s)),
    "fit_hybrid_compressor": ("descend", fit_hybrid),
    "sample_nuts": ("_advance", lambda s: jl.sample_nuts(s.key, normal, s.prior, 10)),
    "sample_field": ("_advance", sample_field),
    "draw_mocks": ("_over_rows", lambda s: jl.draw_mocks(s.key, noisy, np.ones((2, 3)))),
    "fisher_matrix": (
        "_jacobians",
        lambda s: jl.fisher_matrix(s.key, lambda *a: noisy(*a)["x"], [1.0], 64, 32),
    ),
}


class Lowered(Exception):
    """Ends a driver at its first step, with that step's program."""


@pytest.mark.recipe
@pytest.mark.parametrize("name", DRIVERS)
def test_steps_of_training_and_sampling_lower(name, inputs, monkeypatch):
    step, run = DRIVERS[name]
    assert callable(getattr(jl, name))  # which imports its modules

    def stopping(jitted):
        def call(*arguments, **options):
            if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments)):
                return jitted(*arguments, **options)
            raise Lowered(lowered(jitted, *arguments, **options))

        return call

    for title, module in list(sys.modules.items()):
        if title.startswith("jaxlens.") and hasattr(vars(module).get(step), "lower"):
            monkeypatch.setattr(module, step, stopping(vars(module)[step]))
    with pytest.raises(Lowered, match="public @main"):
        run(inputs)


def test_the_checks_find_rounded_products_and_callbacks():
    x = np.ones(4, np.float32)
    for product in jnp.dot, jnp.convolve:
        assert rounded_products(lowered(jax.jit(product), x, x))
        assert not rounded_products(
            lowered(jax.jit(lambda x, f=product: f(x, x, precision="highest")), x)
        )
    with pytest.raises((NotImplementedError, ValueError), match="callback"):
        lowered(jax.jit(lambda x: jax.pure_callback(np.sin, x, x)), x)


def test_every_public_name_is_a_case_or_is_known_to_be_no_kernel():
    kernels = {case.name.split(".")[0] for case in (PHYSICS | LEARNING).values()}
    others = " ".join([PLANS, RESULTS, ON_THE_HOST, CALLERS, *DRIVERS]).split()
    assert sorted([*kernels, *others]) == sorted(jl.__all__)
