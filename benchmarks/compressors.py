"""Training ensembles of compressors.

With the argument `learn`, what quick fits achieve on synthetic problems. With `paper`, the
peak memory of a training step of the paper's CNN ensemble.
"""

import resource
import sys
import time

import jax
import numpy as np
from flax import nnx

from benchmarks.harness import compare, optional
from benchmarks.reference import compressors as reference
from jaxlens import networks
from jaxlens.networks.cnn import Pyramid, Trunk
from jaxlens.networks.data import host_rng
from jaxlens.networks.mlp import VectorNetwork

KEY = jax.random.key(0)
BATCH, RATE = 128, 1e-4


def squared_error(network, batch, key, context):
    x, y = batch
    return ((network(x)[0, :, 0] - y) ** 2).mean()


def torch_epoch(torch, state, x, y):
    """The mean loss of each member over an epoch, with all members in batched products."""
    head = jax.tree.map(lambda a: torch.tensor(np.asarray(a), requires_grad=True), state["head"])
    optimiser = torch.optim.Adam(jax.tree.leaves(head), RATE, (0.9, 0.99), fused=True)
    x, y, losses = torch.from_numpy(x), torch.from_numpy(y), []
    for rows in host_rng(KEY).permutation(len(x)).reshape(-1, BATCH):
        hidden = x[rows]
        for layer, norm in zip(head["layers"].values(), head["norms"].values(), strict=True):
            hidden = hidden @ layer["kernel"] + layer["bias"][:, None]
            hidden = torch.nn.functional.layer_norm(hidden, hidden.shape[-1:], eps=1e-6)
            hidden = torch.relu(hidden + norm["bias"][:, None])
        last = (hidden @ head["last"]["kernel"])[..., 0] + head["last"]["bias"]
        output = 4 * torch.sigmoid(x[rows, 0] + last / hidden.shape[-1] ** 0.5) - 2
        loss = ((output - y[rows]) ** 2).mean(1)
        optimiser.zero_grad()
        loss.sum().backward()
        optimiser.step()
        losses.append(loss.detach().numpy())
    return np.mean(losses, axis=0)


def perceptrons(torch, members, steps, **sizes):
    x = np.random.default_rng(0).uniform(-1, 1, (steps * BATCH, sizes["inputs"])).astype("f4")
    models = networks.initialise_ensemble(KEY, members, VectorNetwork, outputs=1, **sizes)
    graph, state = nnx.split(models)
    singles = [jax.tree.map(lambda a, i=i: np.asarray(a)[i], state) for i in range(members)]

    def epoch(train, state):
        arguments = squared_error, (x, x[:, 1]), (x[:1], x[:1, 1])
        options = {"batch_size": BATCH, "learning_rate": RATE, "max_epochs": 1}
        model = nnx.merge(graph, state, copy=True)
        return train(KEY, model, *arguments, **options).train_loss[..., 0]

    rivals = {
        "our members one by one": lambda: np.array([epoch(networks.train, one) for one in singles])
    }
    if torch:
        arrays, y = nnx.to_pure_dict(state), x[:, 1].copy()
        rivals["torch, batched"] = lambda: torch_epoch(torch, arrays, x, y)
        rivals["torch, one by one"] = lambda: np.concatenate(
            [
                torch_epoch(
                    torch, jax.tree.map(lambda a, i=i: np.asarray(a)[i, None], arrays), x, y
                )
                for i in range(members)
            ]
        )
    title = (
        f"{steps} steps of {members} perceptrons, {sizes['depth']} layers of {sizes['width']} units"
    )
    compare(title, lambda: epoch(networks.train_ensemble, state), rivals, rounds=3, budget_s=3)


def torch_gradient(torch, window, carry, faces):
    """The same gradient by torch's convolutions, with the members as groups of channels."""
    layers = torch.nn.functional
    window, carry = (torch.tensor(np.asarray(a), requires_grad=True) for a in (window, carry))
    members, levels, filters, _ = window.shape
    maps, total, units = torch.from_numpy(faces[:, 0, :4]), 0, None
    squared = (torch.arange(members * filters) % 2 == 0)[:, None, None]
    for level in range(levels):
        weights = window[:, level].flatten(0, 1)
        kernels = weights[:, :-1].reshape(-1, 2, 2, 4).permute(0, 3, 1, 2)
        linear = layers.conv2d(maps, kernels, weights[:, -1], stride=2)
        if level:
            kernels = carry[:, level - 1].reshape(-1, filters, 1, 1)
            linear = linear + layers.conv2d(torch.log1p(units), kernels, groups=members)
        units = layers.avg_pool2d(torch.where(squared, linear**2, torch.relu(linear)), 2)
        maps, total = layers.avg_pool2d(maps, 2), total + torch.asinh(units.mean((2, 3))).sum()
    total.backward()
    return window.grad.numpy() * 0.03


