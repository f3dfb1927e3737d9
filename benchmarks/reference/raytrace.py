"""Multi-plane ray tracing with nothing interpolated: direct sums, and 3-vectors on the sphere.

The Jacobian is a real matrix that follows the recurrence over the two previous planes of
Hilbert et al., "Ray-tracing through the Millennium Simulation" (arXiv:0809.5035).
Also here: second-order theory, and the calls that run DORIAN (arXiv:2406.08540).
"""

import contextlib
import functools
import io
from pathlib import Path
from unittest import mock

import healpy as hp
import numpy as np
from scipy.integrate import quad, simpson

HUBBLE_DISTANCE = 2997.92458
#: In 1e10 Msun/h per (Mpc/h)^3.
CRITICAL_DENSITY = 27.7536627


def distance(omega_m, w0, z):
    def slope(z):
        return (omega_m * (1 + z) ** 3 + (1 - omega_m) * (1 + z) ** (3 + 3 * w0)) ** -0.5

    return HUBBLE_DISTANCE * quad(slope, 0, z, epsabs=1e-13)[0]


def thin_lenses(omega_m, w0, z_edges):
    """Each shell's convergence for a source at infinity, and the distance of its centroid."""
    z = np.linspace(z_edges[:-1], z_edges[1:], 65)
    chi = np.vectorize(distance)(omega_m, w0, z)
    kernel = 1.5 * omega_m / HUBBLE_DISTANCE**2 * chi * (1 + z)
    strength = simpson(kernel, x=chi, axis=0)
    return strength, simpson(kernel * chi, x=chi, axis=0) / strength


def flat_lens(delta, pixel_rad, points):
    """The deflection `(2, n)` and its gradient `(2, 2, n)` at (x, y), for odd sides."""
    y, x = np.meshgrid(
        *(2 * np.pi * np.fft.fftfreq(n, pixel_rad) for n in delta.shape), indexing="ij"
    )
    ell = np.stack([x.ravel(), y.ravel()])[:, 1:]
    potential = -2 * np.fft.fft2(delta).ravel()[1:] / delta.size / (ell**2).sum(0)
    waves = potential[:, None] * np.exp(1j * ell.T @ points)
    return (1j * ell @ waves).real, -((ell[:, None] * ell[None]) @ waves).real


def flat_rays(delta, strength, chi, chi_source, pixel_rad):
    """Positions `(2, n)` and Jacobians `(2, 2, n)` on a source plane behind all the lenses."""
    start = np.indices(delta.shape[1:])[::-1].reshape(2, -1) * pixel_rad
    now = before = start, np.eye(2)[..., None] * np.ones(start.shape[1])
    chi = [0, *chi, chi_source]
    for k, (plane, weight) in enumerate(zip(delta, strength, strict=True), 1):
        deflection, gradient = flat_lens(weight * plane, pixel_rad, now[0])
        kicks = deflection, np.einsum("ijn,jkn->ikn", gradient, now[1])
        drift = chi[k] / chi[k + 1] * (chi[k + 1] - chi[k - 1]) / (chi[k] - chi[k - 1])
        lever = 1 - chi[k] / chi[k + 1]
        terms = zip(before, now, kicks, strict=True)
        before, now = now, [old + drift * (new - old) - lever * kick for old, new, kick in terms]
    return now


def bases(theta, phi):
    """The unit vectors (radial, south, east), `(3, 3, n)`."""
    sine, cosine, east = np.sin(theta), np.cos(theta), [-np.sin(phi), np.cos(phi), 0 * phi]
    radial = [sine * np.cos(phi), sine * np.sin(phi), cosine]
    return np.array([radial, [cosine * np.cos(phi), cosine * np.sin(phi), -sine], east])


def sphere_lens(alm, lmax, theta, phi):
    """The deflection `(2, n)` and its gradient `(2, 2, n)` in the local basis, by ducc0."""
    from ducc0.sht import synthesis_general

    ell = hp.Alm.getlm(lmax)[0].astype(float)
    norm = np.maximum(ell * (ell + 1), 1)
    factors = 1, -2 * (ell > 0) / np.sqrt(norm), np.sqrt(np.maximum(norm - 2, 0) / norm)
    (kappa,), deflection, (g1, g2) = (
        synthesis_general(
            alm=np.array([alm * factor, 0 * alm][: 1 + (spin > 0)], complex),
            spin=spin,
            lmax=lmax,
            loc=np.stack([theta, phi % (2 * np.pi)], 1),
            epsilon=1e-11,
        )
        for spin, factor in enumerate(factors)
    )
    return deflection, np.array([[kappa + g1, g2], [g2, kappa - g1]])


