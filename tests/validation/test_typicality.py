import jax
import numpy as np
import pytest

from jaxlens.validation import observation_p_value

KEY = jax.random.key(0)


@pytest.mark.parametrize(("simulations", "features"), [(80, 3), (40, 30)])
def test_false_alarms_when_rows_share_simulations(simulations, features):
    rng, p_values = np.random.default_rng(0), []
    for key in jax.random.split(KEY, 800):
        groups = np.repeat(np.arange(simulations), rng.integers(1, 6, simulations))
        skies = rng.standard_t(4, (simulations + 1, features))[np.append(-1, groups)]
        x = skies + 0.05 * rng.normal(size=skies.shape)
        p_values.append(observation_p_value(key, x[0], x[1:], groups=groups))
    for level in (0.05, 0.5):
        error = (level * (1 - level) / 800) ** 0.5
        assert 0.4 * level < np.mean(np.array(p_values) <= level) < level + 2 * error


@pytest.mark.parametrize("curved", [False, True])
def test_an_observation_within_every_range_but_off_the_joint_distribution(curved):
    rng = np.random.default_rng(1)
    angle, *others = rng.uniform(-np.pi, np.pi, (3, 1000))
    pair = [np.cos(angle), np.sin(angle)] if curved else [angle, angle]
    x = np.column_stack([*pair, others[0]]) + 0.02 * rng.normal(size=(1000, 3))
    on, off = ([0.6, 0.8, 0], [0, 0, 0]) if curved else ([1, 1, 0], [1, 0.8, 0])
    units = np.array([1e-8, 1, 1e5])
    assert observation_p_value(KEY, on * units, x * units) > 0.1
    assert observation_p_value(KEY, off * units, x * units) < 0.01


def test_a_constant_feature_must_keep_its_value():
    x = np.column_stack([np.random.default_rng(2).normal(size=100), np.full(100, 0.1)])
    assert observation_p_value(KEY, [0, 0.1], x) > 0.1
    assert observation_p_value(KEY, [0, 0.11], x) == pytest.approx(1 / 51)


@pytest.mark.parametrize(
    ("observed", "rows", "message"),
    [([0, np.nan], 50, "observed holds NaN"), ([0], 50, "observed must"), ([0, 0], 39, "at least")],
)
def test_bad_input_is_named(observed, rows, message):
    with pytest.raises(ValueError, match=message):
        observation_p_value(KEY, observed, np.ones((rows, 2)))
