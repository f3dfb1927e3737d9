"""HEALPix transforms and Kaiser-Squires on the sphere."""

import healpy as hp
import jax
import numpy as np

import jaxlens as jl
from benchmarks.gradients import compare_gradient
from benchmarks.harness import THREADS, compare, optional, timed
from benchmarks.reference import harmonic as reference


def inverse_factor(lmax):
    factor = reference.shear_factor(lmax)
    return np.divide(1, factor, out=np.zeros_like(factor), where=factor > 0)


class Healpy:
    """In float64, one map at a time."""

    def __init__(self, sky):
        self.nside, self.lmax = sky.nside, sky.lmax
        self.factor, self.inverse = reference.shear_factor(sky.lmax), inverse_factor(sky.lmax)

    def _shear(self, kappa):
        e_mode = hp.map2alm(kappa, self.lmax, iter=0) * self.factor
        return hp.alm2map_spin([e_mode, 0 * e_mode], self.nside, 2, self.lmax)

    def shear(self, kappa):
        gamma = np.empty(kappa.shape, complex)
        for pixels, out in zip(kappa, gamma, strict=True):
            out.real, out.imag = self._shear(pixels)
        return gamma

    def there_and_back(self, kappa):
        result = np.empty(kappa.shape, complex)
        for pixels, out in zip(kappa, result, strict=True):
            modes = hp.map2alm_spin(self._shear(pixels), 2, self.lmax)
            out.real, out.imag = (hp.alm2map(x * self.inverse, self.nside) for x in modes)
        return result

    def analyse(self, maps, iterations):
        return np.array([hp.map2alm(x, self.lmax, iter=iterations) for x in maps])


class Ducc:
    """In float32, all maps in one call, written straight into one complex array."""

    def __init__(self, ducc, sky, mode):
        self.sht, self.mode, self.area = ducc.sht, mode, np.float32(sky.pixel_area_sr)
        rings = ducc.healpix.Healpix_Base(sky.nside, "RING").sht_info()
        self.options = rings | {"nthreads": THREADS, "lmax": sky.lmax}
        self.factor = np.float32(reference.shear_factor(sky.lmax) * self.area)
        self.inverse = np.float32(inverse_factor(sky.lmax) * self.area)

    @staticmethod
    def _parts(maps):
        return maps.view(np.float32).reshape(*maps.shape, 2).swapaxes(1, 2)

    def shear(self, kappa):
        alm = self.sht.adjoint_synthesis(map=kappa[:, None], spin=0, **self.options)
        alm *= self.factor
        if self.mode == "STANDARD":
            alm = np.concatenate([alm, np.zeros_like(alm)], axis=1)
        gamma = np.empty(kappa.shape, np.complex64)
        self.sht.synthesis(alm=alm, map=self._parts(gamma), spin=2, mode=self.mode, **self.options)
        return gamma

    def there_and_back(self, kappa):
        alm = self.sht.adjoint_synthesis(map=self._parts(self.shear(kappa)), spin=2, **self.options)
        alm *= self.inverse
        result = np.empty(kappa.shape, np.complex64)
        for part in (slice(0, 1), slice(1, 2)):
            pixels = self._parts(result)[:, part]
            self.sht.synthesis(alm=alm[:, part], map=pixels, spin=0, **self.options)
        return result

    def analyse(self, maps, iterations):
        maps, options = maps[:, None], self.options | {"spin": 0}
        alm = self.sht.adjoint_synthesis(map=maps, **options) * self.area
        for _ in range(iterations):
            residual = maps - self.sht.synthesis(alm=alm, **options)
            alm += self.sht.adjoint_synthesis(map=residual, **options) * self.area
        return alm[:, 0]


def shear(kappa, sky):
    return jl.shear_from_convergence(kappa, sky, iterations=0)


def there_and_back(kappa, sky):
    return jl.convergence_from_shear(shear(kappa, sky), sky, iterations=0)


def sphere_rows(nside, batch, *, headline=False, more=False, lmax=None):
    """`more` adds one direction alone, analysis with iterations, and a gradient."""
    sky, plan_s = timed(lambda: jl.Sphere(nside, lmax))
    peers = {"healpy": Healpy(sky)}
    if ducc := optional("ducc0"):
        peers |= {f"ducc0, {mode}": Ducc(ducc, sky, mode) for mode in ("STANDARD", "GRAD_ONLY")}
    for count in (batch, 1) if headline else (batch,):
        kappa = np.random.default_rng(0).standard_normal((count, 12 * nside**2), np.float32)
        targets = {"ducc0": 2, "healpy": 4} if count > 1 else {"healpy": 1.5}
        rows(sky, plan_s, peers, kappa, targets if headline else {}, more and count == batch)


def rows(sky, plan_s, peers, kappa, targets, more):
    resident = jax.device_put(kappa)
    size = (
        f"nside {sky.nside}, {len(kappa)} maps" if len(kappa) > 1 else f"nside {sky.nside}, 1 map"
    )
    size += f", lmax {sky.lmax}" * (sky.lmax != 2 * sky.nside)
    compare(
        f"Convergence to shear and back, {size}",
        lambda: there_and_back(resident, sky),
        {name: lambda peer=peer: peer.there_and_back(kappa) for name, peer in peers.items()},
        plan_s=plan_s,
        targets=targets,
        budget_s=15 if targets else 4,
    )
    if not more:
        return
    rivals = {name: lambda peer=peer: peer.shear(kappa) for name, peer in peers.items()}
    if sky.nside <= 32:
        rivals["NumPy"] = lambda: [reference.sphere_shear(x, sky.nside, sky.lmax) for x in kappa]
    compare(f"Convergence to shear, {size}", lambda: shear(resident, sky), rivals, plan_s=plan_s)
    compare(
        f"map_to_alm with its default 5 iterations, {size}",
        lambda: jl.map_to_alm(resident, sky),
        {
            k: lambda peer=peer: peer.analyse(kappa, 5)
            for k, peer in peers.items()
            if "GRAD" not in k
        },
        plan_s=plan_s,
    )
    compare_gradient(f"convergence to shear, {size}", shear, resident, sky)


def main():
    sphere_rows(256, 16, headline=True, more=True)
    sphere_rows(512, 16, headline=True)
    sphere_rows(384, 3)
    sphere_rows(128, 5, lmax=383)
    sphere_rows(48, 7)
    sphere_rows(32, 3, more=True)


if __name__ == "__main__":
    main()
