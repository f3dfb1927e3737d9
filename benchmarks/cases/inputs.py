"""The arguments of the cases, built when first needed, at sizes that nothing was tuned on."""

from functools import cached_property

import jax
import numpy as np
import numpyro.distributions as dist

import jaxlens as jl

NSIDE, SHAPE, ROWS = 48, (100, 176), 301
#: One epoch gives a model of the right shapes.
BRIEFLY = {"max_epochs": 1}


class Inputs:
    """Maps are white noise. Sizes are three bins or sources, and seven shells."""

    def __init__(self):
        self.key, self.cosmo = jax.random.key(0), jl.Cosmology()
        self.patch = jl.Patch(SHAPE, 5.0)
        self.z_edges, self.sources = np.linspace(0, 2.1, 8), np.array([0.5, 1.0, 2.0])
        self.z, self.k = np.linspace(0, 2, 301), np.geomspace(1e-3, 30, 301)
        self.ell = np.geomspace(20, 3000, 37)
        self.nz = jl.RedshiftDistribution(
            self.z, [self.z**2 * np.exp(-self.z / scale) for scale in (0.1, 0.15, 0.2)]
        )
        self.survey = jl.Survey(self.nz, 3.0, 0.26)
        self.prior = [dist.Uniform(-6.0, 6.0)] * 2

    def result(self, function, *arguments, **options):
        """What one kernel hands to another."""
        return function(*arguments, **options)

    def real(self, *shape, scale=1.0):
        return jax.device_put(scale * np.random.default_rng(0).standard_normal(shape, np.float32))

    def complex(self, *shape):
        return jax.device_put(np.asarray(self.real(*shape, 2)).view(np.complex64)[..., 0])

    def kappa(self, geometry, count=3):
        return self.real(count, *geometry.pixel_shape, scale=0.1)

    def gamma(self, geometry, count=3):
        return self.complex(count, *geometry.pixel_shape)

    def mask(self, geometry):
        """The first third of the pixels."""
        size = np.prod(geometry.pixel_shape)
        return np.float32(np.arange(size) < size // 3).reshape(geometry.pixel_shape)

    def lightcone(self, geometry):
        return self.cosmo, self.kappa(geometry, 7), self.z_edges

    def bands(self, geometry):
        return np.linspace(0.1, 0.9, 6) * geometry.band_limit // 1

    def spectrum(self, geometry):
        return jax.device_put(np.full(geometry.spectrum_ell.shape, 1e-9, np.float32))

    def lognormal(self, geometry):
        return self.result(jl.lognormal_model, self.cosmo, self.z_edges, geometry)

    @cached_property
    def sky(self):
        return jl.Sphere(NSIDE)

    @cached_property
    def alm(self):
        return self.complex(3, self.sky.ell.size)

    @cached_property
    def rotation(self):
        return jl.RotationPlan(self.sky, ("galactic", "equatorial"))

    @cached_property
    def flat_spectra(self):
        return jl.PseudoClPlan(self.patch, self.mask(self.patch), self.bands(self.patch))

    @cached_property
    def curved_spectra(self):
        return jl.PseudoClPlan(self.sky, self.mask(self.sky), self.bands(self.sky))

    @cached_property
    def mock_plan(self):
        return jl.MockPlan(self.sky, self.survey, jl.des_like_mask(NSIDE))

    @cached_property
    def traced_sky(self):
        return self.result(jl.trace_sky, self.key, *self.lightcone(self.sky), self.mock_plan)

    @cached_property
    def moments(self):
        return self.result(
            jl.map_moments, self.gamma(self.patch), jl.MomentPlan(self.patch, [5, 20])
        )

    @cached_property
    def shapes(self):
        ra, dec, e1, e2 = np.random.default_rng(0).uniform(size=(4, 30_000))
        bins = np.arange(ra.size) % 3
        return jl.ShapeCatalogue(
            self.sky, 90 * ra, 60 * dec, e1 / 2, e2 / 2, bins, correction=(1, 0)
        )

    @cached_property
    def redshift_modes(self):
        return jl.RedshiftModes(self.cosmo, self.survey, 2)

    @cached_property
    def field_model(self):
        priors = {"Omega_m": dist.Uniform(0.15, 0.45), "sigma8": dist.Uniform(0.5, 1.3)}
        return jl.FieldModel(jl.Patch((15, 22), 12.0), self.survey, [0, 0.9, 2.1], priors)

    @cached_property
    def simulations(self):
        """Two parameters, and five features that depend on them."""
        rng = np.random.default_rng(0)
        theta = rng.uniform(-6, 6, (ROWS, 2))
        return theta, theta @ rng.normal(size=(2, 5)) + rng.normal(size=(ROWS, 5))

    def density(self, kind):
        model = self.result(jl.initialise, self.key, kind, dimensions=3, conditions=5)
        return model, self.real(ROWS, 3), self.real(ROWS, 5)

    @cached_property
    def transformer(self):
        return self.result(
            jl.initialise, self.key, jl.ShearTransformer, slices=3, scales=3, depth=1
        )

    @cached_property
    def hybrid(self):
        sizes = {"shape": (1, 3, 48, 48), "spin": 2, "fixed": 5, "parameters": 2, "summaries": 3}
        sizes |= {"modes": 2, "octaves": 2, "units": 8, "width": 32}
        model = self.result(jl.initialise, self.key, jl.HybridCompressor, **sizes)
        model.head.scale[...] += 1  # It is zero until the model is fitted.
        return model

    @cached_property
    def npe(self):
        return jl.fit_npe(self.key, *self.simulations, self.prior, **BRIEFLY)

    @cached_property
    def nle(self):
        return jl.fit_nle(self.key, *self.simulations, self.prior, **BRIEFLY)

    @cached_property
    def mlp(self):
        return jl.fit_mlp_compressor(self.key, *self.simulations, members=2, **BRIEFLY)

    @cached_property
    def cnn(self):
        theta, faces = self.simulations[0], self.real(ROWS, 1, 2, 12, 12)
        return jl.fit_cnn_compressor(self.key, theta, faces, [1.0], members=2, **BRIEFLY)

    def observed(self, posterior):
        """The middle of the simulations' range."""
        return jax.device_put(np.mean(posterior.x_range, 0))

    def drawn(self, posterior):
        return jax.device_put(np.float32(posterior.prior.sample(self.key, ROWS)))
