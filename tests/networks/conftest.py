import numpy as np
import pytest

from jaxlens import storage


class Recorded:
    """An array as strict as an HDF5 data set, which counts the rows of each read."""

    def __init__(self, array):
        self.array = np.asarray(array, array.dtype.newbyteorder(">"))
        self.shape, self.dtype, self.reads = array.shape, self.array.dtype, []

    def __getitem__(self, rows):
        assert isinstance(rows, slice) or np.all(np.diff(rows) > 0)
        self.reads.append(len(self.array[rows]))
        return self.array[rows]

    def __array__(self, *_, **__):
        raise AssertionError("the whole array was read")


class Killed(BaseException):
    pass


@pytest.fixture
def recorded():
    return Recorded


@pytest.fixture
def interrupted(tmp_path, monkeypatch):
    """Run a fit that saves whenever it can, and again each time that it is stopped.

    It is stopped after each of the saves numbered `after`. Its result comes with the count of
    saves, which is that of an unbroken run only if no work was done twice.
    """
    save = storage.save

    def run(fit, after=()):
        saves = []

        def save_and_die(path, *arguments, **options):
            saves.append(save(path, *arguments, **options))
            if len(saves) in after:
                raise Killed

        options = {"checkpoint": tmp_path / "checkpoints", "checkpoint_seconds": 0}
        with monkeypatch.context() as patch:
            patch.setattr(storage, "save", save_and_die)
            for _ in after:
                with pytest.raises(Killed):
                    fit(**options)
            return fit(**options), len(saves)

    return run
