"""The installed package needs nothing but its declared dependencies."""

import ast
import inspect
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import jaxlens as jl

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "jaxlens").rglob("*.py"))
DECLARED = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
#: Whoever converts samples to another package's type has that package.
EXPORTS = {("export.py", "arviz"), ("export.py", "getdist")}


@pytest.fixture(scope="module")
def owners():
    """The distributions behind each importable name."""
    with pytest.MonkeyPatch.context() as patch:
        # Once imported, pkg_resources lists its own copies of other packages.
        patch.setattr(sys, "path", [entry for entry in sys.path if "_vendor" not in entry])
        found = metadata.packages_distributions()
    return {module: set(map(canonicalize_name, names)) for module, names in found.items()}


def installed_with(requirements):
    """The names of the distributions that installing these brings."""
    seen, pending = set(), list(map(Requirement, requirements))
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        for extra in "", *requirement.extras:
            if (name, extra) not in seen:
                seen.add((name, extra))
                further = map(Requirement, metadata.requires(name) or [])
                pending += [
                    r for r in further if not r.marker or r.marker.evaluate({"extra": extra})
                ]
    return {name for name, _ in seen}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


def test_every_import_even_within_a_function_is_declared(owners):
    declared = {canonicalize_name(Requirement(line).name) for line in DECLARED}
    allowed = {module for module, names in owners.items() if names & declared}
    allowed |= {"jaxlens", *sys.stdlib_module_names}
    used = {(path.name, name) for path in SOURCES for name in imported(path)}
    assert {pair for pair in used if pair[1] not in allowed} == EXPORTS


def test_no_key_has_a_default():
    functions = filter(inspect.isfunction, (inspect.unwrap(getattr(jl, n)) for n in jl.__all__))
    keys = {f.__name__: inspect.signature(f).parameters.get("key") for f in functions}
    random = {name: key.default for name, key in keys.items() if key}
    assert {"lognormal_shells", "add_shape_noise", "fit_npe"} <= random.keys()
    assert {name for name, default in random.items() if default is not inspect._empty} == set()


@pytest.mark.recipe
def test_the_installed_package_runs_offline_without_other_packages(owners, tmp_path):
    """An isolated interpreter sees what was installed, which in CI is the built wheel."""
    present = installed_with(DECLARED) | {"jaxlens-wl"}
    hidden = [module for module, names in owners.items() if not names & present]
    hidden = sorted(set(hidden) - sys.stdlib_module_names)
    assert {"pytest", "treecorr"} <= set(hidden)
    command = [sys.executable, "-I", ROOT / "tests" / "scripts" / "bare_install.py", *hidden]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stderr
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts) for path in SOURCES}
    assert {"jaxlens", *run.stdout.split()} == {m.removesuffix(".__init__") for m in modules}


def modules_after(code):
    """The top-level modules that a new interpreter holds after some code."""
    script = f"import atexit, sys\natexit.register(lambda: print(*sys.modules))\n{code}"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    return {name.split(".")[0] for name in output.splitlines()[-1].split()}


@pytest.mark.recipe
def test_importing_every_name_loads_no_heavy_package_and_starts_no_device():
    code = """
from jaxlens import *
import jax, jaxlens.analyses.commands
assert Sphere and fit_npe and io.read_map
assert not jax._src.xla_bridge.backends_are_initialized()
"""
    heavy = {"astropy", "h5py", "healpy", "jax_cosmo", "matplotlib", "numpyro", "pyarrow"}
    heavy |= {"s2fft", "sacc", "scipy"}
    added = modules_after(code) - modules_after("import jax, flax.nnx")
    assert {"jaxlens", "equinox"} <= added
    assert added.isdisjoint(heavy)


@pytest.mark.recipe
def test_the_help_does_not_wait_for_jax():
    loaded = modules_after("from jaxlens.analyses.cli import main; main(['run', '--help'])")
    assert "jaxlens" in loaded
    assert loaded.isdisjoint({"jax", "numpy"})


def test_the_top_level_has_each_packages_names():
    assert jl.Sphere is jl.geometry.Sphere
    assert {"Sphere", "io", "validate"} <= set(jl.__all__) <= set(dir(jl))
    assert not hasattr(jl, "sphere_of_influence")
