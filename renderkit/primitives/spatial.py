"""What the models of all types in space share, and drawing several of them in one call."""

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

# The distance past which squares leave float32.
FURTHEST = 1e18

# An index into the axes `([B,] H, W)`. The empty one takes all the pixels as they lie.
Pixels = tuple[Tensor, ...]


class Part(NamedTuple):
    """One of the objects that are drawn in one call, in that call's coordinates."""

    arrays: Tensors
    spec: SpatialSpec
    scale: float = 1.0
    """Takes the lengths among its settings to those coordinates. It stays so while a transform is fitted."""


class Surface:
    """A rendered surface that has one depth in each pixel."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    def depth_range(self) -> tuple[Tensor, Tensor] | None:
        """The depths of each pixel's first and last fragment, if it can have several."""
        return None

    def layers(self, pixels: Pixels) -> list[Frame]:
        """Those pixels' first fragments, their second ones, and so on, from front to back."""
        return [Frame(*(plane[pixels] for plane in self.frame))]


class SpatialPrimitive(Primitive):
    """An object in space. Its parameters are in its own coordinates, which `stance` takes to the scene's."""

    IS_VOLUME: ClassVar[bool] = False
    """Whether it gives a `volume`, and not a `surface`, to be composited with other types."""
    NEEDS_BLEND_RANGE: ClassVar[bool] = False
    """Whether it reads `View.blend_range`."""

    spec: SpatialSpec

    def __init__(self, spec: SpatialSpec, arrays: Mapping[str, Tensor]) -> None:
        super().__init__(spec, arrays)
        self.stance = self.stance_under(spec.transform)

    def stance_under(self, transform: Transform) -> Similarity:
        return Similarity.from_trs(transform.translate, transform.rotate, transform.scale, self.spec.up)

    def place(self, transform: Transform) -> None:
        """Batches and rigs that were made before do not follow."""
        self.spec = self.spec.model_copy(update={"transform": transform})
        self.stance = self.stance_under(transform)

    def moved_arrays(self, by: Sim3) -> Tensors:
        """An array that the move does not change is the parameter itself."""
        arrays = self.arrays()
        for key, array in arrays.items():
            if moved := self.PARAMETERS[key].moved:
                arrays[key] = moved(array, by)
        return arrays

    def baked_arrays(self, up: Axis = "y") -> Tensors:
        """The arrays of an object that looks the same with this `up` and no transform."""
        return self.moved_arrays(Similarity.upright(up).inverse().compose(self.stance))

    def draw_key(self) -> object:
        """Objects that agree in it are drawn in one call."""
        return self.spec.draw_settings()

    def strays(self) -> Literal["splats", "scans"] | None:
        """Which kind of outlying items it may have, for framing to leave out."""
        return None

    def render(self, view: View) -> Frame:
        return Batch([self]).render(view)

    def rate_units(self, goal: Goal) -> Tensors:
        units = {self.spec.ARRAYS[0]: self.strides(goal)}
        if hasattr(self, "colors"):
            # Under highlights far above the rest, a colour moves in step with its own size.
            brightest = self.get_parameter("colors").detach().amax(1, keepdim=True)
            units["colors"] = brightest.clamp_(goal.level * goal.peak, goal.peak)
        return units

    @abstractmethod
    def strides(self, goal: Goal) -> Tensor:
        """`(N, 1)`: each item's size in its own coordinates, which is the unit of its place's rate."""

    @abstractmethod
    def draw(self, parts: Sequence[Part], view: View) -> Frame:
        """Draws several objects' arrays as one, with this object's settings."""

    def surface(self, parts: Sequence[Part], view: View) -> Surface:
        """What `draw` gives, with the fragments between which other objects may lie."""
        return Surface(self.draw(parts, view))

    def volume(self, parts: Sequence[Part], view: View) -> ProjectedGaussians | Medium:
        """What `draw` gives, in a form that can be rendered up to any depth."""
        raise NotImplementedError

    @abstractmethod
    def balls(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Centres and radii, in the object's own coordinates, that hold what can be seen of these rows."""


class Batch:
    """Objects that are drawn in one call, in the frame of the largest: the camera moves in its stead."""

    def __init__(self, models: Sequence[SpatialPrimitive]) -> None:
        self.largest = max(models, key=lambda model: model.count)
        self.frame = self.largest.stance.rigid()
        self.members = [(model, self.frame.inverse().compose(model.stance)) for model in models]

    def render(self, view: View) -> Frame:
        return self.largest.draw(*self.in_local_frame(view))

    def in_local_frame(self, view: View) -> tuple[list[Part], View]:
        """The objects and the view, in the frame of the largest."""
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
    """These arrays of several objects as one's. Grey stays grey unless another has colour."""
    if len(objects) == 1:
        return [objects[0][key] for key in keys]

    def join(arrays: list[Tensor]) -> Tensor:
        row = max(array.shape[1:] for array in arrays)
        return torch.cat([array.expand(-1, *row) for array in arrays])

    return [join([arrays[key] for arrays in objects]) for key in keys]


def strewn_in_ball(draw: np.random.RandomState, count: int) -> tuple[Float64Array, Float64Array]:
    """Places that fill the ball of radius 1, and quaternions."""
    directions, quats = (draw.normal(size=(count, length)) for length in (3, 4))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    places = directions * np.cbrt(draw.uniform(0, 1, (count, 1)))
    return places, quats / np.linalg.norm(quats, axis=1, keepdims=True)
