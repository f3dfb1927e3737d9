import chex
import healpy as hp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from astropy.io import fits

from benchmarks.reference import peaks as reference
from jaxlens.geometry import GridSphere, Patch, Sphere, _sampling
from jaxlens.lensing.kaiser_squires import convergence_modes
from jaxlens.summaries._peak_search import histogram, widest_range
from jaxlens.summaries.peaks import (
    PeakPlan,
    find_peaks,
    fit_peak_ranges,
    peak_counts,
    peak_counts_of_modes,
)

PATCH = Patch((24, 27), 6.0)
PATCH_RADII = [0, 14]
SKY_RADII = [200, 900]
FOOTPRINT = np.dot([0.6, 0, 0.8], hp.pix2vec(8, np.arange(768))) > -0.4


@pytest.fixture(scope="module")
def sky():
    return Sphere(8)


@pytest.fixture(scope="module")
def holed():
    """A masked patch's plan, fitted to noise, and its mask."""
    mask = np.ones(PATCH.shape, bool)
    mask[:3], mask[10:13, 5:9] = False, False
    return fit_peak_ranges(draw(0, PATCH), PeakPlan(PATCH, mask, PATCH_RADII, 5), least=2), mask


def draw(seed, geometry, kind=float):
    """Three bins with the amplitude of real maps, so that cross maps are tiny."""
    real, imag = 0.003 * np.random.default_rng(seed).normal(size=(2, 3, *geometry.pixel_shape))
    return real + 1j * imag if kind is complex else real + 0.002


def assert_counts(counts, heights, plan):
    expected = reference.histograms(heights, plan.edges)
    assert expected.sum(-1).all()
    np.testing.assert_array_equal(counts, expected)


@pytest.mark.parametrize(("kind", "whole_maps"), [(complex, False), (float, True)])
def test_sphere_matches_healpy(sky, kind, whole_maps, monkeypatch):
    if whole_maps:
        monkeypatch.setattr(_sampling, "_MOST_WAVES", 0)
    maps = draw(1, sky, kind)
    neighbours = reference.sphere_neighbours(FOOTPRINT)
    heights = reference.sphere_heights(maps, FOOTPRINT, SKY_RADII, 16, neighbours)
    ranges = [[widest_range(h, 5, 2) for h in pair] for pair in heights]
    plan = PeakPlan(sky, FOOTPRINT, SKY_RADII, 5, ranges=ranges)
    assert isinstance(plan.sampler, _sampling.MapSampler) == whole_maps
    assert_counts(peak_counts(maps, plan, iterations=0), heights, plan)
    if kind is complex:
        modes = jax.jit(convergence_modes, static_argnums=2)(maps * FOOTPRINT, sky, 0)
        assert_counts(peak_counts_of_modes(modes[None, :, 0], plan)[0], heights, plan)


def test_sampler_matches_healpy_in_float64_at_any_band_limit():
    rng = np.random.default_rng(2)
    alm = rng.normal(size=(171, 2)) @ [1, 1j]
    pixels = np.flatnonzero(rng.random(432) < 0.6)
    with jax.enable_x64():
        sky = Sphere(6, 17, spins=(), dtype="float64")
        sampler, rows = _sampling.build_sampler(sky, pixels)
        values = jax.jit(lambda s, x: s(x, sky))(sampler, alm[:, None])
    np.testing.assert_allclose(np.array(values)[rows, 0], hp.alm2map(alm, 6)[pixels], atol=1e-12)


def test_top_hat_is_the_mean_over_a_disc(sky):
    windows = PeakPlan(sky, radii_arcmin=[0, 1e-3, 1800]).windows
    np.testing.assert_allclose(windows[:2], 1, atol=1e-6)
    cosines = 1 - (1 - np.cos(np.pi / 6)) * (np.arange(10_000) + 0.5) / 10_000
    means = np.polynomial.legendre.legvander(cosines, 16).mean(0)
    np.testing.assert_allclose(windows[2], means, atol=1e-6)


def test_masked_patch_matches_scipy(holed):
    (plan, mask), maps = holed, draw(3, PATCH)
    heights = reference.patch_heights(maps, 6.0, PATCH_RADII, mask, plan.padded_shape)
    assert_counts(peak_counts(maps.astype(">f8"), plan), heights, plan)


def test_periodic_shear_matches_scipy_in_float64():
    maps = draw(4, PATCH, complex)
    with jax.enable_x64():
        plan = fit_peak_ranges(maps, PeakPlan(PATCH, None, PATCH_RADII, 5), least=2)
        counts = peak_counts(maps, plan)
        assert counts.dtype == np.float64
        assert_counts(counts, reference.patch_heights(maps, 6.0, PATCH_RADII), plan)


