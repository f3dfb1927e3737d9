"""Write the file that pins version 1 of the linear compressor's format. Never run it again."""

from pathlib import Path

import numpy as np

import jaxlens as jl


def rows():
    """Parameters and data that do not depend on a random generator."""
    waves = np.sin(np.outer(np.arange(1, 33), [1.0, 2.3, 3.7]))
    return waves[:, :2], waves @ [[1.0, 0.0, 2.0], [0.5, 1.0, 0.0], [0.1, 0.2, 0.3]] + 5


if __name__ == "__main__":
    compressor = jl.fit_cca(*rows())
    compressor.save(Path(__file__).with_name("linear_v1.npz"))
    print(compressor([4.0, 5.0, 6.0]), compressor.correlations)
