"""The compressors' forward pass, cheap problems for them, and plain ridge regression."""

import numpy as np
from scipy import fft, signal


def spectra(rng, theta, features=300):
    """Noisy bands whose logarithm is linear in the parameters, each of signal-to-noise below 1."""
    fixed, position = np.random.default_rng(0), np.linspace(-1, 1, features)
    slopes = np.stack(
        [1 + 0 * position, position, position**2 / 2, fixed.normal(size=features) / 8]
    )
    mean = np.exp(theta @ slopes[: theta.shape[1]] * 0.6)
    return 1e-9 * (mean + (0.5 + 0.3 * mean) * rng.standard_normal(mean.shape))


def footprint(n):
    """Three faces, of which about a half is masked."""
    y, x = np.indices((n, n)) / n
    return np.stack([x + y < 1.2, np.hypot(x - 0.5, y - 0.4) < 0.4, x > 0.6])


def faces(rng, theta, n=64):
    """Four bins of a lognormal field under noise of like size, and four of noise alone.

    The parameters, each in [-1, 1], set the amplitude, the tilt, the skewness at a fixed
    spectrum, and the growth from bin to bin.
    """
    k = np.hypot(fft.fftfreq(n)[:, None], fft.rfftfreq(n)) + 1 / n
    maps = np.empty((len(theta), 3, 8, n, n), np.float16)
    bins = np.arange(1, 5)[:, None, None] / 4
    for row, (amplitude, tilt, skew, growth) in zip(maps, theta, strict=True):
        root = k ** (-0.5 + 0.08 * tilt)
        field = fft.irfft2(root * fft.rfft2(rng.standard_normal((3, n, n))))
        spread = 0.35 + 0.15 * skew
        field = np.expm1(spread * field / np.sqrt(np.mean(root**2)) - spread**2 / 2)
        field *= np.exp(0.3 * amplitude) / np.sqrt(np.expm1(spread**2))
        noisy = rng.standard_normal(row.shape, np.float32)
        noisy[:, :4] += 0.7 * field[:, None] * bins ** (1 + 0.2 * growth)
        row[...] = 0.004 * noisy * footprint(n)[:, None]
    return maps


def band_powers(maps, bands=6):
    """The cross-spectra of the first four channels, summed over the faces."""
    n = maps.shape[-1]
    k = np.hypot(fft.fftfreq(n)[:, None], fft.rfftfreq(n)).ravel()
    band = np.digitize(k, np.geomspace(3 / n, 0.45, bands - 1))
    powers = np.empty((len(maps), bands, 10))
    for row, power in zip(maps, powers, strict=True):
        modes = fft.rfft2(row[:, :4].astype(np.float32)).reshape(3, 4, -1)
        for index in range(bands):
            part = modes[..., band == index]
            power[index] = (part @ part.conj().mT).real.sum(axis=0)[np.triu_indices(4)]
    return powers.reshape(len(maps), -1)


def ridge(x, theta, x_new):
    """Ridge predictions, with each parameter's penalty chosen by leaving one row out."""
    centre, scale, mean = x.mean(axis=0), x.std(axis=0), theta.mean(axis=0)
    u, s, vt = np.linalg.svd((x - centre) / scale, full_matrices=False)
    shrink = s**2 / (s**2 + len(x) * np.logspace(-6, 2, 33)[:, None])
    overlaps = u.T @ (theta - mean)
    residuals = theta - mean - u @ (shrink[..., None] * overlaps)
    errors = np.mean((residuals / (1 - shrink @ (u**2).T)[..., None]) ** 2, axis=1)
    slopes = vt.T @ (shrink[errors.argmin(axis=0)].T / s[:, None] * overlaps)
    return mean + (x_new - centre) / scale @ slopes


def scaled_error(estimates, theta):
    """Each parameter's mean squared error over its variance."""
    return np.mean((estimates - theta) ** 2, axis=0) / theta.var(axis=0)


