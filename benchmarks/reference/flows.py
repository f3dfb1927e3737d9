"""A conditional flow, one value and one coordinate at a time, in float64."""

import numpy as np


def silu(x):
    return x / (1 + np.exp(-x))


def limited(raw, limit):
    return raw * limit / np.hypot(raw, limit)


def spline(x, parameters, bound=3.0):
    """The value and log slope of equations 4 and 5 of arXiv:1906.04032."""
    if abs(x) >= bound:
        return x, 0.0
    widths, heights, slopes = np.exp(limited(parameters, 3.5)).reshape(3, -1)
    xs, ys = (bound * (2 * np.append(0, np.cumsum(s)) / s.sum() - 1) for s in (widths, heights))
    slopes = np.concatenate([[1], slopes[1:], [1]])
    k = np.searchsorted(xs, x, side="right") - 1
    t, s = (x - xs[k]) / (xs[k + 1] - xs[k]), (ys[k + 1] - ys[k]) / (xs[k + 1] - xs[k])
    below = s + (slopes[k + 1] + slopes[k] - 2 * s) * t * (1 - t)
    y = ys[k] + (ys[k + 1] - ys[k]) * (s * t**2 + slopes[k] * t * (1 - t)) / below
    above = s**2 * (slopes[k + 1] * t**2 + 2 * s * t * (1 - t) + slopes[k] * (1 - t) ** 2)
    return y, np.log(above / below**2)


def log_prob(weights, value, condition):
    """The log density of one value, from the arrays of `storage.module_arrays`."""

    def dense(name, index, inputs):
        return weights[f"{name}/kernel"][index] @ inputs + weights[f"{name}/bias"][index][:, 0]

    value = np.array(value, float)
    embedding = dense("embed", ..., np.asarray(condition, float))
    for block in range(len(weights["residual/kernel"])):
        embedding = embedding + dense("residual", block, silu(embedding))
    degree = np.arange(len(embedding)) % len(value)
    total = 0.0
    for layer, coordinates in enumerate(weights["coordinates"]):
        seen = [coordinates[unit, :k] @ value[:k] for unit, k in enumerate(degree)]
        first = silu(dense("entry", layer, embedding) + seen)
        hidden = np.empty_like(first)
        for k in range(len(value)):
            second = silu(dense("hidden", layer, first * (degree <= k)))
            hidden[degree == k] = (first + second)[degree == k]
            outputs = dense("exit", layer, np.where(degree <= k, hidden, 0))[k :: len(value)]
            log_scale = limited(outputs[1], 4.0)
            value[k] = (value[k] - outputs[0]) * np.exp(log_scale)
            value[k], log_slope = (
                spline(value[k], outputs[2:]) if outputs[2:].size else (value[k], 0)
            )
            total += log_scale + log_slope
        value = value[::-1]
    return total - np.sum(value**2 + np.log(2 * np.pi)) / 2