def sphere_rays(alm, strength, chi, chi_source, nside, lmax):
    """Directions `(3, n)`, and Jacobians `(2, 2, n)` in the basis of each ray's pixel.

    Rays are straight lines in space between the lenses. The Jacobians are carried along.
    """
    frame = home = bases(*hp.pix2ang(nside, np.arange(12 * nside**2)))
    heading, chi = home[0], [0, *chi, chi_source]
    now = before = np.eye(2)[..., None] * np.ones(heading.shape[1])
    for k, (lens, weight) in enumerate(zip(alm, strength, strict=True), 1):
        angles = hp.vec2ang(frame[0].T)
        deflection, gradient = sphere_lens(weight * lens, lmax, *angles)
        local = bases(*angles)[1:]
        heading = heading - np.einsum("in,ixn->xn", deflection, local)
        heading /= np.linalg.norm(heading, axis=0)
        turn = np.einsum("ixn,jxn->ijn", frame[1:], local)
        kick = np.einsum("ijn,jkn,lkn,lmn->imn", turn, gradient, turn, now)
        drift = chi[k] / chi[k + 1] * (chi[k + 1] - chi[k - 1]) / (chi[k] - chi[k - 1])
        before, now = now, before + drift * (now - before) - (1 - chi[k] / chi[k + 1]) * kick
        along = chi[k] * (frame[0] * heading).sum(0)
        length = np.sqrt(along**2 + chi[k + 1] ** 2 - chi[k] ** 2) - along
        frame = carried(frame, (chi[k] * frame[0] + length * heading) / chi[k + 1])
    return frame[0], now


def carried(frame, direction):
    """Move `bases` along great circles to new directions."""
    tilt = (frame[1:] * direction).sum(1, keepdims=True) / (1 + (frame[0] * direction).sum(0))
    return np.concatenate([direction[None], frame[1:] - tilt * (frame[0] + direction)])


def observables(jacobian):
    """kappa, gamma and omega of Jacobians `(2, 2, ...)`."""
    (a, b), (c, d) = jacobian
    return 1 - (a + d) / 2, (d - a) / 2 - 0.5j * (b + c), (b - c) / 2


def rotation_power(delta, strength, chi, chi_source):
    """The expected |fft2(omega)|^2 of independent, square, periodic lenses, at second order.

    It is the sum over pairs of planes of w^2 sin^2(2 phi) C(l') C(l - l'), where phi is
    the angle between l' and l - l' (Krause and Hirata, arXiv:0910.3786). Each lens brings
    its own measured power, and the convolution over l' is made of FFTs.
    """
    y, x = np.meshgrid(*[np.fft.fftfreq(delta.shape[1])] * 2, indexing="ij")
    power = abs(np.fft.fft2(strength[:, None, None] * delta)) ** 2 * (x**2 + y**2 > 0)
    angle = 4 * np.arctan2(y, x)
    plain, cosine, sine = (np.fft.ifft2(power * f).real for f in (1, np.cos(angle), np.sin(angle)))
    lever = np.maximum(1 - chi[:, None] / chi, 0) * np.maximum(1 - chi / chi_source, 0)

    def pairs(maps):
        return (maps * np.tensordot(lever**2, maps, 1)).sum(0)

    # omega is the cross product of two shears, and 2 sin^2(2 phi) = 1 - cos(4 phi).
    return np.fft.fft2(pairs(plain) - pairs(cosine) - pairs(sine)).real / (2 * x.size)


def write_for_dorian(folder, delta, z_edges, omega_m):
    """Store shells as DORIAN's mass maps, for w = -1."""
    from dorian.gadget import write_massmap

    chi = [distance(omega_m, -1.0, z) for z in z_edges]
    for index, (shell, near, far) in enumerate(zip(delta, chi, chi[1:], strict=False)):
        mean = CRITICAL_DENSITY * omega_m * 4 * np.pi / 3 * (far**3 - near**3) / shell.size
        number, mass = len(delta) - 1 - index, mean * (1 + np.asarray(shell, float))
        write_massmap(str(folder), number, mass, far, near, omega_m, 1 - omega_m, 0.7, 1000.0)


def run_dorian(folder, z_source, interp, lmax, threads):
    """DORIAN's kappa, omega and Born kappa. Its shear has the opposite sign to its rays'."""
    import h5py
    from dorian import raytracing
    from ducc0.sht import synthesis_general

    # DORIAN 1.0.0 gives ducc0 no accuracy, which ducc0 now requires.
    synthesis = functools.partial(synthesis_general, epsilon=1e-5)
    with (
        mock.patch.object(raytracing, "synthesis_general", synthesis),
        contextlib.redirect_stdout(io.StringIO()),
        np.errstate(all="ignore"),
    ):
        raytracing.raytrace(
            str(folder), z_source, interp, f"{folder}/", lmax=lmax, nthreads=threads
        )
    path = Path(folder) / f"raytracing_z{z_source:.2f}_{interp}.hdf5"
    with h5py.File(path) as file:
        kappa, _, omega = observables(file["Distortion_matrix/Raytraced"][:])
        born = file["Distortion_matrix/Kappa_born"][:]
    path.unlink()
    return kappa, omega, born
