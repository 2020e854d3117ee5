"""Volumetric primitives as a module."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from renderkit.errors import InputError
from renderkit.io.tensors import Arrays
from renderkit.limits import check_voxels
from renderkit.ops import Frame
from renderkit.ops.mvp import LARGEST, SMALLEST, draw
from renderkit.primitives.base import Limits, Tensors, View
from renderkit.primitives.fields import ObjectSpec, check_rows
from renderkit.primitives.goal import Goal
from renderkit.primitives.motion import Motion, Move, moved_points, rotation_matrices, scaled, turned_quats
from renderkit.primitives.mvp.schema import Spec
from renderkit.primitives.mvp.shapes import named_templates
from renderkit.primitives.parameter import LogSpace, Parameter, UnitSpace
from renderkit.primitives.spatial import FURTHEST, Part, SpatialPrimitive, joined, strewn_in_ball

# Named templates have this resolution, or less if they would pass this many voxels in all.
_RESOLUTION, _LEAST_RESOLUTION, _VOXEL_BUDGET = 48, 4, 2**24
# The default step is half a voxel, as if a box had at least this many. But no box takes more steps than these
# across its shortest side, or along its longest.
_LEAST_CELLS, _USUAL_MOST_ACROSS, _USUAL_MOST_ALONG = 8, 2**10, 2**16
_MOST_STEPS = 2**20
# Objects that are drawn together share the finest of their steps, down to this share of the coarsest.
_FINEST_SHARE = 1 / 16
# For framing, boxes are cut into about this many parts in all, and those are left out that are so thin
# that a whole box of the same would be under this opacity.
_PARTS, _MOST_PARTS_A_SIDE = 20_000, 12
_FAINTEST = 1e-3


class Model(SpatialPrimitive):
    PARAMETERS: ClassVar[Mapping[str, Parameter]] = {
        "positions": Parameter(((3,),), rate=0.02, moved=moved_points),  # in half-sizes
        "quats": Parameter(((4,),), rate=0.01, space=UnitSpace(), moved=turned_quats),
        "scales": Parameter(((3,),), rate=0.01, space=LogSpace(), moved=scaled),
        "colors": Parameter(((3,), (1,)), rate=0.02),
        "densities": Parameter(((),), rate=0.02, space=LogSpace(takes_zero=True)),
        # Its densities' rate is over the box's half-size.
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
        grids = [array.shape[1:4] for key, array in self.arrays().items() if key in ("template", "warp")]
        return super().draw_key(), grids

    def moved_arrays(self, by: Move) -> Tensors:
        """Densities are by length, so enlarging lowers them."""
        arrays = super().moved_arrays(by)
        if isinstance(by, Motion) or by.scale != 1:
            factor = by.factor.float() if isinstance(by, Motion) else by.scale
            arrays["densities"] = arrays.get("densities", self.scales.new_ones(self.count)) / factor
        return arrays

    def draw(self, parts: Sequence[Part], view: View) -> Frame:
        steps, objects = [*map(_step, parts)], [_op_arrays(part.arrays) for part in parts]
        positions, rotations, inverse_scales, template, *warp = joined(objects, objects[0])
        boxes = positions, rotations, inverse_scales, template, warp[0] if warp else None
        frame = draw(
            boxes, view.camera, max(min(steps), _FINEST_SHARE * max(steps)),
            self.spec.fade_scale, self.spec.fade_exponent,
            near=view.near, far=view.far, limit=view.limit,
        )  # fmt: skip
        grey = all(_is_grey(part.arrays) for part in parts)
        return frame._replace(color=frame.color[..., :1]) if grey else frame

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
        centres = positions[boxes] + (rotation_matrices(self.quats[rows])[boxes] * local[:, None]).sum(2)
        radii = scales[boxes].norm(dim=1) / side
        seen = centres.abs().amax(1) + radii < FURTHEST
        return centres[seen], radii[seen]

    def strides(self, goal: Goal) -> Tensor:
        return self.scales.detach().amin(1, keepdim=True)

    def rate_units(self, goal: Goal) -> Tensors:
        strides = self.strides(goal)
        # A flat box's corners move by no more than a small share of its thickness.
        flatness = strides / self.scales.detach()
        of_colors = strides.new_full((self.count, self.template.shape[-1] - 1), goal.peak)
        return super().rate_units(goal) | {
            "quats": flatness.amin(1, keepdim=True),
            "scales": flatness,
            "template": torch.cat([of_colors, 1 / strides], 1)[:, None, None, None],
        }

    def limits(self, goal: Goal) -> Limits:
        return {"template": (0.0, math.inf)}


def _named_templates(spec: Spec, scales: Tensor) -> Tensor:
    shapes, count = spec.shapes or ["ball"], len(scales)
    check_rows({"template": len(shapes)}, count, spec.file or "positions")
    affordable = int((_VOXEL_BUDGET / max(count, 1)) ** (1 / 3))
    resolution = spec.resolution or max(min(_RESOLUTION, affordable), _LEAST_RESOLUTION)
    check_voxels(count * resolution**3, "template")
    return torch.from_numpy(named_templates(shapes, scales.numpy(), resolution, spec.seed, spec.shadow))


def _step(part: Part) -> float:
    assert isinstance(part.spec, Spec) and part.spec.step
    if not SMALLEST <= (step := part.spec.step * part.scale) <= LARGEST:
        raise InputError(
            f"an mvp object's `step` is {step:g} once scaled, outside {SMALLEST:g} to {LARGEST:g}"
        )
    return step


def _is_grey(arrays: Tensors) -> bool:
    return arrays["template"].shape[-1] == 2 and ("colors" not in arrays or arrays["colors"].shape[1] == 1)


def _op_arrays(arrays: Tensors) -> Tensors:
    """In the op's order, in RGB, and with the factors applied."""
    template = arrays["template"]
    if template.shape[-1] == 2:
        grey, density = template.unbind(-1)
        template = torch.stack([grey, grey, grey, density], -1)
    if arrays.keys() & {"colors", "densities"}:
        ones = template.new_ones(len(template), 1)
        factors = [arrays.get("colors", ones).expand(-1, 3), arrays.get("densities", ones).view(-1, 1)]
        template = template * torch.cat(factors, 1)[:, None, None, None]
    boxes = {
        "positions": arrays["positions"],
        "rotations": rotation_matrices(arrays["quats"]),
        "inverse_scales": 1 / arrays["scales"],
        "template": template,
    }
    return boxes | {"warp": arrays["warp"]} if "warp" in arrays else boxes