def test_a_long_patch_with_odd_sides_matches_scipy():
    patch = Patch((515, 7), 6.0)
    maps = draw(10, patch)
    heights = reference.patch_heights(maps, 6.0, PATCH_RADII)
    ranges = [[widest_range(h, 5, 2) for h in pair] for pair in heights]
    plan = PeakPlan(patch, None, PATCH_RADII, 5, ranges=ranges)
    assert_counts(peak_counts(maps, plan), heights, plan)


@pytest.mark.parametrize("rows", [1, 255, 256, 1021])
def test_partial_counts_never_overflow_a_byte(rows):
    counts = jax.jit(histogram)(jnp.ones((rows, 1, 1, 3)), jnp.array([[[0.0, 1, 2]]]))
    assert counts.tolist() == [[[0, 3 * rows]]]


def test_an_equiangular_sphere_is_never_taken_for_a_patch():
    with pytest.raises(ValueError, match="Patch or a Sphere, not a GridSphere"):
        PeakPlan(GridSphere(2, "gl"))


@pytest.mark.slow
def test_real_map_matches_scipy(data_dir):
    kappa = fits.getdata(data_dir / "nbody_flat" / "ktng_kappa360v2.fits")[None]
    mask = np.ones((360, 360), bool)
    plan = PeakPlan(Patch(mask.shape, 0.29), mask, [1, 3], ranges=[-0.03, 0.11])
    heights = reference.patch_heights(kappa.astype(float), 0.29, [1, 3], mask, plan.padded_shape)
    assert_counts(peak_counts(kappa, plan), heights, plan)


def test_cross_map_of_a_patch_lies_on_its_footprint():
    # Two blobs either side of the footprint's centre, (6, 20), convolve to one at the centre.
    y, x = np.indices(PATCH.shape)
    mask = (abs(y - 6) <= 5) & (abs(x - 20) <= 5)
    maps = np.exp(-0.3 * np.array([(y - 6 - d) ** 2 + (x - 20 + d) ** 2 for d in (1, -1, 0)]))
    first, second = (m[mask] - m[mask].mean() for m in maps[:2])
    plan = PeakPlan(PATCH, mask, 0, 1)
    height = first @ second[::-1] * np.sqrt(PATCH.pixel_area_sr / np.prod(plan.padded_shape))
    plan = PeakPlan(PATCH, mask, 0, 1, ranges=[0.999 * height, 1.001 * height])
    assert peak_counts(maps, plan)[1, 0, 0] == 1


def test_seven_neighbours_plateaus_and_masks():
    sky, maps = Sphere(4, spins=()), np.zeros(192)
    maps[[24, 191]] = 1, 2
    assert np.flatnonzero(find_peaks(maps, sky)).tolist() == [24, 191]
    assert not find_peaks(np.ones(192), sky).any()
    assert not find_peaks(-np.ones(192), sky, np.arange(192) < 96).any()


def test_a_patch_wraps_round_unless_it_has_a_mask():
    maps = np.zeros(PATCH.shape)
    maps[[0, 23, 5, 9, 9], [4, 5, 26, 9, 10]] = 1, 2, 1, 3, 3
    assert np.argwhere(find_peaks(maps, PATCH)).tolist() == [[5, 26], [23, 5]]
    assert not find_peaks(maps, PATCH, np.ones(PATCH.shape)).any()


def test_a_constant_has_no_peaks_after_smoothing(holed):
    plan = PeakPlan(PATCH, holed[1], PATCH_RADII, 5, ranges=[-9, 9])
    constants = np.ones((3, *PATCH.shape)) * np.reshape([-1, 0.1, 0], (3, 1, 1))
    assert not peak_counts(constants, plan).any()


@pytest.mark.parametrize(("height", "expected"), [(1, [1, 0]), (2, [0, 1]), (3, [0, 0])])
def test_bins_are_half_open(height, expected):
    # Fourier transforms of this size are exact.
    maps = np.zeros((1, 4, 4))
    maps[0, 1, 1] = height
    plan = PeakPlan(Patch((4, 4), 10800 / np.pi), None, 0, 2, ranges=[1, 3])
    assert peak_counts(maps, plan)[0, 0].tolist() == expected


@pytest.mark.parametrize("filler", [np.nan, np.inf, hp.UNSEEN])
def test_masked_pixels_may_hold_anything(holed, filler):
    (plan, mask), maps = holed, draw(5, PATCH)
    dirty = np.where(mask, maps, filler)
    np.testing.assert_array_equal(peak_counts(dirty, plan), peak_counts(maps, plan))
    with pytest.raises(ValueError, match="maps holds NaN"):
        peak_counts(dirty[:, ::-1], plan)


