"""Write runs in the public layouts, with none of jaxlens's readers.

Each writer takes `counts` (shell, npix) in RING order and `z_edges` from 0, both near to
far, and `parameters`, a dict of `Cosmology` fields. It returns the path to open.
"""

import math
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
from scipy.optimize import brentq

from benchmarks.reference.cosmology import distance

DEFAULTS = {
    "Omega_m": 0.3, "sigma8": 0.8, "w0": -1.0, "h": 0.7, "Omega_b": 0.047, "n_s": 0.965, "m_nu": 0.0
}  # fmt: skip
COSMOGRID_FILES = {
    "raw": "compressed_shells.npz",
    "raw_h5": "compressed_shells.h5",
    "nside512": "shells_nside=512.npz",
    "baryonified": "baryonified_shells.npz",
    "v11": "baryonified_shells_v11.h5",
}
_BOX = 1250.0
_INFO = [("shell_id", "i4")] + [
    (name, "f4") for name in ("lower_z", "upper_z", "lower_com", "upper_com", "shell_com")
]


def _complete(parameters):
    return SimpleNamespace(**{k: float(v) for k, v in (DEFAULTS | dict(parameters)).items()})


def _without_w(p):
    return SimpleNamespace(Omega_m=p.Omega_m, w0=-1.0)


