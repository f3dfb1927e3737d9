"""The cases, under a description of their size."""

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import jaxlens as jl
from benchmarks.cases.case import Case
from benchmarks.cases.inputs import NSIDE, ROWS, SHAPE


def power_table(s):
    return jl.PowerTable(s.k, s.z, np.outer(1 / (1 + s.z), 1 / s.k))


def theory(s):
    plan = jl.TheoryCorrelationPlan(np.geomspace(30, 300, 12))
    return s.real(6, plan.ell.size), plan


def white_spectra(theta):
    return theta[0] * jnp.ones(jl.Patch(SHAPE, 5.0).spectrum_ell.shape)


def member_log_prob(member, value, condition):
    return member.log_prob(value, condition)


def ensemble(s):
    sizes = {"dimensions": 3, "conditions": 5}
    members = s.result(jl.initialise_ensemble, s.key, 3, jl.MixtureDensity, **sizes)
    return member_log_prob, members, s.real(ROWS, 3), s.real(ROWS, 5)


def on_either_geometry(of, routine):
    """The kernels that take both geometries, with `of(inputs)` as theirs."""

    def case(name, arguments, varied=0, **options):
        options = {"routine": routine} | options
        return Case(name, lambda s: arguments(s, of(s)), varied, **options)

    def arcmin(geometry, *pixels):
        return np.degrees(geometry.pixel_area_sr**0.5) * 60 * np.array(pixels)

    def spectra(s, g):
        return s.flat_spectra if g is s.patch else s.curved_spectra

    def peaks(s, g):
        return s.kappa(g), jl.PeakPlan(g, s.mask(g), arcmin(g, 1, 3), ranges=[-1, 1])

    return [
        case("shear_from_convergence", lambda s, g: (s.kappa(g), g), routine=True),
        case("convergence_from_shear", lambda s, g: (s.gamma(g), g)),
        case("smooth", lambda s, g: (s.gamma(g), g, 60.0, s.mask(g)), spin=2),
        case("gaussian_fields", lambda s, g: (s.key, s.spectrum(g), g, (3,)), 1),
        case("draw_lognormal", lambda s, g: (s.key, s.lognormal(g), g), 1),
        case("lognormal_shells", lambda s, g: (s.key, s.cosmo, s.z_edges, g), 1, routine=False),
        case("raytrace", lambda s, g: (*s.lightcone(g), s.sources, g), 1, routine=False),
        case("band_powers", lambda s, g: (s.gamma(g), jl.BandPlan(g, s.bands(g)), s.mask(g))),
        case("pseudo_cl", lambda s, g: (s.gamma(g), spectra(s, g))),
        case(
            "shear_correlation",
            lambda s, g: (s.gamma(g), jl.CorrelationPlan(g, arcmin(g, 4, 8, 16)), s.mask(g)),
        ),
        case("peak_counts", peaks, gradient=False),
        case("find_peaks", lambda s, g: (s.kappa(g), g), gradient=False),
        case("map_moments", lambda s, g: (s.gamma(g), jl.MomentPlan(g, arcmin(g, 1, 4)))),
        case("wavelet_scattering", lambda s, g: (s.gamma(g), jl.ScatteringPlan(g, 2))),
    ]


