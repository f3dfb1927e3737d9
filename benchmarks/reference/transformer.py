"""The forward pass of the shear Transformer, from its saved arrays."""

import numpy as np
from scipy.ndimage import gaussian_filter

from benchmarks.reference.harmonic import patch_convergence


def _gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def _linear(w, name, x):
    return x @ w[f"{name}/kernel"] + w[f"{name}/bias"]


def _block(w, name, x, heads):
    def norm(index, x):
        unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return unit * w[f"{name}/norms/{index}/scale"] + w[f"{name}/norms/{index}/bias"]

    projected = _linear(w, f"{name}/attend", norm(0, x)).reshape(*x.shape[:-1], 3, heads, -1)
    query, key, value = np.moveaxis(projected, -3, 0)
    scores = np.exp(np.einsum("...ihd,...jhd->...hij", query, key) / np.sqrt(query.shape[-1]))
    mixed = np.einsum("...hij,...jhd->...ihd", scores / scores.sum(-1, keepdims=True), value)
    x = x + _linear(w, f"{name}/merge", mixed.reshape(x.shape))
    return x + _linear(w, f"{name}/contract", _gelu(_linear(w, f"{name}/expand", norm(1, x))))


def _tokens(w, config, maps):
    def slow(name):
        return w[f"stem/{name}/start"] + 0.03 * w[f"stem/{name}/change"]

    def blur(x, sigma):
        return gaussian_filter(x, sigma, mode="constant", truncate=8, axes=(-2, -1))

    batch, _, _, blocks, ny, nx = maps.shape
    field = np.einsum(
        "mz,bzkyx->bkmyx", slow("redshift"), maps[:, 0] + 1j * maps[:, 1].astype(float)
    )
    raw, field = field, patch_convergence(field) if config["spin"] else field
    widths, ones = 2.0 ** np.arange(config["scales"] - 1), np.ones((ny, nx))
    levels = [field.real, *(blur(field.real, s) / blur(ones, s) for s in widths), 0 * field.real]
    bands = -np.diff(np.stack(levels, axis=3), axis=3) * w["stem/gain"][..., None, None]
    bands = bands.reshape(batch, blocks, -1, ny, nx).transpose(0, 1, 3, 4, 2)
    second = field.imag.transpose(0, 1, 3, 4, 2) * w["stem/gain"][:, 0]
    seen, side = (maps[:, 0] != 0).any(axis=1)[..., None], config["tokens_per_side"]

    def pool(x):
        rows = np.array_split(x * seen, side, axis=2)
        cells = [cell.sum((2, 3)) for row in rows for cell in np.array_split(row, side, axis=3)]
        means = np.stack(cells, 2).reshape(batch, -1, x.shape[-1]) * side**2 / (ny * nx)
        return np.log1p(means / seen.mean((1, 2, 3))[:, None])

    rectified = np.maximum(bands @ slow("rectified").T + slow("bias"), 0)
    moments = pool(np.concatenate([rectified, (bands @ slow("squared").T) ** 2, seen], axis=-1))
    pairs = np.array(
        [
            np.eye(config["modes"])[[i, j]].sum(0) / (2 if i == j else 2**0.5)
            for i, j in zip(*np.triu_indices(config["modes"]), strict=True)
        ]
    )
    rows = np.array_split(raw, side, axis=3)
    cells = [cell.sum((3, 4)) for row in rows for cell in np.array_split(row, side, axis=4)]
    cells = np.stack(cells, 2) * side**2 / (ny * nx) @ (pairs * w["stem/gain"][:, -1]).T
    means = np.concatenate([cells, 0 * cells + cells.mean(2, keepdims=True)], axis=-1)
    means = means.reshape(batch, -1, 2 * len(pairs)) / seen.mean((1, 2, 3))[:, None]
    moments = np.concatenate([moments, np.log1p(abs(means) ** 2 / 2)], axis=-1)
    first = _linear(w, "stem/first", (moments - w["stem/centre"]) @ w["stem/whitening"])
    return np.stack([first, _linear(w, "stem/second", pool(second**2))], axis=2)


def predict(w, config, maps):
    """The features, and the head's means and widths."""
    pairs = _tokens(w, config, maps)
    tokens = _block(w, "merger", pairs, config["heads"]).sum(2)
    for index in range(config["depth"]):
        tokens = _block(w, f"encoders/{index}", tokens, config["heads"])
    features = _linear(w, "summarise", np.hstack([tokens.mean(1), pairs[:, :, 0].mean(1)]))
    outputs = [
        _linear(w, f"heads/{i}/layers/2", _gelu(_linear(w, f"heads/{i}/layers/0", features)))
        for i in range(config["parameters"])
    ]
    mean, log_variance = np.stack(outputs, axis=2).swapaxes(0, 1)
    return features, w["centre"] + w["spread"] * mean, w["spread"] * np.exp(log_variance / 2 - 2)
