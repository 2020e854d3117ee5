"""The `nn.Module` of a mixture of volumetric primitives."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from renderkit.errors import InputError
from renderkit.geometry.rotations import quat_to_rotmat
from renderkit.geometry.transforms import (
    DifferentiableSim3,
    Sim3,
    rotate_quats,
    scale_lengths,
    transform_points,
)
from renderkit.io.tensors import Arrays
from renderkit.limits import check_voxels
from renderkit.ops import Frame
from renderkit.ops.marching import MAX_STRIDE
from renderkit.ops.medium import Layout, Medium
from renderkit.ops.mvp import LARGEST, SMALLEST
from renderkit.primitives.base import Limits, Tensors, View
from renderkit.primitives.fields import ObjectSpec, check_rows
from renderkit.primitives.goal import Goal
from renderkit.primitives.mvp.schema import Spec
from renderkit.primitives.mvp.shapes import named_templates
from renderkit.primitives.parameter import LogSpace, Parameter, UnitSpace
from renderkit.primitives.spatial import FURTHEST, Part, SpatialPrimitive, joined, strewn_in_ball

# Named templates have this resolution, or down to this one if a scene's would pass this many voxels in all.
_RESOLUTION, _LEAST_RESOLUTION, _VOXEL_BUDGET = 48, 4, 2**24
# The default step is half a voxel, as if a box had at least this many. But no box takes more steps than these
# across its shortest side, or along its longest.
_LEAST_CELLS, _USUAL_MOST_ACROSS, _USUAL_MOST_ALONG = 8, 2**10, 2**16
_MOST_STEPS = 2**20
# Objects that are marched together share the finest of their steps, down to this fraction of the coarsest.
# An object with a still finer step gets that one halved, until it is at most this many times its own.
_FINEST_SHARE, _MAX_UNDERSAMPLING = 1 / 16, 2
# For automatic framing, boxes are subdivided into about this many cells in all. A cell is left out if a whole
# box of its density would be under this opacity.
_PARTS, _MOST_PARTS_A_SIDE = 20_000, 12
_FAINTEST = 1e-3


class Model(SpatialPrimitive):
    """Oriented boxes, each with a voxel grid of colour and density (its template) and an optional warp."""

    PARAMETERS: ClassVar[Mapping[str, Parameter]] = {
        "positions": Parameter(((3,),), rate=0.02, moved=transform_points),  # in half-sizes
        "quats": Parameter(((4,),), rate=0.01, space=UnitSpace(), moved=rotate_quats),
        "scales": Parameter(((3,),), rate=0.01, space=LogSpace(), moved=scale_lengths),
        "colors": Parameter(((3,), (1,)), rate=0.02),
        "densities": Parameter(((),), rate=0.02, space=LogSpace(takes_zero=True)),
        # The learning rate of its density channel is divided by the box's half-size.
        "template": Parameter((("Z", "Y", "X", 4), ("Z", "Y", "X", 2)), rate=0.01),
        "warp": Parameter((("Z", "Y", "X", 3),), rate=0.002),
    }
    IS_VOLUME: ClassVar[bool] = True

    spec: Spec
    positions: Tensor
    quats: Tensor
    scales: Tensor
    template: Tensor

    @classmethod
    def generate(cls, spec: ObjectSpec, draw: np.random.RandomState, count: int) -> Arrays:
        positions, quats = strewn_in_ball(draw, count)
        return {
            "positions": positions,
            "quats": quats,
            "scales": 0.6 / np.cbrt(count) * draw.lognormal(0, 0.25, (count, 3)),
            "colors": draw.uniform(0, 1, (count, 3)),
        }

    @classmethod
    def resolve_defaults(cls, specs: Sequence[ObjectSpec], stored: Sequence[Arrays]) -> Sequence[ObjectSpec]:
        """Divides the named templates' voxel budget evenly among objects; what one leaves, others get."""
        counts = {index: _boxes_to_resolve(spec, stored[index]) for index, spec in enumerate(specs)}
        waiting = Counter(filter(None, counts.values()))
        budget, resolutions = _VOXEL_BUDGET, {}
        for count in sorted(waiting):
            resolutions[count] = _affordable_resolution(budget / waiting.total(), count)
            budget = max(budget - waiting.pop(count) * count * resolutions[count] ** 3, 0)
        return [
            spec.model_copy(update={"resolution": resolutions[count]}) if (count := counts[index]) else spec
            for index, spec in enumerate(specs)
        ]

    @classmethod
    def prepared(cls, spec: ObjectSpec, values: dict[str, Any]) -> tuple[ObjectSpec, dict[str, Any]]:
        for key in ("template", "warp"):
            if len(shape := np.shape(values.get(key, ()))) == 5:
                check_voxels(len(np.atleast_1d(values["positions"])) * math.prod(shape[1:4]), key)
        return spec, values

    @classmethod
    def completed(cls, spec: ObjectSpec, arrays: Tensors) -> Self:
        assert isinstance(spec, Spec)
        scales, derived = arrays["scales"], {}
        if "template" not in arrays:
            if spec.file and not spec.shapes:
                raise ValueError(f"{spec.file} holds no template; name one, as in `template: ball`")
            plain = {"colors": torch.ones(len(scales), 1), "densities": torch.ones(len(scales))}
            arrays = plain | arrays | {"template": _named_templates(spec, scales)}
            if "fade_scale" not in spec.model_fields_set:
                derived["fade_scale"] = 0.0
        scales = scales if len(scales) else torch.ones(1, 3)
        longest = 2 * scales.max().item()
        if spec.step is None:
            cells = (torch.tensor(arrays["template"].shape[1:4]).flip(0) - 1).clamp(min=_LEAST_CELLS)
            finest, thickest = (scales / cells).min().item(), 2 * scales.amin(1).max().item()
            derived["step"] = max(finest, thickest / _USUAL_MOST_ACROSS, longest / _USUAL_MOST_ALONG)
        elif longest / spec.step > _MOST_STEPS:
            raise ValueError(
                f"`step` is {spec.step:g}, and a box {longest:g} long may take {_MOST_STEPS:,} steps at most"
            )
        return cls(spec.model_copy(update=derived), arrays)

    def draw_key(self) -> object:
        return self.spec.type

    def moved_arrays(self, by: Sim3) -> Tensors:
        """The arrays under a transform. Density is per unit length, so it is divided by the scale."""
        arrays = super().moved_arrays(by)
        if isinstance(by, DifferentiableSim3) or by.scale != 1:
            factor = by.scale.float() if isinstance(by, DifferentiableSim3) else by.scale
            arrays["densities"] = arrays.get("densities", self.scales.new_ones(self.count)) / factor
        return arrays

    def draw(self, parts: Sequence[Part], view: View) -> Frame:
        return self.volume(parts, view).march()

    def volume(self, parts: Sequence[Part], view: View) -> Medium:
        assert view.camera
        grey = all(_is_grey(part.arrays) for part in parts)
        parts = [part for part in parts if len(part.arrays["positions"])] or parts[:1]
        step, strides = _shared_step([*map(_step, parts)])
        objects = [part.arrays for part in parts]
        positions, quats, scales = joined(objects, ("positions", "quats", "scales"))
        warps = [arrays["warp"].flatten(0, 3) for arrays in objects if "warp" in arrays]
        return Medium(
            positions, quat_to_rotmat(quats), 1 / scales,
            _concatenated([_rgba_template(arrays).flatten(0, 3) for arrays in objects]),
            _concatenated(warps) if warps else None,
            [*map(_layout, parts, strides)], [len(arrays["positions"]) for arrays in objects],
            step, view.camera, view.near, view.far, grey,
        )  # fmt: skip

    @torch.no_grad()
    def balls(self, rows: slice) -> tuple[Tensor, Tensor]:
        positions, scales, density = self.positions[rows], self.scales[rows], self.template[rows, ..., -1]
        side = min(max(int((_PARTS / max(len(positions), 1)) ** (1 / 3)), 1), _MOST_PARTS_A_SIDE)
        densest = functional.adaptive_max_pool3d(density[:, None], side)[:, 0]
        if hasattr(self, "densities"):
            densest *= self.get_parameter("densities")[rows, None, None, None]
        filled = densest * scales.norm(dim=1)[:, None, None, None] > _FAINTEST
        if hasattr(self, "warp"):
            filled |= filled.flatten(1).any(1)[:, None, None, None]
        boxes, *cells = filled.nonzero().T
        local = ((torch.stack(cells[::-1], 1) + 0.5) * (2 / side) - 1) * scales[boxes]
        centres = positions[boxes] + (quat_to_rotmat(self.quats[rows])[boxes] * local[:, None]).sum(2)
        radii = scales[boxes].norm(dim=1) / side
        seen = centres.abs().amax(1) + radii < FURTHEST
        return centres[seen], radii[seen]

    def strides(self, goal: Goal) -> Tensor:
        return self.scales.detach().amin(1, keepdim=True)

    def rate_units(self, goal: Goal) -> Tensors:
        strides = self.strides(goal)
        # A flat box's corners move by no more than a small fraction of its thickness.
        flatness = strides / self.scales.detach()
        of_colors = strides.new_full((self.count, self.template.shape[-1] - 1), goal.peak)
        return super().rate_units(goal) | {
            "quats": flatness.amin(1, keepdim=True),
            "scales": flatness,
            "template": torch.cat([of_colors, 1 / strides], 1)[:, None, None, None],
        }

    def limits(self, goal: Goal) -> Limits:
        return {"template": (0.0, math.inf)}


