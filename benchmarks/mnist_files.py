"""MNIST's files as arrays, for the scripts that deal its rows out themselves."""

import gzip

import numpy as np


def read_mnist(folder, part):
    def idx(name, header):
        return np.frombuffer(
            gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )

    return idx("images-idx3", 16).reshape(-1, 28, 28), idx("labels-idx1", 8).astype(np.int64)
