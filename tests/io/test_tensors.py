import json

import numpy as np
import safetensors.numpy

from renderkit.io.tensors import read_tensors, write_tensors


def test_every_type_and_layout_is_read_back_by_the_library(here):
    grid = np.arange(15).reshape(3, 5)
    arrays = {
        name: grid.astype(name) for name in ("?", "u1", "i1", "i2", "i4", "u8", "i8", "f2", "f4", ">f8")
    }
    arrays |= {"turned": grid.T, "strided": grid[0, ::2], "empty": np.zeros((0, 3)), 'é"': np.array(2.5)}
    write_tensors(here / "a", arrays, "model", {"note": "é"})
    found, header = read_tensors(here / "a", "model")
    assert (found.keys(), header["note"]) == (arrays.keys(), "é")
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array.astype(array.dtype.newbyteorder("=")), strict=True)


def test_a_models_file_is_the_one_that_the_library_writes(here):
    arrays = {"b": np.ones((2, 3), np.float32), "a": np.zeros(5, np.float32)}
    write_tensors(here / "a", arrays, "model", {})
    header = {"renderkit": json.dumps({"kind": "model", "version": 1})}
    assert (here / "a").read_bytes() == safetensors.numpy.save(arrays, header)
