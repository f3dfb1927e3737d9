"""A user's script: it trains a small compressor, and saves it as FOLDER/model.npz."""

import argparse
import json
import os
import signal
from pathlib import Path

import jax
import numpy as np

import jaxlens as jl
from jaxlens.networks import RowSubset

RNG = np.random.default_rng(0)
THETA = RNG.uniform(1, 2, (120, 2)).astype(np.float32)
MAPS = np.float32(RNG.normal(size=(120, 2, 2, 8, 8)) * THETA[:, None, :, None, None])
VECTORS = MAPS.std(axis=(3, 4)).reshape(120, 4)
# Neither three nor four devices divide a batch.
TRAINING = {"batch_size": 14, "max_epochs": 5}
# Of all the sets, only the validation vectors are as small as this.
RESIDENT = 1000


def add_noise(key, x):
    return x + 0.05 * jax.random.normal(key, x.shape)


def observe(key, maps):
    return add_noise(key, maps), maps.std(axis=(0, 2, 3))


def transformer_loss(network, batch, key, context):
    return jl.transformer_loss(network, add_noise(key, batch[0]), batch[1])


def mlp(store, **training):
    training |= TRAINING | {"members": 2, "width": 8, "depth": 1, "augment": add_noise}
    compressor = jl.fit_mlp_compressor(jax.random.key(0), THETA, store(VECTORS), **training)
    return compressor, compressor.history, compressor.summarise(store(1.1 * VECTORS))


def cnn(store, **training):
    training |= TRAINING | {"members": 1, "filters": 2, "width": 8, "depth": 1, "noise": 0.01}
    compressor = jl.fit_cnn_compressor(jax.random.key(0), THETA, store(MAPS), [1, 2], **training)
    return compressor, compressor.history, compressor.summarise(store(1.1 * MAPS))


def hybrid(store, **training):
    training |= TRAINING | {"observe": observe, "octaves": 1, "units": 4, "width": 8}
    network, histories = jl.fit_hybrid_compressor(jax.random.key(0), THETA, store(MAPS), **training)
    return network, histories["joint"], network.summarise(store(MAPS), store(VECTORS[:, :2]))


def transformer(store, **training):
    sizes = {"slices": 2, "modes": 2, "scales": 2, "hidden": 4, "width": 8, "heads": 2, "depth": 1}
    network = jl.initialise(jax.random.key(0), jl.ShearTransformer, **sizes)
    maps = store(MAPS[:, :, :, None])
    network.adapt(maps[:64], THETA)
    sets = [(RowSubset(maps, rows), THETA[rows]) for rows in (slice(106), slice(106, None))]
    history = jl.train(jax.random.key(1), network, transformer_loss, *sets, **TRAINING | training)
    return network, history, network.features(maps)


FITS = {fit.__name__: fit for fit in (mlp, cnn, hybrid, transformer)}


class Counted:
    """Stands for a file, and notes the rows of each read."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, rows):
        reads.append(len(self.array[rows]))
        return self.array[rows]


def sync_or_die(descriptor):
    """Kill this process when half of a file has been written."""
    saves.append(sync(descriptor))
    if len(saves) == options.die:
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fit", default="mlp")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--resident", type=float, default=RESIDENT)
    parser.add_argument("--epochs", type=int, default=TRAINING["max_epochs"])
    parser.add_argument("--die", type=int)
    parser.add_argument("--hosts", type=int, nargs=2, metavar=("PORT", "PROCESS"))
    options = parser.parse_args()
    TRAINING["max_epochs"] = options.epochs
    jax.config.update("jax_num_cpu_devices", options.devices)
    if options.hosts:
        address = f"127.0.0.1:{options.hosts[0]}"
        jax.distributed.initialize(address, 2, options.hosts[1], coordinator_bind_address=address)

    reads, saves, sync, os.fsync = [], [], os.fsync, sync_or_die
    model, history, summaries = FITS[options.fit](
        Counted,
        checkpoint=options.folder / "checkpoints",
        checkpoint_seconds=0,
        devices=jax.devices() if jax.device_count() > 1 else None,
        resident_bytes=options.resident,
    )
    report = {"saves": len(saves), "reads": reads, "summaries": summaries.tolist()}
    if jax.process_index() == 0:
        model.save(options.folder / "model.npz", metadata={"names": ["Ω_m", "w"], "seed": 0})
    print(json.dumps(report | {"losses": history.validation_loss.tolist()}))