def _variables(arrays, prefix, index=...):
    return {
        name.removeprefix(prefix): value[index]
        for name, value in arrays.items()
        if name.startswith(prefix)
    }


def _slow(w, name):
    return w[f"{name}/start"] + 0.03 * w[f"{name}/change"]


def _perceptron(w, inputs, targets):
    hidden = inputs = np.clip(inputs, -3, 3) + np.arcsinh(inputs - np.clip(inputs, -3, 3))
    for index in range(sum(name.startswith("head/norms") for name in w)):
        hidden = hidden @ w[f"head/layers/{index}/kernel"] + w[f"head/layers/{index}/bias"]
        hidden = (hidden - hidden.mean()) / np.sqrt(hidden.var() + 1e-6)
        hidden = np.maximum(hidden + w[f"head/norms/{index}/bias"], 0)
    correction = (hidden @ w["head/last/kernel"] + w["head/last/bias"]) / np.sqrt(len(hidden))
    return 2 * np.tanh((inputs[targets] + correction) / 2)


def _coarsen(images):
    images = np.pad(images, [(0, 0), (0, images.shape[1] % 2), (0, images.shape[2] % 2)])
    return sum(images[:, i::2, j::2] for i in (0, 1) for j in (0, 1)) / 4


def _moments(stem, w, face, kernel):
    seen = face.any(axis=0, keepdims=True).astype(float)
    maps = seen * np.tensordot(stem["mixing"], (face - stem["centre"]) / stem["scale"], 1)
    area, own, learnt, units = seen.sum(), [], [], None
    for level, gain in enumerate(stem["gain"]):
        modes = gain[:, None, None] * maps
        factors = np.vstack([modes, modes[:1] ** 2]).reshape(len(modes) + 1, -1)
        own.append(4**level * (factors @ factors.T)[np.triu_indices(len(factors))])
        maps, seen, window = _coarsen(maps), _coarsen(seen), _slow(w, "trunk/window")[level]
        filters = window[:, :-1].reshape(len(window), kernel, kernel, -1).transpose(0, 3, 1, 2)
        padded = np.pad(modes, [(0, 0), *2 * [(kernel // 2 - 1, kernel // 2)]])
        linear = np.stack([signal.correlate(padded, f, "valid")[0, ::2, ::2] for f in filters])
        linear += window[:, -1, None, None] * seen
        if level:
            linear += np.tensordot(_slow(w, "trunk/carry")[level - 1], np.log1p(units), 1)
        linear[::2], linear[1::2] = linear[::2] ** 2, np.maximum(linear[1::2], 0)
        learnt.append(4 ** (level + 1) * linear.sum(axis=(1, 2)))
        units = _coarsen(linear)
    return np.arcsinh(np.concatenate(own + learnt) / area)


def compress(stored, x):
    """The summaries of one row, from the contents of a compressor's file."""
    arrays, config, x = stored.arrays, stored.metadata["stem"], np.asarray(x, float)
    stem, targets = _variables(arrays, "stem/"), arrays["networks/targets"]
    unit = np.zeros(targets.shape)
    for member, face in np.ndindex(len(targets), len(arrays["weights"])):
        if x.ndim == 1:
            w, scaled = (
                _variables(arrays, "networks/", member),
                (x - stem["centre"]) / stem["scale"],
            )
            inputs = np.append(scaled, 1) @ stem["projection"]
            inputs = np.append(inputs, scaled) if config["all_features"] else inputs
        else:
            w = _variables(arrays, "networks/each/", (member, face))
            scaled = (_moments(stem, w, x[face], config["kernel"]) - w["centre"]) / w["scale"]
            inputs = np.append(scaled, 1) @ _slow(w, "projection")
        unit[member] += arrays["weights"][face] * _perceptron(w, inputs, targets[member])
    mean = np.bincount(targets.ravel(), unit.ravel()) / np.bincount(targets.ravel())
    return arrays["parameters/centre"] + arrays["parameters/scale"] * mean
