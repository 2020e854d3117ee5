"""The base class of the 3D types, and the batching of several objects into one render call."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.axes import Axis
from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.geometry.tensor_math import device_constant, matmul_exact
from renderkit.geometry.transforms import Sim3
from renderkit.ops import Frame, GeometryFrame
from renderkit.ops.gaussians3d import ProjectedGaussians
from renderkit.ops.medium import Medium
from renderkit.ops.planes import depth_to_normals
from renderkit.primitives.base import Primitive, RenderSettings, Tensors
from renderkit.primitives.schema3d import Object3DSpec, Transform

# The distance past which a square overflows float32.
MAX_DISTANCE = 1e18

# A motion is sampled at its keyframes and at about this many times between them; at fewer if the primitives
# move apart, as each time then has bounds of its own.
_MOTION_SAMPLES, _DEFORMATION_SAMPLES = 256, 24
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2

# An advanced index into the axes `([B,] H, W)`. The empty tuple selects the whole image.
PixelIndex = tuple[Tensor, ...]


class Instance(NamedTuple):
    """One object of an `InstanceBatch`, with its arrays in the batch's coordinates."""

    arrays: Tensors
    spec: Object3DSpec
    scale: float = 1.0
    """The factor from the lengths in `spec` to those coordinates. It is fixed while a transform is fitted."""


class Surface:
    """A rendered surface that has one depth in each pixel."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    def depth_range(self) -> tuple[Tensor, Tensor] | None:
        """The depths of each pixel's first and last fragment, if it can have several."""
        return None

    def layers(self, pixels: PixelIndex) -> list[Frame]:
        """The depth layers at those pixels: their first fragments, their second, and so on, front to back."""
        return [Frame(*(output[pixels] for output in self.frame))]


