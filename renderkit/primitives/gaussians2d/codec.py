"""Codes 2D Gaussians into the slices of a .g2d file, and decodes a file into a model's arrays."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from renderkit.io.g2d import BASIS_ONE, MAX_CELL, G2dFile, G2dHeader, damaged, max_cells
from renderkit.io.images.buffer import Floats
from renderkit.io.tensors import Arrays
from renderkit.ops.native import kernels, launch_context

Codes = NDArray[np.int32]
"""`(N, 11)`: each Gaussian's integers, as `Code` in csrc/codec/quantizer.h."""

_AMPLITUDE, _COLUMN, _ROW = slice(0, 4), 7, 8
# The most in a slice, on average. Each learns its probabilities anew and has a thread; two cores like pairs.
_SLICE_GAUSSIANS = 12_000
# The flat colour is a Gaussian with a sigma of this many image sides, which falls by 1e-6 towards a corner.
_FLAT_SIGMA = 500
_CPU = torch.device("cpu")


def quantizer(header: G2dHeader) -> kernels.codec.Quantizer:
    return kernels.codec.Quantizer(*header.size, header.cell, header.step)


def quantize(header: G2dHeader, packed: Floats) -> Codes:
    """The nearest codes to a fit's packed Gaussians, whose channels are in the header's basis."""
    codes = np.empty((len(packed), kernels.codec.code_words), np.int32)
    kernels.codec.quantize(launch_context(_CPU), quantizer(header), np.ascontiguousarray(packed), codes)
    return codes


def encode(header: G2dHeader, packed: Floats) -> G2dFile:
    """Quantises and codes packed Gaussians. Those whose amplitude rounds to zero are left out."""
    codes = quantize(header, packed)
    squared_norms = np.square(codes[:, _AMPLITUDE], dtype=np.int64).sum(1)
    codes, squared_norms = codes[squared_norms > 0], squared_norms[squared_norms > 0]
    columns, rows = header.grid
    if columns * rows > max_cells(len(codes)):
        return encode(replace(header, cell=min(2 * header.cell, MAX_CELL)), packed)
    cells = codes[:, _ROW].astype(np.int64) * columns + codes[:, _COLUMN]
    codes = codes[np.argsort((cells << 32) - squared_norms.clip(max=2**31), kind="stable")]
    slices = 1 if len(codes) <= _SLICE_GAUSSIANS else 2 * math.ceil(len(codes) / (2 * _SLICE_GAUSSIANS))
    slice_rows = math.ceil(rows / slices)
    counts = np.bincount(codes[:, _ROW] // slice_rows, minlength=math.ceil(rows / slice_rows)).tolist()
    arguments = quantizer(header), header.channels, codes, slice_rows, counts
    return G2dFile(header, slice_rows, counts, kernels.codec.encode(launch_context(_CPU), *arguments))


def decode_codes(file: G2dFile, source: object) -> Codes:
    """Entropy-decodes the file's slices."""
    # A false count takes no memory: zeroed pages are mapped only as the decoder reaches them.
    codes = np.zeros((sum(file.counts), kernels.codec.code_words), np.int32)
    arguments = quantizer(file.header), file.header.channels, codes, file.slice_rows, file.counts, file.slices
    if not kernels.codec.decode(launch_context(_CPU), *arguments):
        raise damaged(source, "a slice does not hold the Gaussians that its header says")
    return codes


def decode(file: G2dFile, source: object) -> Arrays:
    """The arrays of a `Gaussians2D`. The first Gaussian is the flat colour."""
    header, codes = file.header, decode_codes(file, source)
    means, scales, angles, coded = (
        np.empty((len(codes), *row), np.float32) for row in ((2,), (2,), (), (4,))
    )
    kernels.codec.dequantize(launch_context(_CPU), quantizer(header), codes, means, scales, angles, coded)
    return model_arrays(header, {"means": means, "scales": scales, "angles": angles, "colors": coded})


def model_arrays(header: G2dHeader, coded: Arrays) -> Arrays:
    """Takes `colors` out of the header's basis, splits off any alpha, and puts the flat colour first."""
    basis = header.basis / np.float32(BASIS_ONE)
    coded = coded | {"colors": np.einsum("nk,kc->nc", coded["colors"][:, : header.channels], basis)}
    sigma = _FLAT_SIGMA * max(header.size)
    flat = {"means": np.divide(header.size, 2), "scales": [sigma] * 2, "angles": 0, "colors": header.offset}
    arrays = {key: np.concatenate([np.array([flat[key]], np.float32), coded[key]]) for key in coded}
    if header.has_alpha:
        arrays["colors"], arrays["alphas"] = arrays["colors"][:, :-1], arrays["colors"][:, -1].copy()
    return arrays | {"colors": arrays["colors"] * np.float32(header.peak)}
