"""A small particle-mesh N-body code, and flat lightcones cut from its projected density.

It resolves a few Mpc/h and no halos. It gives skies with gravity's own non-Gaussianity and a
known loss of small-scale power, on which to test what was learnt from lognormal mocks.
"""

import itertools

import numpy as np
from scipy import fft, sparse

import jaxlens as jl

#: Steps before the farthest slab, from this redshift.
EARLY_STEPS, Z_START = 4, 12.0


def wavenumbers(cells, box):
    """`(kx, ky, kz)` in h/Mpc, which broadcast to the result of `rfftn`."""
    k = 2 * np.pi * fft.fftfreq(cells, box / cells).astype(np.float32)
    return np.meshgrid(k, k, abs(k[: cells // 2 + 1]), indexing="ij", sparse=True)


def linear_field(rng, cosmo, side, box):
    """The `rfftn` of the linear overdensity today, on `side` cubed points."""
    k = np.sqrt(sum(axis**2 for axis in wavenumbers(side, box)))
    nodes = np.geomspace(2 * np.pi / box, k.max(), 256)
    power = np.interp(k, nodes, jl.matter_power(cosmo, nodes, 0.0, linear=True))
    resolved = (k > 0) & (k < 0.999 * np.pi * side / box)
    white = fft.rfftn(rng.normal(size=(side,) * 3))
    return white * np.sqrt(power * (side / box) ** 3) * resolved


def cloud_in_cell(positions, cells):
    """The sparse matrix of each particle's share in each cell; positions are `(3, n)`, in cells."""
    lower = np.floor(positions)
    shares = np.stack([1 - (positions - lower), positions - lower])
    nodes = np.stack([lower, lower + 1]).astype(np.int32) % cells
    corners = list(itertools.product((0, 1), repeat=3))
    weights = np.stack([shares[i, 0] * shares[j, 1] * shares[k, 2] for i, j, k in corners], 1)
    index = np.stack(
        [(nodes[i, 0] * cells + nodes[j, 1]) * cells + nodes[k, 2] for i, j, k in corners], 1
    )
    starts = np.arange(0, index.size + 1, 8, dtype=np.int32)
    return sparse.csr_array((weights.ravel(), index.ravel(), starts), (len(index), cells**3))


def evolve(cosmo, linear, box, redshifts):
    """Yield the overdensity at falling redshifts, on a mesh twice as fine as the particles.

    It has the cloud-in-cell window. Each interval is one drift-kick-drift step in the growth
    factor, whose kick keeps the Zel'dovich solution exact, as in "FastPM" (arXiv:1603.00476).
    """
    side, cells = len(linear), 2 * len(linear)
    early = np.linspace(1 / (1 + Z_START), 1 / (1 + redshifts[0]), EARLY_STEPS + 1)[:-1]
    a = np.append(early, 1 / (1 + np.asarray(redshifts, float)))
    before, growth, after = np.asarray(
        jl.growth_factor(cosmo, np.maximum(1 / np.outer([0.99, 1, 1.01], a) - 1, 0)), float
    )
    hubble = np.sqrt(cosmo.Omega_m / a**3 + (1 - cosmo.Omega_m) / a ** (3 + 3 * cosmo.w0))
    inertia = a**3 * np.asarray(hubble) * (after - before) / (np.minimum(1.01 * a, 1) - 0.99 * a)

    k = wavenumbers(side, cells)
    potential = linear / np.maximum(sum(axis**2 for axis in k), 1e-20)
    velocity = np.float32([fft.irfftn(1j * axis * potential).ravel() for axis in k])
    positions = np.float32(2 * np.indices((side,) * 3).reshape(3, -1) + 0.5 + growth[0] * velocity)
    green = 1 / np.maximum(
        sum(4 * np.sin(axis / 2) ** 2 for axis in wavenumbers(cells, cells)), 1e-9
    )
    green[0, 0, 0] = 0

    def overdensity(shares):
        return (shares.T @ np.full(side**3, 8, np.float32) - 1).reshape((cells,) * 3)

    for step in range(1, len(a)):
        drift = np.float32(growth[step] - growth[step - 1]) / 2
        positions += drift * velocity
        shares = cloud_in_cell(positions, cells)
        potential = fft.irfftn(fft.rfftn(overdensity(shares)) * green)
        slopes = (np.roll(potential, -1, axis) - np.roll(potential, 1, axis) for axis in range(3))
        force = np.stack([shares @ slope.ravel() for slope in slopes]) / 2
        kept = np.float32(inertia[step - 1] / inertia[step])
        velocity = kept * velocity + (1 - kept) * force / np.float32(growth[step] - drift)
        positions += drift * velocity
        if step >= EARLY_STEPS:
            yield overdensity(cloud_in_cell(positions, cells))


def slabs(rng, cosmo, count, side, box):
    """The box seen along its three axes, `(count, 3, cells, cells)`, and the slabs' edges in z.

    Slabs are one box deep and run from near to far, each at the time of its middle.
    """
    z = np.asarray(jl.redshift_at_distance(cosmo, np.arange(2 * count + 1) * box / 2))
    fields = evolve(cosmo, linear_field(rng, cosmo, side, box), box, z[1::2][::-1])
    return np.array([[field.mean(axis) for axis in range(3)] for field in fields])[::-1], z[::2]


def lightcones(rng, projected, box, patch, count):
    """Shells `(slab, count, ny, nx)` of `slabs`, each with its own random axis, flips and shift.

    Like the lognormal mocks, they hold the modes that the pixels resolve, without any window.
    """
    cells = projected.shape[-1]
    k = 2 * np.pi * fft.fftfreq(cells, box / cells)
    shells = []
    for index, modes in enumerate(fft.fft2(projected) / cells**2):
        pixel = (index + 0.5) * box * np.radians(patch.pixel_arcmin / 60)
        keep = abs(k) < 0.999 * np.pi / max(pixel, box / cells)
        window = np.sinc(fft.fftfreq(cells)[keep]) ** 2
        points = pixel * np.arange(patch.shape[0]) * rng.choice([-1, 1], (2, count, 1))
        points += rng.uniform(0, box, (2, count, 1))
        rows, columns = np.complex64(np.exp(1j * points[..., None] * k[keep]) / window)
        chosen = modes[:, keep][:, :, keep][rng.integers(3, size=count)]
        shells.append((rows @ chosen @ columns.swapaxes(1, 2)).real)
    return np.array(shells)