def _boxes_to_resolve(spec: ObjectSpec, stored: Arrays) -> int:
    """How many of the object's boxes get a named template whose resolution is left to choose."""
    assert isinstance(spec, Spec)
    if spec.resolution or not (spec.shapes or (spec.template is None and "template" not in stored)):
        return 0
    return spec.random.count if spec.random else len(np.atleast_1d(stored.get("positions", spec.positions)))


def _affordable_resolution(voxels: float, count: int) -> int:
    """The template resolution at which `count` boxes fit a budget of voxels, within the allowed range."""
    return max(min(_RESOLUTION, int((voxels / max(count, 1)) ** (1 / 3))), _LEAST_RESOLUTION)


def _named_templates(spec: Spec, scales: Tensor) -> Tensor:
    shapes, count = spec.shapes or ["ball"], len(scales)
    check_rows({"template": len(shapes)}, count, spec.file or "positions")
    resolution = spec.resolution or _affordable_resolution(_VOXEL_BUDGET, count)
    check_voxels(count * resolution**3, "template")
    return torch.from_numpy(named_templates(shapes, scales.numpy(), resolution, spec.seed, spec.shadow))


def _step(part: Part) -> float:
    """An instance's ray-marching step, in the batch's coordinates."""
    assert isinstance(part.spec, Spec) and part.spec.step
    if not SMALLEST <= (step := part.spec.step * part.scale) <= LARGEST:
        raise InputError(
            f"an mvp object's `step` is {step:g} once scaled, outside {SMALLEST:g} to {LARGEST:g}"
        )
    return step


