import h5py
import jax
import numpy as np
import pytest
import sacc
from astropy.io import fits

import jaxlens as jl
from jaxlens.io import read_nz, write_sacc

EVEN, UNEVEN = np.linspace(0, 2, 41), np.linspace(0, 2**0.5, 60) ** 2
PATCH, PAIRS = jl.Patch((8, 8), 10.0), [(0, 0), (0, 1), (1, 1)]


def gaussian(z, mean):
    return np.exp(-0.5 * ((z - mean) / 0.1) ** 2)


NZ = jl.RedshiftDistribution(EVEN, [gaussian(EVEN, 0.5), gaussian(EVEN, 1)])


def saved(path, kind, *tracers):
    data = sacc.Sacc()
    for name, z, mean, quantity in tracers:
        data.add_tracer("NZ", name, z, 1e50 * gaussian(z, mean), quantity=quantity)
    getattr(data, f"save_{kind}")(str(path), overwrite=True)
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.sacc"


def covariance(size):
    root = np.random.default_rng(0).normal(size=(size, size))
    return root @ root.T


@pytest.fixture(scope="module")
def correlation():
    """Three angles, of which the first holds no pair of pixels."""
    values = np.arange(1.0, 19).reshape(2, 3, 3)
    separation = np.tile([0, 12.0, 25], (3, 1))
    result = jl.ShearCorrelation(*map(jax.device_put, (*values, 2 * separation, separation)))
    return result, jl.CorrelationPlan(PATCH, [1, 5, 15, 30])


@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")
@pytest.mark.parametrize("kind", ["fits", "hdf5"])
def test_densities_on_any_grids_in_the_order_of_their_numbers(path, kind):
    sources = [("s_10", UNEVEN, 1.2, "galaxy_shear"), ("s_2", EVEN, 0.6, "galaxy_shear")]
    saved(path, kind, ("lens", EVEN, 0.8, "galaxy_density"), *sources)
    np.testing.assert_allclose(read_nz(path).mean_z, [0.6, 1.2], rtol=1e-5)
    np.testing.assert_allclose(read_nz(path, tracers=["s_10", "lens"]).mean_z, [1.2, 0.8], 1e-5)
    for options, message in [
        ({"tracers": ["s_3"]}, "'s_3' is none of its n.*'lens', 's_10', 's_2'"),
        ({"tracers": ["s_2", "s_2"]}, "each bin once"),
        ({"name": "s_2"}, "with tracers"),
        ({"density": False}, "holds dn/dz"),
    ]:
        with pytest.raises(ValueError, match=f"data.sacc: .*{message}"):
            read_nz(path, **options)
    whole = path.read_bytes()
    for cut in (100, 3000, 6000):
        path.write_bytes(whole[:-cut])
        with pytest.raises(ValueError, match=r"data\.sacc.*truncated"):
            read_nz(path)


@pytest.mark.parametrize(
    ("names", "quantity"),
    [(["low", "high"], "galaxy_shear"), (["des_0", "kids_1"], "galaxy_shear"), (["0"], "generic")],
)
def test_bins_are_never_guessed(path, names, quantity):
    saved(path, "fits", *((name, EVEN, 1, quantity) for name in names))
    with pytest.raises(ValueError, match="tracers must list the bins in order"):
        read_nz(path)


def test_repeated_tables_must_agree(path):
    with fits.open(saved(path, "fits", ("s", EVEN, 1, "galaxy_shear"))) as hdus:
        tracer = hdus["tracer:NZ:s"].copy()
    fits.append(path, tracer.data, tracer.header)
    assert read_nz(path).mean_z == pytest.approx([1])
    tracer.data["nz"][3] *= 2
    fits.append(path, tracer.data, tracer.header)
    with pytest.raises(ValueError, match="tracer 's': it is stored more than once"):
        read_nz(path)


