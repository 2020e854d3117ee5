"""What PyTorch3D's cameras share: a batch of poses, and the transforms between their coordinate systems.

View space has x to the left, y up and z forward, and `view = world @ R + T`. Normalised device coordinates
(NDC) have the same x and y, and span [-1, 1] along the image's shorter side. Screen space is in pixels from
the top left corner.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from renderkit.compat.pytorch3d.batching import Device, as_batch, as_pairs, batch_indices, broadcast_batches
from renderkit.compat.pytorch3d.transforms import Transform3d

# The shape of one camera's value. Those that are not listed are numbers.
_SHAPES = {
    "R": (3, 3),
    "T": (3,),
    "K": (4, 4),
    "principal_point": (2,),
    "image_size": (2,),
    "scale_xyz": (3,),
}


class CamerasBase(torch.nn.Module):
    """A batch of cameras. A method's keyword arguments stand in for the attributes of their names."""

    R: Tensor
    T: Tensor
    K: Tensor | None
    _PERSPECTIVE: ClassVar[bool]

    def __init__(self, device: Device = "cpu", **values: Any) -> None:
        super().__init__()
        self.device, self._fields = torch.empty(0, device=device).device, tuple(values)
        given = {name: self._convert(name, value) for name, value in values.items() if value is not None}
        for name, value in (values | dict(zip(given, broadcast_batches(**given), strict=True))).items():
            # A view, so that a parameter of the caller's does not become one of the cameras'.
            setattr(self, name, None if value is None else value[:])

    def _projection_parameters(self, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """The focal lengths and the principal points, both `(N, 2)`, in NDC or in pixels as `in_ndc` says."""
        raise NotImplementedError

    def _depth_mapping(self, kwargs: dict[str, Any]) -> tuple[Tensor | float, Tensor | float]:
        """The a and b of the projected depth `a z + b`, which a perspective camera then divides by z."""
        raise NotImplementedError

    def _convert(self, name: str, value: Any) -> Tensor:
        if name == "focal_length":
            return as_pairs(name, value, self.device)
        return as_batch(name, value, _SHAPES.get(name, ()), self.device)

    def _values(self, kwargs: dict[str, Any], *names: str) -> list[Tensor]:
        """Attributes, or the arguments that stand in for them, as batches of one size."""
        return broadcast_batches(
            **{
                name: self._convert(name, kwargs[name] if name in kwargs else getattr(self, name))
                for name in names
            }
        )

    def __len__(self) -> int:
        return len(self.R)

    def __getitem__(self, index: int | Sequence[int] | slice | Tensor) -> Self:
        rows = batch_indices(index, len(self))
        return self._copy(lambda value: value.expand(len(self), *value.shape[1:])[rows])

    def clone(self) -> Self:
        return self._copy(Tensor.clone)

    def _copy(self, change: Callable[[Tensor], Tensor]) -> Self:
        new = copy.copy(self)
        torch.nn.Module.__init__(new)  # its own, empty table of parameters
        for name in self._fields:
            if (value := getattr(self, name)) is not None:
                setattr(new, name, change(self._convert(name, value)))
        return new

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Has `to`, `cuda` and `cpu` move the attributes, also from a module that holds the cameras."""
        self.device = fn(torch.empty(0, device=self.device)).device
        for name in self._fields:
            if isinstance(value := vars(self).get(name), Tensor):
                setattr(self, name, value.to(self.device))
        return super()._apply(fn, recurse)  # type: ignore[no-any-return]

    def is_perspective(self) -> bool:
        return self._PERSPECTIVE

    def in_ndc(self) -> bool:
        return True

    def get_znear(self) -> Tensor | None:
        return getattr(self, "znear", None)

    def get_image_size(self) -> Tensor | None:
        return getattr(self, "image_size", None)

    def get_camera_center(self, **kwargs: Any) -> Tensor:
        return self.get_world_to_view_transform(**kwargs).inverse().get_matrix()[:, 3, :3]

    def view_matrices(self, kwargs: dict[str, Any]) -> Tensor:
        """The `(N, 4, 4)` matrices from world to view space for column vectors, with a last row of zeros."""
        R, T = self._values(kwargs, "R", "T")
        return pad(torch.cat([R.mT, T.unsqueeze(2)], 2), (0, 0, 0, 1))

    def ndc_parameters(self, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
        """The focal lengths and the principal points in NDC, or None if a matrix `K` gives the projection."""
        if kwargs.get("K", self.K) is not None:
            return None
        focal, principal = self._projection_parameters(kwargs)
        if self.in_ndc():
            return focal, principal
        center, scale = self._screen(kwargs)
        return focal / scale, (center - principal) / scale

    def get_world_to_view_transform(self, **kwargs: Any) -> Transform3d:
        matrix = self.view_matrices(kwargs)
        matrix[:, 3, 3] = 1
        return Transform3d(matrix=matrix.mT)

    def get_projection_transform(self, **kwargs: Any) -> Transform3d:
        """From view space to NDC, or to pixels with x to the left and y up if the camera is not `in_ndc`."""
        if kwargs.get("K", self.K) is not None:
            return Transform3d(matrix=self._values(kwargs, "K")[0].mT)
        focal, principal = self._projection_parameters(kwargs)
        a, b = (as_batch("depth", value, (), self.device) for value in self._depth_mapping(kwargs))
        focal, principal, a, b = broadcast_batches(focal=focal, principal=principal, znear=a, zfar=b)
        matrix, divisor_row = torch.diag_embed(pad(focal, (0, 2))), 2 if self._PERSPECTIVE else 3
        matrix[:, divisor_row, :2], matrix[:, divisor_row, 3] = principal, 1
        matrix[:, 2, 2], matrix[:, 3, 2] = a, b
        return Transform3d(matrix=matrix)

    def get_full_projection_transform(self, **kwargs: Any) -> Transform3d:
        return self.get_world_to_view_transform(**kwargs).compose(self.get_projection_transform(**kwargs))

    def get_principal_point(self, **kwargs: Any) -> Tensor:
        return self.get_projection_transform(**kwargs).get_matrix()[:, 2 if self._PERSPECTIVE else 3, :2]

    def get_ndc_camera_transform(self, **kwargs: Any) -> Transform3d:
        """From the result of the projection to NDC."""
        if self.in_ndc():
            return Transform3d(device=self.device)
        center, scale = self._screen(kwargs)
        return _scale_and_shift_xy(1 / scale, (center - 2 * self.get_principal_point(**kwargs)) / scale)

    def transform_points(self, points: Tensor, eps: float | None = None, **kwargs: Any) -> Tensor:
        return self.get_full_projection_transform(**kwargs).transform_points(points, eps)

    def transform_points_ndc(self, points: Tensor, eps: float | None = None, **kwargs: Any) -> Tensor:
        projected = self.transform_points(points, eps, **kwargs)
        return (
            projected
            if self.in_ndc()
            else self.get_ndc_camera_transform(**kwargs).transform_points(projected)
        )

    def transform_points_screen(
        self, points: Tensor, eps: float | None = None, with_xyflip: bool = True, **kwargs: Any
    ) -> Tensor:
        center, scale = self._screen(kwargs)
        sign = -1 if with_xyflip else 1
        to_screen = _scale_and_shift_xy(sign * scale, -sign * center)
        return to_screen.transform_points(self.transform_points_ndc(points, eps, **kwargs))

    def _unproject(
        self, xy_depth: Tensor, projection: Transform3d, world_coordinates: bool, kwargs: dict[str, Any]
    ) -> Tensor:
        """The points at a depth z in view space that the projection takes to x and y."""
        # The depth passes through unchanged, as a projected one would lose precision far from the camera.
        matrix = projection.get_matrix().clone()
        matrix[:, :, 2] = matrix.new_tensor([0, 0, 0, 1] if self._PERSPECTIVE else [0, 0, 1, 0])
        inverse = Transform3d(matrix=matrix).inverse()
        if self._PERSPECTIVE:
            rays = inverse.transform_points(pad(xy_depth[..., :2], (0, 1), value=1.0))
            points = rays * xy_depth[..., 2:]
        else:
            points = inverse.transform_points(xy_depth)
        if not world_coordinates:
            return points
        return self.get_world_to_view_transform(**kwargs).inverse().transform_points(points)

    def _screen(self, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """The image's centre `(N, 2)` as x and y, and the pixels to a unit of NDC `(N, 1)`."""
        if kwargs.get("image_size", self.get_image_size()) is None:
            raise ValueError("image_size: screen space needs the image's (height, width)")
        center = self._values(kwargs, "image_size")[0].flip(1) / 2
        return center, center.amin(1, keepdim=True)


def _scale_and_shift_xy(scale: Tensor, shift: Tensor) -> Transform3d:
    matrix = torch.diag_embed(pad(scale.expand_as(shift), (0, 2), value=1.0))
    matrix[:, 3, :2] = shift
    return Transform3d(matrix=matrix)