PHYSICS = {
    "301 points": [
        Case("comoving_distance", lambda s: (s.cosmo, s.z)),
        Case("redshift_at_distance", lambda s: (s.cosmo, 1500 * s.z)),
        Case("growth_factor", lambda s: (s.cosmo, s.z)),
        Case("alignment_amplitude", lambda s: (s.cosmo, s.z)),
        Case("matter_power", lambda s: (s.cosmo, s.k, s.z), routine=False),
        Case("baryon_suppression", lambda s: (s.k, s.z)),
        Case("PowerTable.__call__", lambda s: (power_table(s), s.k, s.z), 1),
        Case("RedshiftDistribution.shift", lambda s: (s.nz, np.array([0.001, 0.002, 0.004])), 1),
        Case("photoz_probability", lambda s: (s.z, s.z_edges)),
        Case("scatter_photoz", lambda s: (s.nz,)),
        Case("deconvolve_photoz", lambda s: (s.nz,)),
    ],
    "3 bins, 7 shells, 37 multipoles": [
        Case("convergence_spectra", lambda s: (s.cosmo, s.ell, s.nz)),
        Case("alignment_spectra", lambda s: (s.cosmo, s.ell, s.nz), routine=False),
        Case("shell_spectra", lambda s: (s.cosmo, s.ell, s.z_edges), routine=False),
        Case("lensing_weights", lambda s: (s.cosmo, s.z_edges, s.nz)),
        Case("rebinning_weights", lambda s: (s.cosmo, s.z_edges, s.z_edges[::2])),
        Case("theory_correlation", theory),
        Case("normalised_spectra", lambda s: (abs(s.real(6, 37)),)),
        Case("normalised_moments", lambda s: (s.moments,)),
    ],
    "3 bins, 7 shells, 100x176": [
        *on_either_geometry(lambda s: s.patch, routine=True),
        Case("filter_maps", lambda s: (s.kappa(s.patch), s.patch, s.patch.ell)),
        Case("apply_pixel_window", lambda s: (s.gamma(s.patch), s.patch), spin=2),
        Case("remove_pixel_window", lambda s: (s.gamma(s.patch), s.patch), spin=2),
        Case("apply_symmetry", lambda s: (s.gamma(s.patch), np.array(3)), spin=2),
        Case("random_symmetry", lambda s: (s.key, s.gamma(s.patch)), 1, spin=2),
        Case("random_crop", lambda s: (s.key, s.gamma(s.patch)[None], (48, 48)), 1),
        Case("random_mask", lambda s: (s.key, s.patch, (3,)), gradient=False),
        Case(
            "correlated_gaussian_fields",
            lambda s: (s.key, np.eye(3)[..., None] * s.spectrum(s.patch)[None, None], s.patch),
            1,
        ),
        Case("gaussian_shells", lambda s: (s.key, s.cosmo, s.z_edges, s.patch), 1, routine=False),
        Case("lognormal_model", lambda s: (s.cosmo, s.z_edges, s.patch), routine=False),
        Case("lognormal_spectra", lambda s: (s.lognormal(s.patch), s.patch)),
        Case(
            "LognormalStream.__call__",
            lambda s: (jl.stream_lognormal(s.key, s.lognormal(s.patch), s.patch), np.array(2)),
            1,
            gradient=False,
        ),
        Case("born_convergence", lambda s: (*s.lightcone(s.patch), s.nz), 1),
        Case("rebin_shells", lambda s: (*s.lightcone(s.patch), s.z_edges[::2]), 1),
        Case("pad_shells", lambda s: (*s.lightcone(s.patch)[1:], 9)),
        Case("add_shape_noise", lambda s: (s.key, s.gamma(s.patch) / 10, s.survey, s.patch), 1),
        Case("RedshiftModes.project", lambda s: (s.redshift_modes, s.gamma(s.patch), s.patch), 1),
        Case(
            "RedshiftModes.add_noise",
            lambda s: (s.redshift_modes, s.key, s.gamma(s.patch, 2), s.patch),
            2,
        ),
        Case("cross_pseudo_cl", lambda s: (s.kappa(s.patch), s.gamma(s.patch), s.flat_spectra), 1),
        Case(
            "gaussian_field_fisher",
            lambda s: (Partial(white_spectra), np.ones(1), s.patch),
            1,
            spin=0,
        ),
    ],
    "12 slices of 100x176": [
        Case("pca_denoise", lambda s: (s.gamma(s.patch, 12), s.patch)),
        Case("reduce_redshift", lambda s: (s.gamma(s.patch, 12), s.patch)),
        Case("denoise_shear", lambda s: (s.gamma(s.patch, 12), s.patch, s.mask(s.patch)), bins=3),
        Case("shear_to_channels", lambda s: (s.complex(1, 12, *SHAPE),)),
        Case("shear_from_channels", lambda s: (s.real(2, 12, 1, *SHAPE),)),
    ],
    "3 bins, 7 shells, nside 48": [
        *on_either_geometry(lambda s: s.sky, routine=False),
        Case("alm_to_map", lambda s: (s.alm, s.sky)),
        Case("map_to_alm", lambda s: (s.kappa(s.sky), s.sky), routine=False),
        Case("alm_to_s2fft", lambda s: (s.alm,)),
        Case("alm_from_s2fft", lambda s: (s.complex(3, 97, 193),), spin=2),
        Case("rotate_alm", lambda s: (s.alm, s.rotation)),
        Case("rotate_maps", lambda s: (s.gamma(s.sky), s.rotation), spin=2, routine=False),
        Case("regrid_maps", lambda s: (s.gamma(s.sky), jl.RegridPlan(NSIDE, 24)), spin=2),
        Case(
            "cut_patches",
            lambda s: (s.gamma(s.sky), jl.PatchCutter(NSIDE, s.patch, [0, 90], [0, 45])),
            spin=2,
        ),
        Case("to_faces", lambda s: (s.kappa(s.sky), jl.FacePlan(NSIDE))),
        Case("from_faces", lambda s: (s.real(3, 12, NSIDE, NSIDE), jl.FacePlan(NSIDE))),
        Case(
            "Footprints.cut",
            lambda s: (jl.Footprints(s.sky, jl.des_like_mask(NSIDE), 4), s.gamma(s.sky)),
            1,
        ),
        Case("ShapeCatalogue.draw", lambda s: (s.shapes, s.key), 1, gradient=False),
        Case("trace_sky", lambda s: (s.key, *s.lightcone(s.sky), s.mock_plan), 2, routine=False),
        Case("mock_shear", lambda s: (s.key, *s.lightcone(s.sky), s.mock_plan), 1, routine=False),
        Case("observe_sky", lambda s: (s.key, s.traced_sky, s.mock_plan), 1),
        Case("mock_noise_variance", lambda s: (s.traced_sky, s.mock_plan)),
        Case("mock_noise", lambda s: (s.key, s.mock_plan), gradient=False),
        Case("predict_pseudo_cl", lambda s: (s.curved_spectra, s.real(6, 97)), 1, keyword="ee"),
    ],
    "3 maps, nside 64": [
        Case("to_ring", lambda s: (s.real(3, 12 * 64**2), "nested")),
        Case("from_ring", lambda s: (s.real(3, 12 * 64**2), "nested")),
        # A larger sphere iterates in another way.
        Case("map_to_alm", lambda s: (s.complex(3, 12 * 64**2), jl.Sphere(64), 2), routine=False),
    ],
    "nside 32, regenerated tables": [
        Case(
            "alm_to_map",
            lambda s: (s.complex(2, 65 * 33), jl.Sphere(32, memory_gb=0.001), 2),
            routine=False,
        ),
    ],
    "3 bins, 2 shells, 15x22": [
        Case(
            "FieldModel.shear",
            lambda s: (s.field_model, np.array([0.3, 0.8]), s.real(2, 15, 22)),
            1,
            routine=False,
        ),
    ],
    "a grid of lmax 47": [
        Case("convergence_from_shear", lambda s: (s.complex(48, 95), jl.GridSphere(47, "mw"))),
    ],
}

