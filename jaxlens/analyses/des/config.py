"""The keys that only this analysis takes, and the priors that follow from them."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from jaxlens._arrays import require
from jaxlens.analyses import config
from jaxlens.analyses.config import File, PerBin, Range, optional_table, size_table
from jaxlens.analyses.des.sizes import Size
from jaxlens.analyses.suite import Suite
from jaxlens.io.catalogue_layouts import per_bin
from jaxlens.survey import des_y3_priors

#: The parameters that are inferred, unless N-body runs hold w0 fixed.
NAMES = ("Omega_m", "S8", "w0")
#: N-body runs bring their own values of these, and of the inferred ones.
UNSEEN_COSMOLOGY = ("n_s", "h", "Omega_b_h2", "log_m_nu")

#: The ranges within which every mock can be made.
_WIDEST = {
    "Omega_m": (0.1, 0.7),
    "S8": (0.3, 1.3),
    "w0": (-2.0, -1 / 3 + 0.01),
    "n_s": (0.8, 1.2),
    "h": (0.55, 0.9),
    "Omega_b_h2": (0.015, 0.03),
    "A_IA": (-10.0, 10.0),
    "eta_IA": (-10.0, 10.0),
}
#: The share of its width by which a prior may pass the last of the runs.
_OVERHANG = 0.05

_Priors: Any = optional_table("Priors", dict.fromkeys(_WIDEST, Range))
_Size: Any = size_table(Size)


class Sources(config.Sources):
    """`[survey]`."""

    mask: File | None = None
    realisations: bool = False
    footprints: Annotated[int, Field(ge=1, le=8)] | None = None
    m_mean: PerBin | None = None
    m_sigma: PerBin | None = None
    dz_sigma: PerBin | None = None

    def per_bin(self, bins: int, defaults: dict[str, Any]) -> list[np.ndarray]:
        """The values of some keys for each bin. One whose default is None is required."""
        values = {name: getattr(self, name) or default for name, default in defaults.items()}
        absent = ", ".join(f"survey.{name}" for name, value in values.items() if value is None)
        require(not absent, f"set {absent}: the values of DES Year 3 are only for its own bins")
        return [per_bin(f"survey.{name}", np.squeeze(x), bins) for name, x in values.items()]


class Runs(config.Runs):
    """`[runs]`."""

    test_variant: str | None = None


class Config(config.Config):
    """The configuration of `run_des`."""

    survey: Sources = Sources()
    runs: Runs = Runs()
    priors: _Priors = _Priors()
    size: _Size = _Size()

    def distributions(self, bins: int, suite: Suite | None = None) -> dict[str, Any]:
        """`des_y3_priors` for this survey. A parameter that is fixed is a number."""
        from numpyro.distributions import Normal, Uniform

        table, own = des_y3_priors(), self.ranges(_WIDEST)
        priors = {name: p for name, p in table.items() if not name.startswith(("m_", "dz_"))}
        priors |= {name: Uniform(*ends) for name, ends in own.items()}
        if suite is not None:
            priors = _within_runs(priors, own, suite)

        def published(stem: str, field: str) -> Any:
            values = [getattr(table[f"{stem}_{i}"], field) for i in range(1, 5)]
            return values if bins == 4 and self._is_des() else None

        survey = self.survey
        removed = self.catalogue is not None and np.any(np.array(self.catalogue.columns().m) != 0)
        unbiased = 0.0 if removed or self.catalogue is None else None
        defaults = {"m_mean": published("m", "loc") or unbiased, "m_sigma": published("m", "scale")}
        defaults["dz_sigma"] = 0.0 if survey.realisations else published("dz", "scale")
        m_mean, m_sigma, dz_sigma = survey.per_bin(bins, defaults)
        require(
            not (removed and m_mean.any()),
            "the catalogue's layout removes its m already: remove survey.m_mean, or set m = 0",
        )
        require(abs(m_mean) <= 0.3, "survey.m_mean must lie within [-0.3, 0.3]")
        for stem, means, widths in ("m", m_mean, m_sigma), ("dz", 0 * m_mean, dz_sigma):
            require((widths >= 0) & (widths <= 0.1), f"survey.{stem}_sigma must lie in [0, 0.1]")
            for i, (mean, width) in enumerate(zip(means.tolist(), widths.tolist(), strict=True), 1):
                priors[f"{stem}_{i}"] = Normal(mean, width) if width else mean
        return priors

    def _is_des(self) -> bool:
        """Whether the calibration of DES Year 3 is a fair default."""
        catalogue = self.catalogue
        return catalogue is None or (catalogue.layout == "des_y3" and "m" not in catalogue.given())


def _within_runs(priors: dict[str, Any], own: dict[str, Any], suite: Suite) -> dict[str, Any]:
    """Cut the default priors to the range of the runs, and require the user's to lie in it."""
    from numpyro.distributions import Uniform

    fixed = own.keys() & {*UNSEEN_COSMOLOGY, *(n for n in NAMES if np.ptp(suite[n]) == 0)}
    require(not fixed, f"the runs decide {', '.join(sorted(fixed))}: remove it from [priors]")
    priors = {name: prior for name, prior in priors.items() if name not in UNSEEN_COSMOLOGY}
    for name in NAMES:
        prior, least, most = priors[name], float(suite[name].min()), float(suite[name].max())
        if name == "w0" and least == most:
            priors[name] = least
            continue
        low, high = max(prior.low, least), min(prior.high, most)
        beyond = max(least - prior.low, prior.high - most) > _OVERHANG * (prior.high - prior.low)
        require(
            low < high and not (name in own and beyond),
            f"the runs span {name} = {least:.3g} to {most:.3g}, but its prior is "
            f"[{prior.low:.3g}, {prior.high:.3g}]: set priors.{name} within theirs",
        )
        priors[name] = prior if name in own else Uniform(low, high)
    return priors