def _is_grey(arrays: Tensors) -> bool:
    return arrays["template"].shape[-1] == 2 and ("colors" not in arrays or arrays["colors"].shape[1] == 1)


def _shared_step(steps: Sequence[float]) -> tuple[float, list[int]]:
    """The step of objects that are marched together, and each one's stride in such steps."""
    shared = max(min(steps), _FINEST_SHARE * max(steps))
    halvings = (math.ceil(math.log2(shared / (_MAX_UNDERSAMPLING * step))) for step in steps)
    divisors = [min(2 ** max(count, 0), MAX_STRIDE) for count in halvings]
    return shared / (finest := max(divisors)), [finest // divisor for divisor in divisors]


def _layout(part: Part, stride: int) -> Layout:
    assert isinstance(part.spec, Spec)
    warp = part.arrays["warp"].shape[1:4] if "warp" in part.arrays else (0, 0, 0)
    template = part.arrays["template"].shape[1:4]
    return Layout(tuple(template), tuple(warp), part.spec.fade_scale, part.spec.fade_exponent, stride)


def _concatenated(arrays: list[Tensor]) -> Tensor:
    return torch.cat(arrays) if len(arrays) > 1 else arrays[0]


def _rgba_template(arrays: Tensors) -> Tensor:
    """The template as RGB and density, multiplied by `colors` and `densities`."""
    template = arrays["template"]
    if template.shape[-1] == 2:
        grey, density = template.unbind(-1)
        template = torch.stack([grey, grey, grey, density], -1)
    if arrays.keys() & {"colors", "densities"}:
        ones = template.new_ones(len(template), 1)
        factors = [arrays.get("colors", ones).expand(-1, 3), arrays.get("densities", ones).view(-1, 1)]
        template = template * torch.cat(factors, 1)[:, None, None, None]
    return template
