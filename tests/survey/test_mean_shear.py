import healpy as hp
import numpy as np
import pytest
from astropy.table import Table

from jaxlens.io import CatalogueLayout, read_catalogue


def test_a_constant_under_a_mask_is_zero_once_the_mean_is_removed(tmp_path):
    ra, dec = hp.pix2ang(4, np.arange(70), lonlat=True)
    names = ["ra", "dec", "e1", "e2", "weight"]
    columns = [ra, dec, np.full(70, 0.5), np.zeros(70), np.linspace(1, 2, 70)]
    Table(columns, names=names).write(tmp_path / "shapes.fits")
    layout = CatalogueLayout(**{name: name for name in names}, convention="healpix")
    maps = read_catalogue(tmp_path / "shapes.fits", layout, nside=4)
    assert maps.mean_shear == pytest.approx([0.5])
    np.testing.assert_allclose(maps.gamma, 0, atol=1e-7)