class Primitive3D(Primitive):
    """A 3D object. Its parameters are in object coordinates, which `to_world` takes to the scene's."""

    IS_VOLUME: ClassVar[bool] = False
    """Whether it is composited with other types through `as_volume`, and not `render_surface`."""
    NEEDS_BLEND_RANGE: ClassVar[bool] = False
    """Whether it reads `RenderSettings.blend_range`."""

    spec: Object3DSpec

    def __init__(self, spec: Object3DSpec, arrays: Mapping[str, Tensor]) -> None:
        super().__init__(spec, arrays)
        self.to_world = self.compute_to_world(spec.transform)

    def compute_to_world(self, transform: Transform) -> Similarity:
        """The object-to-world transform that it would have with this `transform` block."""
        return Similarity.from_trs(transform.translate, transform.rotate, transform.scale, self.spec.up)

    def set_transform(self, transform: Transform) -> None:
        """Sets the object's transform. Batches and scene cameras that were built before are not updated."""
        self.spec = self.spec.model_copy(update={"transform": transform})
        self.to_world = self.compute_to_world(transform)

    def at(self, time: float) -> Self:
        if (posed := super().at(time)) is not self:
            posed.to_world = posed.compute_to_world(posed.spec.transform)
        return posed

    def sample_motion(self) -> Iterator[tuple[Self, list[Similarity]]]:
        """Samples all that the object sweeps: its shapes, each with object-to-world transforms to take."""
        if not (animation := self.animation):
            yield self, [self.to_world]
            return
        deforms = self.spec.ARRAYS[0] in animation.knots
        count = math.ceil((_DEFORMATION_SAMPLES if deforms else _MOTION_SAMPLES) / len(animation.times))
        fractions = (np.arange(count) * _GOLDEN_RATIO + 0.5) % 1  # even steps could all be whole turns
        times = [animation.times[0]]
        for start, end in itertools.pairwise(animation.times):
            times += [*(start + fractions * (end - start)).tolist(), end]
        if deforms:
            yield from ((posed, [posed.to_world]) for posed in map(self.at, times))
            return
        transforms = [self.compute_to_world(animation.spec_at(self.spec, time).transform) for time in times]
        if animation.knots.keys().isdisjoint(self.spec.ARRAYS):
            yield self, transforms
            return
        for index, posed in enumerate(map(self.at, animation.times)):  # each over the segments beside it
            yield posed, transforms[max(index - 1, 0) * (count + 1) : (index + 1) * (count + 1) + 1]

    def transformed_arrays(self, transform: Sim3) -> Tensors:
        """The arrays under a transform. One that it does not change is the parameter itself."""
        arrays = self.arrays()
        for key, array in arrays.items():
            if apply := self.PARAMETERS[key].transform:
                arrays[key] = apply(array, transform)
        return arrays

    def baked_arrays(self, up: Axis = "y") -> Tensors:
        """The arrays with the transform baked in: they look the same with this `up` and no transform."""
        return self.transformed_arrays(Similarity.upright(up).inverse().compose(self.to_world))

    def batch_key(self) -> object:
        """A key such that objects with equal keys are rendered in one call."""
        return self.spec.batch_settings()

    def outlier_kind(self) -> Literal["splats", "scans"] | None:
        """Which kind of outliers it may have, for automatic framing to leave out."""
        return None

    def render(self, settings: RenderSettings) -> Frame:
        return InstanceBatch([self]).render(settings)

    @abstractmethod
    def render_instances(self, instances: Sequence[Instance], settings: RenderSettings) -> Frame:
        """Renders several objects' arrays in one call, with this object's spec."""

    def render_geometry(self, instances: Sequence[Instance], settings: RenderSettings) -> GeometryFrame:
        """Renders as `render_instances` does, with the surface. By default that is the depth map's."""
        assert settings.camera
        frame = self.render_instances(instances, settings)
        return GeometryFrame(*frame, depth_to_normals(frame.depth, settings.camera), frame.depth)

    def render_surface(self, instances: Sequence[Instance], settings: RenderSettings) -> Surface:
        """Renders as `render_instances` does, keeping the fragments between which other objects may lie."""
        return Surface(self.render_instances(instances, settings))

    def as_volume(
        self, instances: Sequence[Instance], settings: RenderSettings
    ) -> ProjectedGaussians | Medium:
        """The instances as a volume, which can be rendered up to any depth."""
        raise NotImplementedError

    @abstractmethod
    def bounding_spheres(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Centres and radii, in object coordinates, of spheres that bound what is visible of these rows."""


class InstanceBatch:
    """Objects that are rendered in one call.

    They are rendered in the largest one's coordinates, which moves the camera instead of its many primitives.
    """

    def __init__(self, models: Sequence[Primitive3D]) -> None:
        self.largest = max(models, key=lambda model: model.count)
        self.to_world = self.largest.to_world.rigid()
        self.members = [(model, self.to_world.inverse().compose(model.to_world)) for model in models]

    def render(self, settings: RenderSettings) -> Frame:
        return self.largest.render_instances(*self.to_local(settings))

    def render_geometry(self, settings: RenderSettings) -> GeometryFrame:
        return self.largest.render_geometry(*self.to_local(settings))

    def to_local(self, settings: RenderSettings) -> tuple[list[Instance], RenderSettings]:
        """The instances and the render settings, in the largest object's coordinates."""
        assert settings.camera
        viewmat = settings.camera.viewmat
        if not self.to_world.is_identity:
            viewmat = matmul_exact(
                viewmat, device_constant(Similarity.matrix, self.to_world, viewmat.device, torch.float64)
            )
        camera = settings.camera._replace(viewmat=viewmat.float(), K=settings.camera.K.float())
        settings = replace(settings, camera=camera, to_world=self.to_world)
        instances = []
        for model, to_batch in self.members:
            override = settings.transform_overrides.get(model)
            transform = to_batch if override is None else override.then(self.to_world.inverse())
            instances.append(Instance(model.transformed_arrays(transform), model.spec, to_batch.scale))
        return instances, settings


def concat_arrays(objects: Sequence[Tensors], keys: Iterable[str]) -> list[Tensor]:
    """Concatenates these arrays across objects. Grey is expanded to RGB only if another object has colour."""
    if len(objects) == 1:
        return [objects[0][key] for key in keys]

    def concat(arrays: list[Tensor]) -> Tensor:
        row = max(array.shape[1:] for array in arrays)
        return torch.cat([array.expand(-1, *row) for array in arrays])

    return [concat([arrays[key] for arrays in objects]) for key in keys]


def random_poses(rng: np.random.RandomState, count: int) -> tuple[Float64Array, Float64Array]:
    """Positions `(N, 3)` that are uniform in the unit ball, and uniform unit quaternions `(N, 4)`."""
    directions, quats = (rng.normal(size=(count, length)) for length in (3, 4))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    positions = directions * np.cbrt(rng.uniform(0, 1, (count, 1)))
    return positions, quats / np.linalg.norm(quats, axis=1, keepdims=True)
