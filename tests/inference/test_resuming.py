"""`checkpoint` and `devices` reach every training."""

from functools import partial

import chex
import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import jaxlens as jl
from jaxlens import storage
from jaxlens.inference import nle, npe

KEY = jax.random.key(0)
PRIOR = dist.Normal(np.zeros(2), 1)
RNG = np.random.default_rng(0)
THETA = np.float32(RNG.normal(size=(400, 2)))
X = np.float32(RNG.normal(THETA))
#: A small suite, whose training draws random numbers of its own.
FEW = np.repeat(THETA[:100], 4, axis=0)
FEW_X = np.float32(RNG.normal(FEW))
FIT = partial(jl.fit_npe, flow={"bins": 0, "layers": 1, "blocks": 1, "width": 8})


def fine_tune(**options):
    start = FIT(KEY, THETA, X, PRIOR, max_epochs=4)
    return jl.fine_tune_npe(KEY, start, FEW, FEW_X + 1, None, THETA, X, **options)


def compare(**options):
    summaries = {"plain": X, "bent": np.tanh(X)}
    return jl.compare_summaries(
        KEY, THETA, summaries, PRIOR, fit=FIT, seeds=1, **options
    ).posteriors


FITS = {
    "npe": partial(FIT, KEY, FEW, FEW_X, PRIOR),
    "nle": partial(jl.fit_nle, KEY, FEW, FEW_X, PRIOR, members=[(1, 4), (1, 6)], bins=0),
    "fine-tuning": fine_tune,
    "comparison": compare,
}


class KilledError(Exception):
    pass


@pytest.mark.parametrize("name", FITS)
def test_the_options_reach_the_training(name, monkeypatch):
    def train(*_, **options):
        if "checkpoint" in options:
            raise KilledError(options["checkpoint"], options["devices"])
        return jl.History(*np.zeros((3, 1)))

    monkeypatch.setattr(npe, "train", train)
    monkeypatch.setattr(nle, "train_ensemble", train)
    with pytest.raises(KilledError) as caught:
        FITS[name](checkpoint="folder", devices=jax.devices())
    assert caught.value.args == ("folder", jax.devices())


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("npe", marks=pytest.mark.recipe),
        *(pytest.param(name, marks=pytest.mark.slow) for name in list(FITS)[1:]),
    ],
)
def test_an_interrupted_fit_resumes_to_the_same_posterior(name, tmp_path, monkeypatch):
    fit = partial(FITS[name], max_epochs=4, devices=jax.devices())
    saved = partial(fit, checkpoint=tmp_path, checkpoint_seconds=0)
    saves, save = [], storage.save
    # Where there are several trainings, the second is interrupted.
    last = 2 if name in ("npe", "nle") else 6

    def save_and_die(*arguments, **options):
        save(*arguments, **options)
        saves.append(arguments[0])
        if len(saves) == last:
            raise KilledError

    monkeypatch.setattr(storage, "save", save_and_die)
    with pytest.raises(KilledError):
        saved()
    chex.assert_trees_all_equal(*map(jax.tree.leaves, (saved(), fit())))
    # No epoch was run twice.
    assert len(saves) == 4 * len(set(saves)) == 4 * {"fine-tuning": 5, "comparison": 2}.get(name, 1)
