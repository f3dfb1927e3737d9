"""From a cosmology to a mass map, a correlation function and a gradient."""

# [sky]
import jax
import jax.numpy as jnp

import jaxlens as jl

cosmo = jl.Cosmology(Omega_m=0.3, sigma8=0.8)
z_edges = jnp.linspace(0.0, 1.5, 9)
sky = jl.Sphere(nside=16)

delta = jl.lognormal_shells(jax.random.key(0), cosmo, z_edges, sky)  # (shell, npix)
kappa = jl.born_convergence(cosmo, delta, z_edges, [0.5, 1.0])  # (source, npix)
gamma = jl.shear_from_convergence(kappa, sky)  # g1 + i g2
recovered = jl.convergence_from_shear(gamma, sky)  # kappa_E + i kappa_B
print(f"rms of E: {recovered.real.std():.1e}, of B: {recovered.imag.std():.1e}")

# [patch]
patch = jl.Patch((32, 32), pixel_arcmin=6.0)
survey = jl.csst_survey(bins=2, subsets=1, z_max=1.5)
plan = jl.CorrelationPlan(patch, edges_arcmin=[6, 15, 40])


def mock_xi(key, cosmo, survey, plan):
    sky_key, noise_key, mask_key = jax.random.split(key, 3)
    delta = jl.lognormal_shells(sky_key, cosmo, z_edges, patch)
    kappa = jl.born_convergence(cosmo, delta, z_edges, survey.nz)
    gamma = jl.add_shape_noise(noise_key, jl.shear_from_convergence(kappa, patch), survey, patch)
    return jl.shear_correlation(gamma, plan, jl.random_mask(mask_key, patch)).xi_plus


# [transform]
@jax.jit
@jax.vmap
def xi_and_slope(sigma8):
    def xi(sigma8):
        return mock_xi(jax.random.key(1), jl.Cosmology(sigma8=sigma8), survey, plan)[-1, 0]

    return jax.jvp(xi, (sigma8,), (1.0,))


xi, slope = xi_and_slope(jnp.array([0.79, 0.80, 0.81]))
print(f"d xi / d sigma8: {slope[1]:.3e}; by differences: {(xi[2] - xi[0]) / 0.02:.3e}")
