"""What the models of all types in space share, and drawing several of them in one call."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from renderkit.ops import Frame
from renderkit.primitives.base import Primitive, View
from renderkit.primitives.goal import Goal
from renderkit.primitives.similarity import Doubles, Similarity
from renderkit.primitives.spatial_schema import Axis, SpatialSpec

Tensors = dict[str, Tensor]

# The distance past which squares leave float32.
FURTHEST = 1e18
_CACHED_CONSTANTS = 4096


class SpatialPrimitive(Primitive):
    """An object in space. Its parameters are in its own coordinates, which `stance` takes to the scene's."""

    IS_VOLUME: ClassVar[bool] = False
    """Whether it heeds `View.limit`, so that surfaces can lie inside it."""
    NEEDS_BLEND_RANGE: ClassVar[bool] = False
    """Whether it reads `View.blend_range`."""

    spec: SpatialSpec

    # Set by a fit that grows the object.
    own_rates: Mapping[str, float | Tensor] = MappingProxyType({})
    own_limits: Mapping[str, tuple[float, float]] = MappingProxyType({})

    def __init__(self, spec: SpatialSpec, arrays: Mapping[str, Tensor]) -> None:
        super().__init__(spec, arrays)
        self.stance = Similarity.of(spec.up, spec.transform)

    def baked_arrays(self, up: Axis = "y") -> Tensors:
        """The arrays of an object that looks the same with this `up` and no transform."""
        return self.moved_arrays(Similarity.upright(up).inverse().after(self.stance))

    def draw_key(self) -> object:
        """Objects that agree in it are drawn in one call."""
        return self.spec.draw_settings()

    def strays(self) -> Literal["splats", "scans"] | None:
        """Which kind of outlying items it may have, for framing to leave out."""
        return None

    def render(self, view: View) -> Frame:
        return Batch([self]).render(view)

    def rates(self, goal: Goal) -> dict[str, float | Tensor]:
        rates: dict[str, float | Tensor] = {name: field.rate for name, field in self.PARAMETERS.items()}
        rates.update(self.own_rates)
        places = self.spec.ARRAYS[0]
        rates[places] = rates[places] * self.strides(goal)
        if hasattr(self, "colors"):
            # Under highlights far above the rest, a colour moves in step with its own size.
            brightest = self.get_parameter("colors").detach().amax(1, keepdim=True)
            rates["colors"] *= brightest.clamp_(goal.level * goal.peak, goal.peak)
        return rates

    def limits(self, key: str, goal: Goal) -> tuple[float, float] | None:
        return self.own_limits.get(key)

    @abstractmethod
    def strides(self, goal: Goal) -> Tensor:
        """`(N, 1)`: each item's size in its own coordinates, which is the unit of its place's rate."""

    @abstractmethod
    def moved_arrays(self, by: Similarity) -> Tensors:
        """An array that the move does not change is the parameter itself."""

    @abstractmethod
    def draw(self, parts: Sequence[Tensors], view: View) -> Frame:
        """Draws several objects' arrays as one, with this object's settings."""

    @abstractmethod
    def balls(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Centres and radii, in the object's own coordinates, that hold what can be seen of these rows."""


class Batch:
    """Objects that are drawn in one call, in the frame of the largest: the camera moves in its stead."""

    def __init__(self, models: Sequence[SpatialPrimitive]) -> None:
        self.largest = max(models, key=lambda model: model.count)
        self.frame = self.largest.stance.rigid()
        self.members = [(model, self.frame.inverse().after(model.stance)) for model in models]

    def render(self, view: View) -> Frame:
        assert view.camera
        viewmat = view.camera.viewmat
        if not self.frame.is_identity:
            viewmat = _product(
                viewmat, constant(Similarity.matrix, self.frame, viewmat.device, torch.float64)
            )
        camera = view.camera._replace(viewmat=viewmat.float(), K=view.camera.K.float())
        view = replace(view, camera=camera, frame=self.frame)
        return self.largest.draw([model.moved_arrays(by) for model, by in self.members], view)


@functools.lru_cache(_CACHED_CONSTANTS)
@torch.inference_mode(False)
def constant(
    make: Callable[[Any], Doubles], of: Hashable, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """`make(of)`, kept on the device so that no frame waits for its upload."""
    return torch.tensor(make(of), dtype=dtype, device=device)


def moved_points(points: Tensor, by: Similarity) -> Tensor:
    if not by.turns and not any(by.shift):
        return scaled(points, by)
    matrix = constant(Similarity.matrix, by, points.device, points.dtype)
    return _product(points, matrix[:3, :3].T) + matrix[:3, 3]


def scaled(lengths: Tensor, by: Similarity) -> Tensor:
    return lengths if by.scale == 1 else lengths * by.scale


def turned_quats(quats: Tensor, by: Similarity) -> Tensor:
    if not by.turns:
        return quats
    return _product(quats, constant(Similarity.quat_product, by, quats.device, quats.dtype).T)


def rotation_matrices(quats: Tensor) -> Tensor:
    """`(N, 3, 3)`, from quaternions of any length. A rotation is linear in the products of their parts."""
    unit = torch.nn.functional.normalize(quats, dim=1)
    terms = constant(_rotation_terms, None, quats.device, quats.dtype)
    return _product((unit[:, :, None] * unit[:, None]).flatten(1), terms).reshape(-1, 3, 3)


def _rotation_terms(_: None) -> Doubles:
    """R = (w² - v·v) I + 2 v vᵀ + 2 w [v]ₓ, as the factor of each product of two parts."""
    eye, terms = np.eye(3), np.zeros((4, 4, 3, 3))
    terms[0, 0] = eye
    terms[0, 1:] = 2 * np.cross(eye[None], eye[:, None])
    terms[1:, 1:] = 2 * np.einsum("im,jn->ijmn", eye, eye) - np.einsum("ij,mn->ijmn", eye, eye)
    return terms.reshape(16, 9)


def strewn_in_ball(draw: np.random.RandomState, count: int) -> tuple[Doubles, Doubles]:
    """Places that fill the ball of radius 1, and quaternions."""
    directions, quats = (draw.normal(size=(count, length)) for length in (3, 4))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    places = directions * np.cbrt(draw.uniform(0, 1, (count, 1)))
    return places, quats / np.linalg.norm(quats, axis=1, keepdims=True)


def _product(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix`, which autocast and TF32 would round to three digits."""
    return (rows[..., None] * matrix).sum(-2)