def convolutions(torch, members=16, n=64):
    faces = np.random.default_rng(0).standard_normal((16, 1, 8, n, n), np.float32)
    sizes = {"modes": 4, "levels": 4, "kernel": 2}
    stem = Pyramid(shape=faces.shape[1:], **sizes)
    trunks = networks.initialise_ensemble(KEY, members, Trunk, filters=16, **sizes)
    graph, params, rest = nnx.split(trunks, nnx.Param, ...)
    singles = [jax.tree.map(lambda a, i=i: a[i], (params, rest)) for i in range(members)]

    @jax.grad
    def gradient(params, rest, faces):
        return nnx.merge(graph, params, rest)(*jax.tree.map(lambda a: a[0], stem(faces))).sum()

    together, alone = jax.jit(jax.vmap(gradient, (0, 0, None))), jax.jit(gradient)
    rivals = {
        "our members one by one": lambda: np.stack(
            [alone(*one, faces)["window"]["change"][...] for one in singles]
        )
    }
    if torch:
        weights = trunks.window(), trunks.carry()
        rivals["torch, grouped"] = lambda: torch_gradient(torch, *weights, faces)
    compare(
        f"Gradients of {members} convolutional trunks, 16 faces of {n} x {n}",
        lambda: together(params, rest, faces)["window"]["change"][...],
        rivals,
        budget_s=2,
    )


def learn(rows=5000):
    """Held-out errors over the variance, after the linear map that any estimator can undo."""
    rng = np.random.default_rng(1)
    theta = rng.uniform(-1, 1, (rows + 1500, 4))

    def report(name, fit, x, *arguments, **options):
        start, cpu = time.perf_counter(), time.process_time()
        if fit:
            summaries = fit(KEY, theta[:rows], x[:rows], *arguments, **options).summarise(x[rows:])
        else:
            summaries = reference.ridge(x[:rows], theta[:rows], x[rows:])
        seconds = f"{time.perf_counter() - start:.0f} s ({time.process_time() - cpu:.0f} s of CPU)"
        design = np.column_stack([summaries, np.ones(len(summaries))])
        errors = reference.scaled_error(
            design @ np.linalg.lstsq(design, theta[rows:])[0], theta[rows:]
        )
        print(f"{name:<28}{errors.round(3)}  {seconds}", flush=True)

    faces = reference.faces(rng, theta)
    for name, x in (
        ("300 bands", reference.spectra(rng, theta)),
        ("spectra of faces", reference.band_powers(faces)),
    ):
        report(f"ridge on {name}", None, x)
        report(f"MLPs on {name}", networks.fit_mlp_compressor, x)
    quick = {"members": 2, "shared_trunk": True, "modes": 3, "max_epochs": 3}
    sky_fraction = reference.footprint(64).mean(axis=(1, 2))
    report("CNNs on faces", networks.fit_cnn_compressor, faces, sky_fraction, **quick)


def paper():
    """Four members for each of 3 faces and 4 parameters; one step on the default batch of 10."""
    rng = np.random.default_rng(0)
    faces = np.stack([rng.standard_normal((3, 8, 512, 512), "f4").astype("f2") for _ in range(11)])
    options = {"modes": 8, "noise": 1e-3, "max_epochs": 1}
    compressor = networks.fit_cnn_compressor(KEY, rng.random((11, 4)), faces, [1, 1, 1], **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"loss {compressor.history.train_loss.mean():.2f}, peak memory {peak:.1f} GB")


def main():
    torch = optional("torch")
    perceptrons(torch, 48, 32, inputs=42, width=48, depth=2)
    perceptrons(torch, 12, 4, inputs=560, width=256, depth=10)
    convolutions(torch)


if __name__ == "__main__":
    {"learn": learn, "paper": paper}[sys.argv[1]]() if sys.argv[1:] else main()