def test_noise_vmap_no_retrace_and_bad_traced_pixels(holed):
    @jax.jit
    @chex.assert_max_traces(1)
    def measure(maps, noise, plan):
        return jax.vmap(lambda x: peak_counts(x, plan, noise=noise))(maps)

    plan, maps, noise = holed[0], np.array([draw(seed, PATCH) for seed in (6, 7)]), draw(8, PATCH)
    expected = [np.subtract(peak_counts(x, plan), peak_counts(noise, plan)) for x in maps]
    np.testing.assert_array_equal(measure(maps, noise, plan), expected)
    for bad in (np.nan, hp.UNSEEN):
        maps[0, 1, 20, 20] = bad
        result = measure(maps, noise, plan)
        assert np.isnan(result[0]).all()
        np.testing.assert_array_equal(result[1], expected[1])


def test_derivatives_are_zero_in_both_modes(holed):
    def total(maps):
        return peak_counts(maps, holed[0]).sum() + maps[0, 9, 9]

    both = jax.jit(lambda x: (jax.grad(total)(x), jax.jvp(total, (x,), (jnp.ones_like(x),))[1]))
    gradient, tangent = both(draw(9, PATCH))
    assert tangent == gradient[0, 9, 9] == abs(np.array(gradient)).sum() == 1


def test_products_ask_for_full_precision(sky):
    plan = PeakPlan(sky, FOOTPRINT, SKY_RADII, ranges=[0, 1])
    text = jax.jit(peak_counts).lower(draw(0, sky), plan).as_text()
    assert text.count("dot_general") == text.count("[HIGHEST, HIGHEST]") > 0


def test_fitted_ranges_fill_every_bin_at_any_scale(holed):
    mocks = np.array([draw(seed, PATCH) for seed in range(6)])
    plan, tiny = (fit_peak_ranges(mocks * x, holed[0], least=3) for x in (1, 2.0**-30))
    counts = np.array([peak_counts(mock, plan) for mock in mocks])
    assert counts.mean(0)[[0, 3, 5], 0].min() >= 3
    assert counts.sum(0).min() > 0
    np.testing.assert_array_equal(peak_counts(mocks[0] * 2.0**-30, tiny), counts[0])


@pytest.mark.parametrize(
    ("peaks", "fewest", "kept"), [(5000, 10, 0.99), (400, 10, 0.8), (120, 3, 0.85), (5, 0, 1)]
)
def test_ranges_give_way_when_peaks_are_few(peaks, fewest, kept):
    heights = 1e-9 * np.random.default_rng(peaks).normal(size=peaks)
    counts, _ = np.histogram(heights, 14, widest_range(heights, 14, 10))
    assert counts.min() >= fewest
    assert counts.sum() >= kept * peaks


@pytest.mark.parametrize("heights", [[], [0], [-1e-9], [2, 2]])
def test_ranges_of_next_to_no_peaks(heights):
    low, high = widest_range(np.array(heights), 14, 10)
    assert low < min(heights, default=0) <= max(heights, default=0) < high


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radii_arcmin": 100}, "largest disc"),
        ({"radii_arcmin": [np.nan]}, "radii_arcmin"),
        ({"bins": 0}, "bins must be"),
        ({"ranges": [1, 0]}, "low end first"),
        ({"ranges": np.ones((6, 2))}, "ranges has shape"),
        ({"mask": np.zeros(PATCH.shape)}, "zero everywhere"),
        ({"mask": np.eye(*PATCH.shape)}, "no pixel with all its neighbours"),
        ({"mask": np.ones((3, *PATCH.shape))}, "one map"),
        ({"mask": -np.ones(PATCH.shape)}, "non-negative"),
    ],
)
def test_bad_plans(options, message):
    with pytest.raises(ValueError, match=message):
        PeakPlan(PATCH, **{"radii_arcmin": 6, **options})


def test_bad_maps(holed):
    plan, maps = holed[0], draw(0, PATCH)
    with pytest.raises(ValueError, match="fit_peak_ranges"):
        peak_counts(maps, PeakPlan(PATCH, radii_arcmin=6))
    with pytest.raises(ValueError, match="3 pairs of bins"):
        peak_counts(maps[:2], plan)
    with pytest.raises(ValueError, match="axis of one or more"):
        peak_counts(maps[0], plan)
    with pytest.raises(ValueError, match="alike in shape and kind"):
        peak_counts(maps, plan, noise=maps + 0j)
