"""The base class of the 3D types, and the batching of several objects into one render call."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.axes import Axis
from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.geometry.tensor_math import device_constant, matmul_exact
from renderkit.geometry.transforms import Sim3
from renderkit.ops import Frame
from renderkit.ops.gaussians3d import ProjectedGaussians
from renderkit.ops.medium import Medium
from renderkit.primitives.base import Primitive, Tensors, View
from renderkit.primitives.goal import Goal
from renderkit.primitives.spatial_schema import SpatialSpec, Transform

# The distance past which a square overflows float32.
FURTHEST = 1e18

# An advanced index into the axes `([B,] H, W)`. The empty tuple selects the whole image.
Pixels = tuple[Tensor, ...]


class Part(NamedTuple):
    """One object of an `InstanceBatch`, with its arrays in the batch's coordinates."""

    arrays: Tensors
    spec: SpatialSpec
    scale: float = 1.0
    """The factor from the lengths in `spec` to those coordinates. It is fixed while a transform is fitted."""


class Surface:
    """A rendered surface that has one depth in each pixel."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    def depth_range(self) -> tuple[Tensor, Tensor] | None:
        """The depths of each pixel's first and last fragment, if it can have several."""
        return None

    def layers(self, pixels: Pixels) -> list[Frame]:
        """The depth layers at those pixels: their first fragments, their second, and so on, front to back."""
        return [Frame(*(plane[pixels] for plane in self.frame))]


class SpatialPrimitive(Primitive):
    """A 3D object. Its parameters are in object coordinates, which `to_world` takes to the scene's."""

    IS_VOLUME: ClassVar[bool] = False
    """Whether it is composited with other types through `as_volume`, and not `render_surface`."""
    NEEDS_BLEND_RANGE: ClassVar[bool] = False
    """Whether it reads `RenderSettings.blend_range`."""

    spec: SpatialSpec

    def __init__(self, spec: SpatialSpec, arrays: Mapping[str, Tensor]) -> None:
        super().__init__(spec, arrays)
        self.stance = self.stance_under(spec.transform)

    def stance_under(self, transform: Transform) -> Similarity:
        """The object-to-world transform that it would have with this `transform` block."""
        return Similarity.from_trs(transform.translate, transform.rotate, transform.scale, self.spec.up)

    def place(self, transform: Transform) -> None:
        """Sets the object's transform. Batches and scene cameras that were built before are not updated."""
        self.spec = self.spec.model_copy(update={"transform": transform})
        self.stance = self.stance_under(transform)

    def moved_arrays(self, by: Sim3) -> Tensors:
        """The arrays under a transform. One that it does not change is the parameter itself."""
        arrays = self.arrays()
        for key, array in arrays.items():
            if moved := self.PARAMETERS[key].moved:
                arrays[key] = moved(array, by)
        return arrays

    def baked_arrays(self, up: Axis = "y") -> Tensors:
        """The arrays with the transform baked in: they look the same with this `up` and no transform."""
        return self.moved_arrays(Similarity.upright(up).inverse().compose(self.stance))

    def draw_key(self) -> object:
        """A key such that objects with equal keys are rendered in one call."""
        return self.spec.draw_settings()

    def strays(self) -> Literal["splats", "scans"] | None:
        """Which kind of outliers it may have, for automatic framing to leave out."""
        return None

    def render(self, view: View) -> Frame:
        return Batch([self]).render(view)

    def rate_units(self, goal: Goal) -> Tensors:
        units = {self.spec.ARRAYS[0]: self.strides(goal)}
        if hasattr(self, "colors"):
            # In an HDR target, a colour's step is proportional to its own magnitude.
            brightest = self.get_parameter("colors").detach().amax(1, keepdim=True)
            units["colors"] = brightest.clamp_(goal.level * goal.peak, goal.peak)
        return units

    @abstractmethod
    def strides(self, goal: Goal) -> Tensor:
        """`(N, 1)`: each primitive's size in object coordinates, which scales its position's learning
        rate."""

    @abstractmethod
    def draw(self, parts: Sequence[Part], view: View) -> Frame:
        """Renders several objects' arrays in one call, with this object's spec."""

    def surface(self, parts: Sequence[Part], view: View) -> Surface:
        """Renders as `render_instances` does, keeping the fragments between which other objects may lie."""
        return Surface(self.draw(parts, view))

    def volume(self, parts: Sequence[Part], view: View) -> ProjectedGaussians | Medium:
        """The instances as a volume, which can be rendered up to any depth."""
        raise NotImplementedError

    @abstractmethod
    def balls(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Centres and radii, in object coordinates, of spheres that bound what is visible of these rows."""


class Batch:
    """Objects that are rendered in one call.

    They are rendered in the coordinates of the largest, so that the camera is transformed and not its arrays.
    """

    def __init__(self, models: Sequence[SpatialPrimitive]) -> None:
        self.largest = max(models, key=lambda model: model.count)
        self.frame = self.largest.stance.rigid()
        self.members = [(model, self.frame.inverse().compose(model.stance)) for model in models]

    def render(self, view: View) -> Frame:
        return self.largest.draw(*self.in_local_frame(view))

    def in_local_frame(self, view: View) -> tuple[list[Part], View]:
        """The instances and the render settings, in the largest object's coordinates."""
        assert view.camera
        viewmat = view.camera.viewmat
        if not self.frame.is_identity:
            viewmat = matmul_exact(
                viewmat, device_constant(Similarity.matrix, self.frame, viewmat.device, torch.float64)
            )
        camera = view.camera._replace(viewmat=viewmat.float(), K=view.camera.K.float())
        view = replace(view, camera=camera, frame=self.frame)
        parts = []
        for model, by in self.members:
            move = view.motions[model].then(self.frame.inverse()) if model in view.motions else by
            parts.append(Part(model.moved_arrays(move), model.spec, by.scale))
        return parts, view


def joined(objects: Sequence[Tensors], keys: Iterable[str]) -> list[Tensor]:
    """Concatenates these arrays across objects. Grey is expanded to RGB only if another object has colour."""
    if len(objects) == 1:
        return [objects[0][key] for key in keys]

    def join(arrays: list[Tensor]) -> Tensor:
        row = max(array.shape[1:] for array in arrays)
        return torch.cat([array.expand(-1, *row) for array in arrays])

    return [join([arrays[key] for arrays in objects]) for key in keys]


def strewn_in_ball(draw: np.random.RandomState, count: int) -> tuple[Float64Array, Float64Array]:
    """Positions `(N, 3)` that are uniform in the unit ball, and uniform unit quaternions `(N, 4)`."""
    directions, quats = (draw.normal(size=(count, length)) for length in (3, 4))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    places = directions * np.cbrt(draw.uniform(0, 1, (count, 1)))
    return places, quats / np.linalg.norm(quats, axis=1, keepdims=True)
