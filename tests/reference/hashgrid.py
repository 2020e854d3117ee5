"""The hash grid in plain torch, in the precision of its inputs."""

import itertools
import math

import numpy as np
import torch


def level_scale(level, growth, base_resolution):
    return float(np.float32(base_resolution * float(np.float32(growth)) ** level - 1))


def vertex_rows(vertices, scale, size, mode):
    dimensions, side = vertices.shape[-1], math.ceil(scale) + 2
    if mode == "grid_hash":
        period = next(root for root in itertools.count(1) if (root + 1) ** 3 > size)
        return sum(vertices[..., d] % period * period**d for d in range(dimensions))
    if side**dimensions <= size:
        return sum(vertices[..., d] * side**d for d in range(dimensions)) % 2**32 % size
    mixed = vertices[..., 0]
    for d, prime in zip(range(1, dimensions), (19349663, 83492791), strict=False):
        mixed = mixed ^ (vertices[..., d] * prime % 2**32)
    return mixed % size


def hashgrid(x, table, offsets, growth=2.0, base_resolution=16, mode="fast_hash"):
    """Encodes `x`, (B, N, D), with `table`, (B, rows, C)."""
    levels = []
    for level, (first, end) in enumerate(itertools.pairwise(offsets)):
        scale = level_scale(level, growth, base_resolution)
        position = x * scale + 0.5
        cell = position.detach().floor().clamp(min=0)
        total = 0
        for corner in itertools.product((0, 1), repeat=x.shape[-1]):
            upper = torch.tensor(corner)
            weight = torch.where(upper.bool(), position - cell, 1 - (position - cell))
            rows = first + vertex_rows(cell.long() + upper, scale, end - first, mode)
            values = table.gather(1, rows[..., None].expand(-1, -1, table.shape[-1]))
            total = total + math.prod(weight.unbind(-1))[..., None] * values
        levels.append(total)
    return torch.cat(levels, -1)


def near_cell_boundary(x, levels, growth=2.0, base_resolution=16):
    """The points whose cell rounding could change, which makes their gradient jump."""
    positions = torch.stack(
        [x.double() * level_scale(k, growth, base_resolution) + 0.5 for k in range(levels)]
    )
    return ((positions - positions.round()).abs() < 1e-6 * positions.abs().clamp(min=1)).any(0).any(-1)