def test_the_old_layout_and_other_hdf5(path):
    with h5py.File(path, "w") as file:
        for name, mean, spin in [("s 1", 1, b"spin2"), ("s 0", 0.7, b"spin2"), ("l", 1, b"spin0")]:
            rows = np.rec.fromarrays([UNEVEN, gaussian(UNEVEN, mean)], names="z,Nz")
            file.create_dataset(f"tracers/{name}", data=rows).attrs["type"] = np.bytes_(spin)
    np.testing.assert_allclose(read_nz(path).mean_z, [0.7, 1], rtol=1e-5)
    h5py.File(path, "w").close()
    with pytest.raises(ValueError, match="no sacc tracer"):
        read_nz(path)


def test_published_files(data_dir):
    path = data_dir / "sacc" / "example-txpipe-sacc1.sacc"
    with h5py.File(path) as file:
        tables = [file[f"tracers/LSST source_{i}"][:] for i in range(4)]
    expected = [np.average(table["z"], weights=table["Nz"]) for table in tables]
    np.testing.assert_allclose(read_nz(path).mean_z, expected, rtol=1e-5)
    path = data_dir / "sacc" / "dummy_v2.1.2.hdf5"
    with pytest.raises(ValueError, match="'nz', 'nz_b'"):
        read_nz(path)
    tracer = sacc.Sacc.load(str(path)).tracers["nz_b"]
    mean = np.trapezoid(tracer.z * tracer.nz, tracer.z) / np.trapezoid(tracer.nz, tracer.z)
    # The last cell is whole, where the trapezoid rule halves it.
    assert read_nz(path, tracers=["nz_b"]).mean_z == pytest.approx([mean], rel=0.005)


