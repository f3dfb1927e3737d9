"""Write the files that pin version 1 of the format of `CatalogueMaps`. Never run it again."""

import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxlens as jl
from benchmarks.reference.catalogues import write_columns

#: Two galaxies in each of two bins, all at the centre of pixel 4 of nside 1.
COLUMNS = {
    "ra": [0.0] * 4,
    "dec": [0.0] * 4,
    "e1": [0.1, 0.3, 0.0, 0.0],
    "e2": [0.0, 0.0, 0.2, 0.4],
    "w": [1.0, 3.0, 2.0, 2.0],
    "z": [0.2, 0.3, 0.8, 3.0],
}

if __name__ == "__main__":
    layout = jl.io.CatalogueLayout(
        **{name: name for name in ("ra", "dec", "e1", "e2")},
        convention="treecorr",
        weight="w",
        angle_unit="deg",
        select=["w > 0"],
        redshift="z",
        edges=[0, 0.5, np.inf],
        response=[1, 0.5],
        subtract_mean=False,
    )
    grids = {
        "sphere": {"nside": 1, "key": jax.random.key(7)},
        "patch": {"patch": jl.Patch((1, 3), 10.0), "centres_deg": [(0, 0)]},
    }
    with tempfile.TemporaryDirectory() as folder:
        path = write_columns(Path(folder) / "four.fits", COLUMNS)
        for name, grid in grids.items():
            maps = jl.io.read_catalogue(path, layout, **grid)
            maps.save(Path(__file__).with_name(f"catalogue_maps_{name}_v1.npz"))