#: Networks and samplers, which may take an accelerator's default precision.
LEARNING = {
    "301 rows": [
        Case("Flow.log_prob", lambda s: s.density(jl.Flow)),
        Case(
            "Flow.sample",
            lambda s: (s.density(jl.Flow)[0], s.key, s.real(5), ROWS),
            2,
            routine=False,
        ),
        Case("MaskedAutoregressiveFlow.log_prob", lambda s: s.density(jl.MaskedAutoregressiveFlow)),
        Case("MixtureDensity.log_prob", lambda s: s.density(jl.MixtureDensity)),
        Case("map_members", ensemble, 2),
        Case(
            "Standardiser.__call__",
            lambda s: (jl.Standardiser.fit(s.simulations[1]), s.real(ROWS, 5)),
            1,
        ),
        Case(
            "LinearCompressor.__call__",
            lambda s: (jl.moped(np.eye(5, 2), np.eye(5)), s.real(ROWS, 5)),
            1,
        ),
        Case("Prior.log_prob", lambda s: (jl.Prior.from_numpyro(s.prior), s.real(ROWS, 2)), 1),
        Case("pit", lambda s: (s.real(ROWS, 2), s.real(ROWS, 99, 2)), gradient=False),
        Case("gaussian_pit", lambda s: (s.real(ROWS, 2), 0.0, 1.0)),
        Case("figure_of_merit", lambda s: (s.real(ROWS, 99, 2),)),
    ],
    "7 blocks of 48x48": [
        Case(
            "ShearTransformer.__call__",
            lambda s: (s.transformer, s.real(7, 2, 3, 1, 48, 48)),
            1,
            routine=False,
        ),
        Case(
            "transformer_loss",
            lambda s: (s.transformer, s.real(7, 2, 3, 1, 48, 48), s.real(7, 2)),
            routine=False,
        ),
        Case(
            "HybridCompressor.__call__",
            lambda s: (s.hybrid, s.complex(7, 1, 3, 48, 48), s.real(7, 5)),
            1,
            routine=False,
        ),
    ],
    "fitted, 301 rows": [
        Case(
            "NeuralPosterior.log_prob",
            lambda s: (s.npe, s.drawn(s.npe), s.observed(s.npe)),
            1,
            routine=False,
        ),
        Case(
            "NeuralPosterior.sample",
            lambda s: (s.npe, s.key, s.observed(s.npe), ROWS),
            2,
            routine=False,
        ),
        Case(
            "LikelihoodPosterior.log_prob",
            lambda s: (s.nle, s.drawn(s.nle), s.observed(s.nle)),
            1,
            routine=False,
        ),
        Case(
            "LikelihoodPosterior.sample",
            lambda s: (s.nle, s.key, s.observed(s.nle), ROWS),
            1,
            gradient=False,
            routine=False,
        ),
        Case(
            "Compressor.__call__",
            lambda s: (s.mlp, s.real(ROWS, *s.mlp.stem.shape)),
            1,
            routine=False,
        ),
    ],
    "fitted, 301 images": [
        Case(
            "Compressor.__call__",
            lambda s: (s.cnn, s.real(ROWS, *s.cnn.stem.shape)),
            1,
            routine=False,
        ),
    ],
}


def by_title(groups):
    return {
        f"{case.name.removesuffix('.__call__')}, {size}": case
        for size, cases in groups.items()
        for case in cases
    }
