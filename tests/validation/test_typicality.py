import jax
import numpy as np
import pytest

from jaxlens.validation import assess_typicality, observation_p_value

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


def skies(rng, count, rows, features=12):
    """Rows that share two parameters, with a curved mean and a scatter that grows with it."""
    theta = np.repeat(rng.uniform(0.5, 2, (count, 2)), rows, axis=0)
    mean = theta[:, :1] ** np.linspace(1, 3, features) + np.outer(theta[:, 1], range(features))
    return mean + 0.3 * theta[:, :1] * rng.normal(size=mean.shape)


@pytest.mark.parametrize(
    ("mock_rows", "least"),
    [(9, 0.4), *(pytest.param(rows, 0, marks=pytest.mark.slow) for rows in (4, 1))],
)
def test_false_alarms_of_rows_that_share_their_parameters(mock_rows, least):
    rng, found = np.random.default_rng(3), []
    for key in jax.random.split(KEY, 200):
        order = rng.permutation(80 * mock_rows)
        x = skies(rng, 80, mock_rows)[order]
        found.append(assess_typicality(key, skies(rng, 1, 9), x, groups=order // mock_rows))
    assert found[0].set_size == mock_rows
    for level in (0.05, 0.5):
        most = level + 2 * (level * (1 - level) / 200) ** 0.5
        assert least * level <= np.mean([f.p_value <= level for f in found]) < most
        assert 0.4 * level < np.mean([f.row_p_values <= level for f in found]) < most


def test_rows_together_show_an_offset_that_none_shows_alone():
    rng = np.random.default_rng(4)
    x, groups, offset = skies(rng, 200, 27), np.arange(5400) // 27, 0.2 * (-1) ** np.arange(12)
    found = [
        assess_typicality(KEY, skies(rng, 1, 27) + offset, x, groups=groups) for _ in range(10)
    ]
    assert np.mean([f.p_value <= 0.05 for f in found]) >= 0.9
    assert np.mean([f.row_p_values <= 0.05 for f in found]) < 0.2


def test_single_mocks_flag_a_set_of_remote_rows_and_agree_with_one_observation():
    x = skies(np.random.default_rng(5), 1000, 1)
    observed = x[:5] + 3 * (-1) ** np.arange(12)
    assert assess_typicality(KEY, observed, x).p_value == pytest.approx(np.e / 501)
    each = [observation_p_value(KEY, row, x[5:]) for row in x[:5]]
    np.testing.assert_allclose(assess_typicality(KEY, x[:5], x[5:]).row_p_values, each)


@pytest.mark.parametrize("shape", [(3, 5), (0, 2), (2, 3, 2)])
def test_a_bad_set_is_named(shape):
    with pytest.raises(ValueError, match="observed must have shape"):
        assess_typicality(KEY, np.ones(shape), np.ones((50, 2)))


def test_one_short_simulation_costs_no_power_and_too_few_are_refused():
    rng = np.random.default_rng(3)
    x, sky = rng.normal(size=(2000, 3)), rng.normal(1, 1, size=(20, 3))
    assert assess_typicality(KEY, sky, x[19:], groups=np.arange(19, 2000) // 20).p_value < 0.03
    with pytest.raises(ValueError, match="too few simulations"):
        assess_typicality(KEY, 1000 * sky, x[:40])
