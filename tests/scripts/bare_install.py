"""Import every module and run Kaiser-Squires, offline and without the packages named."""

import importlib
import pkgutil
import sys


def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise RuntimeError(f"the network was needed: {event}")


if __name__ == "__main__":
    sys.modules.update({name: None for name in sys.argv[1:] if name not in sys.modules})
    sys.addaudithook(refuse_network)

    import healpy
    import numpy as np

    import jaxlens as jl

    for module in pkgutil.walk_packages(jl.__path__, "jaxlens."):
        print(importlib.import_module(module.name).__name__)
    # These are imported only when they are used.
    for name in [
        "astropy.io.fits",
        "h5py",
        "jax_cosmo",
        "numpyro",
        "pyarrow.parquet",
        "s2fft",
        "sacc",
        "yaml",
    ]:
        importlib.import_module(name)

    cosine = healpy.pix2vec(4, np.arange(192))[2]
    kappa = jl.convergence_from_shear((cosine**2 - 1) / 2 + 0j, jl.Sphere(4))
    np.testing.assert_allclose(kappa, (3 * cosine**2 - 1) / 2, atol=1e-3)