def _made(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    return Path(folder)


def write_gower_street(folder, counts, z_edges, parameters, *, uses_class=False, archive=False):
    """Two more steps lie beyond the last shell: one is incomplete, and one has no file."""
    folder, p = _made(folder), _complete(parameters)
    z = np.append(z_edges, [z_edges[-1] + 0.5, 49.0])[::-1]
    steps, nside = len(z) - 1, math.isqrt(len(counts[0]) // 12)
    for step, shell in zip(range(steps, 2, -1), map(np.asarray, counts), strict=True):
        if shell.dtype.kind in "iu":
            shell = shell.astype(np.uint16 if shell.max() < 65535 else np.int32)
        np.save(folder / f"run.{step:05d}.lightcone.npy", shell)
    np.save(folder / "run.00002.incomplete.npy", shell * (np.arange(shell.size) % 3 == 0))

    chi = distance(_without_w(p), z)
    triples = [(x[:-1], x[1:], -np.diff(x)) for x in (z, chi, chi / _BOX)]
    np.savetxt(
        folder / "z_values.txt",
        np.column_stack([np.arange(steps) + 1, *(x for triple in triples for x in triple)]),
        ["%d"] + ["%.6f"] * 9,
        ",",
        header="Step,z_far,z_near,delta_z,cmd_far(Mpc/h),cmd_near(Mpc/h),delta_cmd(Mpc/h),"
        "cmd/box_far,cmd/box_near,delta_cmd/box",
    )
    np.savetxt(folder / "run.log", np.column_stack([1 / (1 + z), z, 0 * z]), "%.10e")
    if uses_class:
        own = 'bClass = 1\nachClassFilename = "class.hdf5"\ndNormalization = 2.1e-9\ndOmega0 = 0.0'
    else:
        own = (
            f"h = {p.h}\ndOmega0 = {p.Omega_m}\ndOmegaDE = {1 - p.Omega_m}\n"
            f'w0 = math.cos(math.pi) * {-p.w0}\ndSigma8 = {p.sigma8}\nachTfFile = "transfer.txt"'
        )
    (folder / "control.par").write_text(
        f'import math\n\nachOutName = "run"\ndBoxSize = {_BOX}  # Mpc/h\nnGrid = 1080\niSeed = 1\n'
        f"dRedFrom = 49\nnSteps = {steps}\nnSideHealpix = {nside}\ndSpectral = {p.n_s}\n{own}\n"
        "dHubble0 = math.sqrt(math.pi * 8 / 3)\n"
    )
    if not archive:
        return folder
    packed = folder.with_name(f"{folder.name}.tar.gz")
    with tarfile.open(packed, "w:gz", compresslevel=1) as tar:
        tar.add(folder, folder.name)
    shutil.rmtree(folder)
    return packed


def shell_info(z_edges, parameters):
    """CosmoGrid's records of its shells, near to far."""
    z, p = np.asarray(z_edges, float), _complete(parameters)
    chi, middle = distance(p, z), distance(p, (z[:-1] + z[1:]) / 2)
    columns = zip(range(len(middle)), z[:-1], z[1:], chi[:-1], chi[1:], middle, strict=True)
    rows = [(f"CosmoML-shell_z-high={row[2]:.6g}_z-low={row[1]:.6g}.fits", *row) for row in columns]
    return np.array(rows, [("shell_name", "U512"), *_INFO])


def cosmogrid_parameters(parameters):
    """The parameters under CosmoGrid's names; its `m_nu` is the mass of one of three species."""
    p = _complete(parameters)
    neutrinos = p.m_nu / 93.14 / p.h**2
    return {
        "As": 3e-09, "bary_Mc": 6.6e13, "bary_nu": 0.0, "H0": 100 * p.h,
        "O_cdm": p.Omega_m - p.Omega_b - neutrinos, "O_nu": neutrinos, "Ob": p.Omega_b,
        "Ol": 1 - p.Omega_m, "Om": p.Omega_m, "m_nu": p.m_nu / 3, "ns": p.n_s, "s8": p.sigma8,
        "w0": p.w0, "wa": 0.0,
    }  # fmt: skip


def write_params_yml(folder, parameters):
    lines = [f"{name}: {value!r}\n" for name, value in cosmogrid_parameters(parameters).items()]
    (_made(folder) / "params.yml").write_text("".join(lines))


def write_cosmogrid(
    folder, counts, z_edges, parameters, *, variant="raw", order=None, plain=None, params_in="run"
):
    """Write one of `COSMOGRID_FILES`.

    `order` permutes the rows. `plain` holds the counts without baryons, for "v11", whose
    redshifts are only in the metainfo. `params_in` is "run", "cosmology" or None.
    """
    folder, counts = _made(folder), np.asarray(counts)
    file, info = folder / COSMOGRID_FILES[variant], shell_info(z_edges, parameters)
    if params_in:
        write_params_yml(folder if params_in == "run" else folder.parent, parameters)
    if order is not None:
        counts, info = counts[order], info[order]
    if file.suffix == ".npz":
        np.savez_compressed(file, shells=counts, shell_info=info)
        return folder
    with h5py.File(file, "w") as out:
        if variant == "raw_h5":
            out["shell_info"] = info.astype([("shell_name", "S512"), *_INFO])
        for row, shell in enumerate(counts):
            if variant == "raw_h5":
                out.create_dataset(f"shells/{row}", data=shell, compression="gzip")
                continue
            base = np.roll(shell, 1) if plain is None else plain[row]
            change = shell.astype(np.float32) - base.astype(np.float32)
            out.create_dataset(f"nobaryon_shells/shell{row:03d}", data=base, compression="gzip")
            out[f"diff_shell_inds/shell{row:03d}"] = np.flatnonzero(change).astype(np.uint32)
            out[f"diff_shell_vals/shell{row:03d}"] = change[change != 0]
    return folder


def write_metainfo(file, cosmologies):
    """`cosmologies` maps paths such as "CosmoGrid/raw/grid/cosmo_000001" to (edges, parameters)."""
    rows = [(*cosmogrid_parameters(p).values(), f"{path}/") for path, (_, p) in cosmologies.items()]
    dtype = [(name, "f8") for name in cosmogrid_parameters({})] + [("path_par", "S128")]
    with h5py.File(file, "w") as out:
        out["parameters/all"] = out["parameters/grid"] = np.array(rows, dtype)
        for path, described in cosmologies.items():
            out[f"shell_info/{path}"] = shell_info(*described)[[n for n, _ in _INFO]].astype(_INFO)


def write_gadget(folder, counts, z_edges, parameters, *, parts=1, dorian=True):
    """As `dorian`, the scale factors are those of the true distances for w = -1."""
    p, z = _complete(parameters), np.asarray(z_edges, float)
    chi = distance(p, z)
    if dorian and p.w0 != -1:
        z = [brentq(lambda x, d=d: distance(_without_w(p), [x])[0] - d, 0, 1e3) for d in chi]
    for shell, mass in enumerate(counts):
        number = len(counts) - 1 - shell
        inner = _made(Path(folder) / f"mapsdir_{number:03d}")
        for k, part in enumerate(np.array_split(8.6 * np.asarray(mass, np.float32), parts)):
            with h5py.File(inner / f"maps_{number:03d}.{k}.hdf5", "w") as out:
                out["Maps/Mass"] = part
                out.create_group("Header").attrs.update(
                    ComDistStart=chi[shell + 1], ComDistEnd=chi[shell],
                    AscaleStart=1 / (1 + z[shell + 1]), AscaleEnd=1 / (1 + z[shell]),
                    NpixLocal=part.size, NpixTotal=len(mass), Nside=math.isqrt(len(mass) // 12),
                    NumFiles=parts,
                )  # fmt: skip
                out.create_group("Parameters").attrs.update(
                    Omega0=p.Omega_m, OmegaLambda=1 - p.Omega_m, HubbleParam=p.h, BoxSize=_BOX
                )
    return Path(folder)


def write_arrays(folder, counts, z_edges, parameters, *, name="counts"):
    """A folder of `.npy` files, or one file if the path ends in `.npz`."""
    path, arrays = Path(folder), {name: counts, "z_edges": z_edges, **parameters}
    if path.suffix == ".npz":
        np.savez(_made(path.parent) / path.name, **arrays)
    else:
        for key, array in arrays.items():
            np.save(_made(path) / f"{key}.npy", array)
    return path


def write_suite(folder, layout, runs, **options):
    """Write (counts, z_edges, parameters) for each run, and the suite's table; return the paths.

    `layout` is "gower_street", where every second run starts from CLASS; "cosmogrid", where
    neighbours with equal parameters share a cosmology's folder; "gadget"; or "arrays".
    `options` go to the layout's writer.
    """
    folder, paths, listed, cosmologies = _made(folder), [], [], {}
    for number, (counts, z_edges, parameters) in enumerate(runs, 1):
        run = (counts, z_edges, parameters)
        listed.append(_complete(parameters))
        if layout == "gower_street":
            kind = {"uses_class": number % 2 == 0} | options
            paths.append(write_gower_street(folder / f"sim{number:05d}", *run, **kind))
        elif layout == "cosmogrid":
            if number == 1 or listed[-1] != listed[-2]:
                first, home = number, f"CosmoGrid/raw/grid/cosmo_{number:06d}"
                cosmologies[home] = (z_edges, parameters)
            paths.append(write_cosmogrid(folder / home / f"run_{number - first}", *run, **options))
        else:
            write = {"gadget": write_gadget, "arrays": write_arrays}[layout]
            paths.append(write(folder / f"run_{number}", *run, **options))

    if layout == "cosmogrid":
        write_metainfo(folder / "CosmoGridV1_metainfo.h5", cosmologies)
    elif layout == "gower_street":
        lines = [
            ",,,Cosmological parameters,,,,,,,Derived parameters,,,",
            "Serial Number,Run,Job,Omega_m,sigma_8,w,Omega_b little_h^2,little_h,n_s,m_nu,Omega_b,"
            "Comment,RunTime (hours),WhereRun",
        ] + [
            f"{n},C,{n % 64},{p.Omega_m},{p.sigma8},{p.w0},{p.Omega_b * p.h**2},{p.h},{p.n_s},"
            f"{p.m_nu},{p.Omega_b},,20.5,Here"
            for n, p in enumerate(listed, 1)
        ]
        (folder / "gower_street_runs.csv").write_text("\n".join(lines), newline="\r\n")
    else:
        rows = [[path.name, *vars(p).values()] for path, p in zip(paths, listed, strict=True)]
        lines = [",".join(map(str, row)) + "\n" for row in [["run", *DEFAULTS], *rows]]
        (folder / "parameters.csv").write_text("".join(lines))
    return paths
