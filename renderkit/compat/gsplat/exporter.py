"""A trainer's parameters as the bytes of a splat file."""

import os
import warnings
from pathlib import Path
from typing import Literal

import torch
from numpy.lib.recfunctions import unstructured_to_structured
from torch import Tensor

from renderkit.io.ply import encode_ply
from renderkit.io.splats import compressed_ply, dot_splat, plain_ply
from renderkit.io.splats.clipping import warn_clipped_or_dropped
from renderkit.io.splats.data import SH_C0, Splats, sh_degree_of, sh_rest_count
from renderkit.io.splats.formats import select_output_format
from renderkit.io.writing import write_bytes
from renderkit.ops.checks import TensorChecker

_SUFFIXES = {"ply": ".ply", "splat": ".splat", "ply_compressed": ".compressed.ply"}
# No pixel shows a fainter Gaussian, and gsplat's compressed PLY leaves it out.
_MIN_ALPHA = 1 / 255


def export_splats(
    means: Tensor,
    scales: Tensor,
    quats: Tensor,
    opacities: Tensor,
    sh0: Tensor,
    shN: Tensor,
    format: Literal["ply", "splat", "ply_compressed"] = "ply",
    save_to: str | os.PathLike[str] | None = None,
) -> bytes:
    """Encodes N Gaussians, and with `save_to` also writes the bytes there, in place of any file.

    A warning counts those that are left out for a NaN or an infinity, and what a compact format loses.

    Args:
        means, scales, quats, opacities: `(N, 3)`, logarithms `(N, 3)`, wxyz `(N, 4)` and logits `(N,)`.
        sh0, shN: the SH coefficient of degree 0, `(N, 1, 3)`, and the others, `(N, K, 3)`.
    """
    if format not in _SUFFIXES:
        raise ValueError(f"format: expected one of {', '.join(_SUFFIXES)}, got {format!r}")
    columns = finite_columns(means, scales, quats, opacities, sh0, shN)
    if format == "ply":
        data = encode_plain_ply(columns, normals=False)
    else:
        splats = _activate(*columns)
        if format == "splat":
            data = bytes(dot_splat.encode_rows(splats))
        else:
            if (count := splats.harmonics.shape[1]) != sh_rest_count(sh_degree_of(count)):
                raise ValueError(f"shN: a compressed PLY needs whole SH degrees, got {count} coefficients")
            splats = splats.select(splats.opacities > _MIN_ALPHA)
            data = b"".join(encode_ply(compressed_ply.encode_elements(splats)))
        name = Path(f"splats{_SUFFIXES[format]}")
        warn_clipped_or_dropped(Path(save_to or name), select_output_format(name), splats)
    if save_to:
        write_bytes(Path(save_to), data)
    return data


def finite_columns(
    means: Tensor, scales: Tensor, quats: Tensor, opacities: Tensor, sh0: Tensor, shN: Tensor
) -> list[Tensor]:
    """The finite Gaussians on the CPU, as `(N, columns)` arrays in the order and the layout of a PLY."""
    checker = TensorChecker(batch=False)
    columns = [
        checker.check("means", means, ("N", 3)),
        checker.check("sh0", sh0, ("N", 1, 3))[:, 0],
        checker.check("shN", shN, ("N", "K", 3)).transpose(1, 2).flatten(1),
        checker.check("opacities", opacities, ("N",))[:, None],
        checker.check("scales", scales, ("N", 3)),
        checker.check("quats", quats, ("N", 4)),
    ]
    is_finite = torch.stack([array.isfinite().all(1) for array in columns]).all(0)
    if dropped := int((~is_finite).sum()):
        warnings.warn(f"leaving out {dropped:,} Gaussian(s) with a NaN or an infinity", stacklevel=3)
    return [array.detach()[is_finite].cpu() for array in columns]


def encode_plain_ply(columns: list[Tensor], *, normals: bool) -> bytes:
    """A PLY of the parameters as they are. `Splats` would round them, through the activations and back."""
    means, *others = columns
    table = torch.cat([means, *[torch.zeros_like(means)] * normals, *others], 1).numpy()
    names = plain_ply.column_names(columns[2].shape[1] // 3, normals=normals)
    return b"".join(encode_ply({"vertex": unstructured_to_structured(table, names=names)}))


def _activate(
    means: Tensor, sh0: Tensor, shN: Tensor, logits: Tensor, log_scales: Tensor, quats: Tensor
) -> Splats:
    return Splats(
        means.numpy(),
        quats.numpy(),
        log_scales.exp().nan_to_num().numpy(),
        logits[:, 0].sigmoid().numpy(),
        (0.5 + SH_C0 * sh0).numpy(),
        shN.view(len(shN), 3, shN.shape[1] // 3).transpose(1, 2).contiguous().numpy(),
    ).with_culled_transparent()
