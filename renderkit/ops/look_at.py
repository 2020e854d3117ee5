"""The matrices of `Camera.look_at`: a differentiable, batched twin of `camera_math.look_along`."""

import functools
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from renderkit.geometry.axes import axis_vector
from renderkit.geometry.camera_math import PARALLEL_EPS
from renderkit.limits import DEFAULT_FOV, MAX_FOV, MIN_FOV

Values = Tensor | ArrayLike


def look_at_matrices(
    position: Values,
    target: Values,
    up: Values | str,
    size: tuple[int, int],
    model: str,
    fov: Values | None,
    ortho_height: Values | None,
) -> tuple[Tensor, Tensor]:
    """Validates the arguments of `Camera.look_at`, and returns the view matrix and the intrinsics."""
    if model == "ortho" and (ortho_height is None or fov is not None):
        raise ValueError("an ortho camera needs an `ortho_height` in world units, and has no `fov`")
    if model != "ortho" and ortho_height is not None:
        raise ValueError(f"ortho_height: is for model='ortho'; a {model} camera has a `fov`")
    try:
        vectors = {
            "position": position,
            "target": target,
            "up": axis_vector(up) if isinstance(up, str) else up,
        }
    except ValueError as error:
        raise ValueError(f"up: {error}") from None
    lens = (
        {"fov": DEFAULT_FOV if fov is None else fov}
        if ortho_height is None
        else {"ortho_height": ortho_height}
    )
    tensors = [value for value in (vectors | lens).values() if isinstance(value, Tensor)]
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    values = {name: _as_float64(name, value, (3,), device) for name, value in vectors.items()}
    values |= {name: _as_float64(name, value, (), device)[..., None] for name, value in lens.items()}
    *pose, extent = _expand_batch(values)
    dtypes = [tensor.dtype for tensor in tensors] or [torch.float64]
    dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
    return _viewmat(*pose).to(dtype), _intrinsics(_span(extent[..., 0], model), size).to(dtype)


def _as_float64(name: str, value: Values, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """The value as a finite tensor of this shape, with or without a batch axis."""
    try:
        tensor = value if isinstance(value, Tensor) else _from_nested(value, device)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{name}: expected numbers, got {value!r:.80}") from None
    if shape not in (tensor.shape, tensor.shape[1:]):
        shapes = "shape (3,) or (B, 3)" if shape else "a number or shape (B,)"
        raise ValueError(f"{name}: expected {shapes}, got shape {tuple(tensor.shape)}")
    _require(tensor.isfinite(), f"{name}: holds a NaN or infinite value")
    return tensor.to(device, torch.float64)


def _from_nested(value: object, device: torch.device) -> Tensor:
    """Converts numbers, arrays or lists. A tensor in a list, as in `[x, 0, z]`, keeps its gradient."""
    if isinstance(value, Tensor):
        return value.to(device, torch.float64)
    if isinstance(value, list | tuple) and value:
        return torch.stack([_from_nested(item, device) for item in value])
    return torch.from_numpy(np.array(value, np.float64)).to(device)


def _expand_batch(values: Mapping[str, Tensor]) -> list[Tensor]:
    """Gives all the `([B,] K)` values the batch axis, if one has it."""
    batches = {name: len(value) for name, value in values.items() if value.ndim == 2}
    if len(sizes := set(batches.values())) > 1:
        found = " and ".join(f"{count} for {name}" for name, count in batches.items())
        raise ValueError(f"expected batches of one size, got {found}")
    return [value.expand(*sizes, value.shape[-1]) for value in values.values()]


def _viewmat(position: Tensor, target: Tensor, up: Tensor) -> Tensor:
    """The view matrix. If the camera looks along `up`, its right is that of a view from the front."""
    _require(
        (position != target).any(-1), "position and target are the same point, so the camera faces nowhere"
    )
    _require((up != 0).any(-1), "up: [0, 0, 0] is no direction")
    forward, up = _normalize(target - position), _normalize(up)
    x, _, z = torch.eye(3, dtype=up.dtype, device=up.device)
    right = _unit_cross(forward, up, _unit_cross(up, z.expand_as(up), x))
    rotation = torch.stack([right, torch.linalg.cross(forward, right), forward], -2)
    translation = -(rotation * position[..., None, :]).sum(-1, keepdim=True)
    last_row = up.new_tensor([0, 0, 0, 1]).expand(*up.shape[:-1], 1, 4)
    return torch.cat([torch.cat([rotation, translation], -1), last_row], -2)


def _unit_cross(first: Tensor, second: Tensor, fallback: Tensor) -> Tensor:
    """The direction of two unit vectors' cross product, or `fallback` where they are parallel."""
    cross = torch.linalg.cross(first, second)
    return _normalize(torch.where(cross.norm(dim=-1, keepdim=True) > PARALLEL_EPS, cross, fallback))


def _normalize(vectors: Tensor) -> Tensor:
    return torch.nn.functional.normalize(vectors, dim=-1, eps=0)


def _span(extent: Tensor, model: str) -> Tensor:
    """The image's height at a focal length of 1, from a `fov` or an `ortho_height`."""
    if model == "ortho":
        _require(extent > 0, "ortho_height: must be greater than 0")
        return extent
    _require((extent >= MIN_FOV) & (extent <= MAX_FOV), f"fov: expected {MIN_FOV} to {MAX_FOV} degrees")
    if model == "fisheye":
        return extent.deg2rad()
    _require(extent < MAX_FOV, f"fov: a pinhole's is under {MAX_FOV}; model='fisheye' reaches it")
    return 2 * (extent.deg2rad() / 2).tan()


def _intrinsics(span: Tensor, size: tuple[int, int]) -> Tensor:
    """The intrinsic matrix with square pixels and a central principal point, whose height covers `span`."""
    width, height = size
    centered = span.new_tensor([[0, 0, width / 2], [0, 0, height / 2], [0, 0, 1]])
    return centered + (height / span)[..., None, None] * span.new_tensor([1, 1, 0]).diag()


def _require(valid: Tensor, message: str) -> None:
    if not valid.all():
        raise ValueError(message)