def test_a_huge_tracer_is_refused_before_it_is_read(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("tracers/s", (10**10,), [("z", "f8"), ("Nz", "f8")], chunks=(8,))
    with pytest.raises(ValueError, match="would need 320 GB"):
        read_nz(path)


@pytest.mark.parametrize("name", ["xi.fits", "xi.hdf5"])
def test_sacc_reads_correlations_with_their_covariance(tmp_path, correlation, name):
    (result, plan), names, matrix = correlation, ["9", "010"], covariance(18)
    write_sacc(tmp_path / name, result, plan, NZ, covariance=matrix, tracers=names)
    data = sacc.Sacc.load(str(tmp_path / name))
    for sign in ("plus", "minus"):
        for pair, (i, j) in enumerate(PAIRS):
            theta, xi = data.get_theta_xi(f"galaxy_shear_xi_{sign}", names[i], names[j])
            np.testing.assert_array_equal(theta, [12, 25])
            np.testing.assert_array_equal(xi, np.asarray(getattr(result, f"xi_{sign}"))[pair, 1:])
    # Each value is its place in the vector.
    places = data.mean.astype(int) - 1
    assert len(places) == 12
    np.testing.assert_array_equal(data.covariance.dense, matrix[np.ix_(places, places)])
    assert [(w.min, w.max) for w in data.get_tag("window")] == [(5, 15), (15, 30)] * 6
    for tracer, mean in zip(names, (0.5, 1), strict=True):
        expected = gaussian(EVEN, mean) / (0.1 * np.sqrt(2 * np.pi))
        np.testing.assert_allclose(data.tracers[tracer].nz, expected, atol=1e-4)
    with pytest.raises(FileExistsError):
        write_sacc(tmp_path / name, result, plan, NZ)


@pytest.mark.recipe
def test_a_measurement_on_the_sphere_keeps_its_closed_form(path):
    """The quadrupole with C_2 = 1 has xi+ = 5 / (4 pi) cos(theta / 2)^4."""
    sky, alm = jl.Sphere(8, spins=(0, 2)), np.zeros((2, 153), complex)
    alm[0, 2] = 5**0.5
    plan = jl.CorrelationPlan(sky, [2400, 3600, 4800])
    result = jl.shear_correlation(jl.alm_to_map(alm, sky, spin=2)[None], plan)
    write_sacc(path, result, plan, jl.RedshiftDistribution(EVEN, gaussian(EVEN, 1)))
    theta, xi = sacc.Sacc.load(str(path)).get_theta_xi("galaxy_shear_xi_plus", *["source_0"] * 2)
    np.testing.assert_allclose(xi, 5 / (4 * np.pi) * np.cos(np.radians(theta / 120)) ** 4, 0.02)


def test_shifted_and_uneven_bins_keep_their_densities(path, correlation):
    widths = np.gradient(UNEVEN)
    nz = jl.RedshiftDistribution(UNEVEN, [gaussian(UNEVEN, z) * widths for z in (0.5, 1)])
    write_sacc(path, *correlation, nz.shift([0.013, -0.02]))
    for tracer, mean in zip(sacc.Sacc.load(str(path)).tracers.values(), (0.513, 0.98), strict=True):
        np.testing.assert_allclose(tracer.nz, 3.989 * gaussian(tracer.z, mean), atol=0.3)
    np.testing.assert_allclose(read_nz(path).mean_z, [0.513, 0.98], atol=5e-4)


@pytest.mark.parametrize("on_sphere", [False, pytest.param(True, marks=pytest.mark.recipe)])
def test_sacc_windows_predict_the_band_powers(path, on_sphere):
    geometry, edges = (jl.Sphere(4), [2, 5, 9]) if on_sphere else (PATCH, [200, 500, 1000])
    masks = np.random.default_rng(1).uniform(0.1, 1, (2, *geometry.pixel_shape))
    plan = jl.PseudoClPlan(geometry, masks, edges)
    result = jl.Spectra(jax.device_put(np.arange(24.0).reshape(4, 3, 2)), ("ee", "eb", "be", "bb"))
    write_sacc(path, result, plan, NZ, covariance=covariance(24))
    data = sacc.Sacc.load(str(path))
    places = data.mean.astype(int)
    assert sorted(set(range(24)) - set(places)) == [12, 13, 16, 17]
    np.testing.assert_array_equal(data.covariance.dense, covariance(24)[np.ix_(places, places)])
    theory = np.tile(1 / (1 + np.asarray(plan.window_ell)), (3, 1))
    predicted = np.asarray(jl.predict_pseudo_cl(plan, ee=theory).ee)
    for pair, (i, j) in enumerate(PAIRS):
        names = f"source_{i}", f"source_{j}"
        for name in result.names if i < j else ("ee", "eb", "bb"):
            ell, values = data.get_ell_cl(f"galaxy_shear_cl_{name}", *names)
            np.testing.assert_array_equal(ell, plan.ell)
            np.testing.assert_array_equal(values, np.asarray(getattr(result, name))[pair])
        window = data.get_bandpower_windows(data.indices("galaxy_shear_cl_ee", names))
        np.testing.assert_allclose(1 / (1 + window.values) @ window.weight, predicted[pair], 1e-5)

    write_sacc(path, result, plan, NZ, components=["bb", "ee"], overwrite=True)
    assert sacc.Sacc.load(str(path)).mean.tolist() == [*range(18, 24), *range(6)]
    with pytest.raises(ValueError, match="must be of shear"):
        write_sacc(path, jl.Spectra(result.values, ("tt",)), plan, NZ)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance": np.eye(12)}, "hold 18 points"),
        ({"covariance": np.tri(18)}, "symmetric"),
        ({"covariance": np.full((18, 18), np.inf)}, "finite"),
        ({"components": ["ee"]}, "components must list"),
        ({"tracers": ["a", "a"]}, "different name"),
        ({"tracers": ["a/b", "c"]}, "no tracer name"),
        ({"tracers": ["bin: 1", "c"]}, "no tracer name"),
        ({"nz": jl.RedshiftDistribution(EVEN, EVEN)}, "1 bins of nz"),
        ({"nz": jl.RedshiftDistribution([1], [[1], [1]])}, "source planes"),
        ({"plan": None}, "must be a ShearCorrelation and a CorrelationPlan"),
        ({"plan": jl.CorrelationPlan(PATCH, [10, 20, 30, 40])}, "another plan"),
    ],
)
def test_mismatched_arguments_leave_no_file(path, correlation, options, message):
    with pytest.raises(ValueError, match=message):
        write_sacc(path, correlation[0], **{"plan": correlation[1], "nz": NZ, **options})
    assert not list(path.parent.iterdir())
