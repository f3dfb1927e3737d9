"""Write shape catalogues as surveys publish them, and bin whole columns in plain NumPy.

Every writer takes ra and dec in degrees, e1 and e2 in TreeCorr's convention, weights, and
bins counted from 0. Reading the file back gives those ellipticities, less each bin's mean.
"""

from pathlib import Path

import h5py
import healpy as hp
import numpy as np
import pyarrow
from astropy.io import fits
from astropy.table import Table
from pyarrow import parquet

from benchmarks.reference.patches import basis

DES_RESPONSE = np.array([0.7636, 0.7182, 0.6887, 0.6154])
KIDS_EDGES = np.array([0.1, 0.3, 0.5, 0.7, 0.9, 1.2])
KIDS_M = np.array([-0.009, -0.011, -0.015, 0.002, 0.007])
SHEARS = ("1p", "1m", "2p", "2m")
COLUMNS = ("ra", "dec", "e1", "e2", "weight", "bin")
#: The fields of a `CatalogueLayout` for the files of `write_generic`.
GENERIC_LAYOUT = {name: name for name in COLUMNS} | {"convention": "treecorr"}


def write_columns(path, columns):
    """Write named columns in the format of the suffix: .fits, .h5 or .parquet."""
    suffix = Path(path).suffix
    if suffix in (".fits", ".gz"):
        Table(columns).write(path, format="fits")
    elif suffix == ".parquet":
        lists = {k: list(v) if np.ndim(v) > 1 else v for k, v in columns.items()}
        parquet.write_table(pyarrow.table(lists), path)
    else:
        with h5py.File(path, "x") as file:
            file.update(columns)
    return path


def write_generic(path, ra, dec, e1, e2, weight, bins):
    """One table with the columns of `GENERIC_LAYOUT`, in the format of the suffix."""
    return write_columns(path, dict(zip(COLUMNS, (ra, dec, e1, e2, weight, bins), strict=True)))


def write_des_y3(path, ra, dec, e1, e2, weight, bins, response=DES_RESPONSE):
    """DESY3_indexcat.h5 with four bins. The shapes are multiplied by their bin's response.

    The sheared selections and weights equal the plain ones, so the selection response is 0.
    """
    r = np.broadcast_to(response, 4)[bins]
    columns = {"ra": ra, "dec": dec, "e_1": r * e1, "e_2": r * e2, "weight": weight}
    columns |= {"R11": r + 0.01, "R22": r - 0.01}
    with h5py.File(path, "x") as file:
        file.create_group("catalog/metacal/unsheared").update(columns)
        file["catalog/sompz/unsheared/bhat"] = bins
        file["index/select"] = np.flatnonzero(bins >= 0)
        for shear in SHEARS:
            file[f"catalog/metacal/sheared_{shear}/weight"] = weight
        for prefix in ("select", *(f"select_{shear}" for shear in SHEARS)):
            for n in range(4):
                file[f"index/{prefix}_bin{n + 1}"] = np.flatnonzero(bins == n)
    return path


def write_kids_1000(path, ra, dec, e1, e2, weight, bins):
    """The gold catalogue with five bins. The shapes are multiplied by their bin's 1 + m.

    Z_B is float32 in steps of 0.01, and includes the upper edge of each bin.
    """
    z = KIDS_EDGES[np.asarray(bins) + 1] - 0.01 * (np.arange(len(bins)) % 20)
    gain = 1 + KIDS_M[bins]
    singles = {"e1": gain * e1, "e2": gain * e2, "weight": weight, "Z_B": z.round(2)}
    columns = {"ALPHA_J2000": ra, "DELTA_J2000": dec, "SG_FLAG": np.ones(len(z), np.float32)}
    columns |= {name: np.float32(column) for name, column in singles.items()}
    objects = fits.BinTableHDU(Table(columns), name="OBJECTS")
    fields = fits.BinTableHDU(Table({"OBJECT_COUNT": [len(z)]}), name="FIELDS")
    fits.HDUList([fits.PrimaryHDU(), objects, fields]).writeto(path)
    return path


def corrected_shapes(e1, e2, weight, response=1.0):
    """One bin's TreeCorr shapes, less their mean, over the response, in the (theta, phi) basis."""
    e = -np.asarray(e1, float) + 1j * np.asarray(e2, float)
    return (e - np.average(e, weights=weight)) / response


def sphere_maps(nside, ra, dec, e, weight, transport=True):
    """Shear, weight, variance and count maps of one bin: eq. 10 of arXiv:2403.02314.

    With `transport`, each galaxy's south vector is first carried to its pixel's centre.
    """
    pixel = hp.ang2pix(nside, ra, dec, lonlat=True)
    if transport:
        point, south, _ = basis(np.radians(90 - dec), np.radians(ra))
        centre, centre_south, centre_east = basis(*hp.pix2ang(nside, pixel))
        tilt = (south * centre).sum(-1) / (1 + (point * centre).sum(-1))
        carried = south - (point + centre) * tilt[:, None]
        angle = np.arctan2((carried * centre_east).sum(-1), (carried * centre_south).sum(-1))
        e = e * np.exp(2j * angle)
    total, g1, g2, square, count = (
        np.bincount(pixel, w, 12 * nside**2)
        for w in (weight, weight * e.real, weight * e.imag, weight**2 * abs(e) ** 2, None)
    )
    divisor = np.where(total > 0, total, 1)
    return (g1 + 1j * g2) / divisor, total, square / (2 * divisor**2), count


def read_columns(path):
    """The whole columns of a file of `write_generic`."""
    suffix = Path(path).suffix
    if suffix == ".h5":
        with h5py.File(path) as file:
            return [file[name][:] for name in COLUMNS]
    table = fits.getdata(path) if suffix == ".fits" else parquet.read_table(path)
    return [np.asarray(table[name]) for name in COLUMNS]


def whole_column_maps(path, nside, bins):
    """The usual way to `sphere_maps`: every bin at once, with no checks and no transport."""
    ra, dec, e1, e2, weight, label = read_columns(path)
    weight, label, npix = weight.astype(float), label.astype(int), 12 * nside**2
    cell = label * npix + hp.ang2pix(nside, ra, dec, lonlat=True)
    norm = np.bincount(label, weight)
    we1, we2 = (weight * (e - (np.bincount(label, weight * e) / norm)[label]) for e in (e1, e2))
    total, g1, g2, square, count = (
        np.bincount(cell, w, bins * npix).reshape(bins, npix)
        for w in (weight, we1, we2, we1**2 + we2**2, None)
    )
    divisor = np.where(total > 0, total, 1)
    return (1j * g2 - g1) / divisor, total, square / (2 * divisor**2), count
