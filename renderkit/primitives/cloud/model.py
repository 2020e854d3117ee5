"""The base class of spheres and points."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor

from renderkit import ops
from renderkit.geometry.sim3 import Similarity
from renderkit.geometry.transforms import Sim3, scale_lengths, transform_points
from renderkit.io.tensors import Arrays
from renderkit.primitives.base import Tensors
from renderkit.primitives.base3d import MAX_DISTANCE, Primitive3D
from renderkit.primitives.cloud.colormap import height_colors
from renderkit.primitives.cloud.neighbors import Neighbors, subsample
from renderkit.primitives.cloud.schema import CloudSpec
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.parameter import ExpActivation, ParamSpec, SigmoidActivation
from renderkit.primitives.schema3d import Transform

# Positions count as map coordinates if their median is this far from zero, where float32 steps by a
# thousandth, and this many times as far as their spread.
_MAP_DISTANCE, _MAP_RATIO = 1e4, 10


class CloudPrimitive(Primitive3D):
    """A point cloud with radii, colours and opacities. Missing arrays are derived from its positions."""

    PARAMETERS: ClassVar[Mapping[str, ParamSpec]] = {
        "positions": ParamSpec(((3,),), transform=transform_points),
        "radii": ParamSpec(((),), activation=ExpActivation(allow_zero=True), transform=scale_lengths),
        "colors": ParamSpec(((3,), (1,))),
        "opacities": ParamSpec(((),), activation=SigmoidActivation()),
    }
    RADIUS_PER_SPACING: ClassVar[float]
    """The radius that `radius: auto` gives, over the local point spacing."""

    spec: CloudSpec
    positions: Tensor
    radii: Tensor
    colors: Tensor
    opacities: Tensor

    def compute_to_world(self, transform: Transform) -> Similarity:
        to_world = super().compute_to_world(transform)
        origin = self.spec.origin
        return to_world.compose(Similarity(translation=tuple(origin))) if origin else to_world

    @classmethod
    def random_arrays(cls, spec: ObjectSpec, rng: np.random.RandomState, count: int) -> Arrays:
        """Generates points that are uniform in the unit ball."""
        assert isinstance(spec, CloudSpec)
        directions = rng.normal(size=(count, 3))
        lengths = np.cbrt(rng.uniform(0, 1, count)) / np.linalg.norm(directions, axis=1)
        arrays = {"positions": directions * lengths[:, None], "colors": rng.uniform(0, 1, (count, 3))}
        if spec.radius_units == "world":
            arrays["radii"] = 0.3 / np.cbrt(count) * rng.lognormal(0, 0.3, count)
        return arrays

    @classmethod
    def preprocess(cls, spec: ObjectSpec, values: dict[str, Any]) -> tuple[ObjectSpec, dict[str, Any]]:
        """Subtracts an `origin` from map coordinates, so that they keep their precision in float32."""
        assert isinstance(spec, CloudSpec)
        if spec.origin:
            return spec, values
        positions = np.asarray(values["positions"])
        origin = _choose_origin(positions) if positions.shape[1:] == (3,) else [0.0] * 3
        if any(origin):
            values = {**values, "positions": positions - np.array(origin)}
            spec = spec.with_keyframe_arrays(
                lambda key, rows: np.subtract(rows, origin).tolist() if key == "positions" else rows
            )
        return spec.model_copy(update={"origin": origin}), values

    @classmethod
    def from_arrays(cls, spec: ObjectSpec, arrays: Tensors) -> Self:
        assert isinstance(spec, CloudSpec)
        if spec.max_count and spec.max_count < (count := len(arrays["positions"])):
            indices = ops.farthest_points(arrays["positions"], spec.max_count).sort().values
            arrays = {key: array[indices] for key, array in arrays.items()}
            spec = spec.with_keyframe_arrays(
                lambda _, rows: [rows[index] for index in indices.tolist()] if len(rows) == count else rows
            )
        positions, neighbors = arrays["positions"], Neighbors(arrays["positions"])
        if "radii" not in arrays:
            if spec.radius_units == "pixels":
                raise ValueError("`radius_units: pixels` needs a `radius` or `radii`")
            arrays["radii"] = cls.RADIUS_PER_SPACING * neighbors.spacings()
        if "shading" not in spec.model_fields_set and _defaults_to_lambert(spec, arrays.get("colors")):
            spec = spec.model_copy(update={"shading": "lambert"})
        if "colors" not in arrays:
            axis = spec.ramp_axis
            arrays["colors"] = height_colors(positions, axis) if axis else torch.ones_like(positions)
        if "normals" in spec.ARRAYS and "normals" not in arrays and spec.shading == "lambert":
            arrays["normals"] = neighbors.normals()
        return cls(spec, arrays)

    def extra_repr(self) -> str:
        spec = self.spec
        return f"{super().extra_repr()}, radius_units={spec.radius_units!r}, shading={spec.shading!r}"

    def aabb(self) -> list[list[float]] | None:
        corners = super().aabb()
        return corners and np.add(corners, self.spec.origin or 0).tolist()

    @property
    def in_pixels(self) -> bool:
        return self.spec.radius_units == "pixels"

    @torch.no_grad()
    def scale_pixel_sizes(self, factor: float) -> None:
        if self.in_pixels:
            self.radii.mul_(factor)
            self.spec = self.spec.with_keyframe_arrays(
                lambda key, rows: [factor * radius for radius in rows] if key == "radii" else rows
            )

    def transformed_arrays(self, transform: Sim3) -> Tensors:
        arrays = super().transformed_arrays(transform)
        return arrays | {"radii": self.radii} if self.in_pixels else arrays

    def outlier_kind(self) -> Literal["scans"] | None:
        return "scans" if self.spec.file else None

    def bounding_spheres(self, rows: slice) -> tuple[Tensor, Tensor]:
        positions, radii = self.positions[rows], self.radii[rows] * (not self.in_pixels)
        visible = (self.opacities[rows] > 0) & (positions.abs().amax(1) + radii < MAX_DISTANCE)
        return positions[visible], radii[visible]


def _defaults_to_lambert(spec: CloudSpec, colors: Tensor | None) -> bool:
    """Whether shading defaults to `lambert`. Unlit, a scan with no colours of its own is a silhouette."""
    if "light" in spec.model_fields_set or any(keyframe.light for keyframe in spec.keyframes or ()):
        return True
    if colors is None:
        return spec.ramp_axis is not None
    return spec.file is not None and bool((colors == colors[:1]).all())


def _choose_origin(positions: np.ndarray[Any, Any]) -> list[float]:
    """An integer origin near the median of map coordinates, or zeros for any other positions."""
    sample = subsample(torch.from_numpy(positions)).double()
    sample = sample[(sample.abs() < MAX_DISTANCE).all(1)]
    if len(sample):
        median = sample.median(0).values
        spread = (sample - median).abs().amax(1).quantile(0.75).item()
        if median.abs().max() > max(_MAP_DISTANCE, _MAP_RATIO * spread):
            origin: list[float] = (median.round() + 0).tolist()
            return origin
    return [0.0] * 3
