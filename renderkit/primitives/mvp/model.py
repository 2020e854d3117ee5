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
from renderkit.ops.medium import BoxLayout, Medium
from renderkit.ops.mvp import MAX_MAGNITUDE, MIN_MAGNITUDE
from renderkit.ops.raymarch import MAX_STRIDE
from renderkit.primitives.base import RenderSettings, Tensors
from renderkit.primitives.base3d import MAX_DISTANCE, Instance, Primitive3D, concat_arrays, random_poses
from renderkit.primitives.fields import ObjectSpec, check_rows
from renderkit.primitives.mvp.schema import VolumetricPrimitivesSpec
from renderkit.primitives.mvp.templates import procedural_templates
from renderkit.primitives.parameter import ExpActivation, NormalizeActivation, ParamSpec

# Named templates have this resolution, or down to this one if a scene's would pass this many voxels in all.
_DEFAULT_RESOLUTION, _MIN_RESOLUTION, _VOXEL_BUDGET = 48, 4, 2**24
# The default step is half a voxel, as if a box had at least this many. But no box takes more steps than these
# across its shortest side, or along its longest.
_MIN_CELLS, _DEFAULT_MAX_STEPS_ACROSS, _DEFAULT_MAX_STEPS_ALONG = 8, 2**10, 2**16
_MAX_STEPS = 2**20
# Objects that are marched together share the finest of their steps, down to this fraction of the coarsest.
# An object with a still finer step gets that one halved, until it is at most this many times its own.
_MIN_STEP_FRACTION, _MAX_UNDERSAMPLING = 1 / 16, 2
# For automatic framing, boxes are subdivided into about this many cells in all. A cell is left out if a whole
# box of its density would be under this opacity.
_FRAMING_CELLS, _MAX_CELLS_PER_SIDE = 20_000, 12
_MIN_OPACITY = 1e-3


class VolumetricPrimitives(Primitive3D):
    """Oriented boxes, each with a voxel grid of colour and density (its template) and an optional warp."""

    PARAMETERS: ClassVar[Mapping[str, ParamSpec]] = {
        "positions": ParamSpec(((3,),), transform=transform_points),
        "quats": ParamSpec(((4,),), activation=NormalizeActivation(), transform=rotate_quats),
        "scales": ParamSpec(((3,),), activation=ExpActivation(), transform=scale_lengths),
        "colors": ParamSpec(((3,), (1,))),
        "densities": ParamSpec(((),), activation=ExpActivation(allow_zero=True)),
        "template": ParamSpec((("Z", "Y", "X", 4), ("Z", "Y", "X", 2))),
        "warp": ParamSpec((("Z", "Y", "X", 3),)),
    }
    IS_VOLUME: ClassVar[bool] = True

    spec: VolumetricPrimitivesSpec
    positions: Tensor
    quats: Tensor
    scales: Tensor
    template: Tensor

    @classmethod
    def random_arrays(cls, spec: ObjectSpec, rng: np.random.RandomState, count: int) -> Arrays:
        positions, quats = random_poses(rng, count)
        return {
            "positions": positions,
            "quats": quats,
            "scales": 0.6 / np.cbrt(count) * rng.lognormal(0, 0.25, (count, 3)),
            "colors": rng.uniform(0, 1, (count, 3)),
        }

    @classmethod
    def resolve_defaults(cls, specs: Sequence[ObjectSpec], stored: Sequence[Arrays]) -> Sequence[ObjectSpec]:
        """Divides the named templates' voxel budget evenly among objects; what one leaves, others get."""
        counts = {index: _boxes_to_resolve(spec, stored[index]) for index, spec in enumerate(specs)}
        pending = Counter(filter(None, counts.values()))
        budget, resolutions = _VOXEL_BUDGET, {}
        for count in sorted(pending):
            resolutions[count] = _affordable_resolution(budget / pending.total(), count)
            budget = max(budget - pending.pop(count) * count * resolutions[count] ** 3, 0)
        return [
            spec.model_copy(update={"resolution": resolutions[count]}) if (count := counts[index]) else spec
            for index, spec in enumerate(specs)
        ]

    @classmethod
    def preprocess(cls, spec: ObjectSpec, values: dict[str, Any]) -> tuple[ObjectSpec, dict[str, Any]]:
        for key in ("template", "warp"):
            if len(shape := np.shape(values.get(key, ()))) == 5:
                check_voxels(len(np.atleast_1d(values["positions"])) * math.prod(shape[1:4]), key)
        return spec, values

    @classmethod
    def from_arrays(cls, spec: ObjectSpec, arrays: Tensors) -> Self:
        assert isinstance(spec, VolumetricPrimitivesSpec)
        scales, derived = arrays["scales"], {}
        defaults = {"colors": torch.ones(len(scales), 1), "densities": torch.ones(len(scales))}
        arrays = {key: ones for key, ones in defaults.items() if spec.animated_values(key)} | arrays
        if "template" not in arrays:
            if spec.file and not spec.template_names:
                raise ValueError(f"{spec.file} holds no template; name one, as in `template: ball`")
            arrays = defaults | arrays | {"template": _build_templates(spec, scales)}
            if "fade_scale" not in spec.model_fields_set:
                derived["fade_scale"] = 0.0
        # One step serves all the keyframes.
        scales = torch.cat([scales, *map(torch.tensor, spec.animated_values("scales"))])
        scales = scales if len(scales) else torch.ones(1, 3)
        longest = 2 * scales.max().item()
        if spec.step is None:
            cells = (torch.tensor(arrays["template"].shape[1:4]).flip(0) - 1).clamp(min=_MIN_CELLS)
            finest, thickest = (scales / cells).min().item(), 2 * scales.amin(1).max().item()
            derived["step"] = max(
                finest, thickest / _DEFAULT_MAX_STEPS_ACROSS, longest / _DEFAULT_MAX_STEPS_ALONG
            )
        elif longest / spec.step > _MAX_STEPS:
            raise ValueError(
                f"`step` is {spec.step:g}, and a box {longest:g} long may take {_MAX_STEPS:,} steps at most"
            )
        return cls(spec.model_copy(update=derived), arrays)

    def extra_repr(self) -> str:
        grids = (f"{key}={tuple(array.shape[1:])}" for key, array in self.arrays().items() if array.ndim == 5)
        return ", ".join([super().extra_repr(), *grids])

    def batch_key(self) -> object:
        return self.spec.type

    def transformed_arrays(self, transform: Sim3) -> Tensors:
        """The arrays under a transform. Density is per unit length, so it is divided by the scale."""
        arrays = super().transformed_arrays(transform)
        if isinstance(transform, DifferentiableSim3) or transform.scale != 1:
            factor = transform.scale.float() if isinstance(transform, DifferentiableSim3) else transform.scale
            arrays["densities"] = arrays.get("densities", self.scales.new_ones(self.count)) / factor
        return arrays

    def render_instances(self, instances: Sequence[Instance], settings: RenderSettings) -> Frame:
        return self.as_volume(instances, settings).march()

    def as_volume(self, instances: Sequence[Instance], settings: RenderSettings) -> Medium:
        assert settings.camera
        gray = all(_is_gray(instance.arrays) for instance in instances)
        instances = [instance for instance in instances if len(instance.arrays["positions"])] or instances[:1]
        step, strides = _shared_step([*map(_scaled_step, instances)])
        objects = [instance.arrays for instance in instances]
        positions, quats, scales = concat_arrays(objects, ("positions", "quats", "scales"))
        warps = [arrays["warp"].flatten(0, 3) for arrays in objects if "warp" in arrays]
        return Medium(
            positions, quat_to_rotmat(quats), 1 / scales,
            _concat([_rgba_template(arrays).flatten(0, 3) for arrays in objects]),
            _concat(warps) if warps else None,
            [*map(_box_layout, instances, strides)], [len(arrays["positions"]) for arrays in objects],
            step, settings.camera, settings.near, settings.far, gray,
        )  # fmt: skip

    @torch.no_grad()
    def bounding_spheres(self, rows: slice) -> tuple[Tensor, Tensor]:
        positions, scales, density = self.positions[rows], self.scales[rows], self.template[rows, ..., -1]
        side = min(max(int((_FRAMING_CELLS / max(len(positions), 1)) ** (1 / 3)), 1), _MAX_CELLS_PER_SIDE)
        densest = functional.adaptive_max_pool3d(density[:, None], side)[:, 0]
        if hasattr(self, "densities"):
            densest *= self.arrays()["densities"][rows, None, None, None]
        occupied = densest * scales.norm(dim=1)[:, None, None, None] > _MIN_OPACITY
        if hasattr(self, "warp"):
            occupied |= occupied.flatten(1).any(1)[:, None, None, None]
        boxes, *cells = occupied.nonzero().T
        local = ((torch.stack(cells[::-1], 1) + 0.5) * (2 / side) - 1) * scales[boxes]
        centers = positions[boxes] + (quat_to_rotmat(self.quats[rows])[boxes] * local[:, None]).sum(2)
        radii = scales[boxes].norm(dim=1) / side
        visible = centers.abs().amax(1) + radii < MAX_DISTANCE
        return centers[visible], radii[visible]


def _boxes_to_resolve(spec: ObjectSpec, stored: Arrays) -> int:
    """How many of the object's boxes get a named template whose resolution is left to choose."""
    assert isinstance(spec, VolumetricPrimitivesSpec)
    if spec.resolution or not (spec.template_names or (spec.template is None and "template" not in stored)):
        return 0
    return spec.random.count if spec.random else len(np.atleast_1d(stored.get("positions", spec.positions)))


def _affordable_resolution(voxels: float, count: int) -> int:
    """The template resolution at which `count` boxes fit a budget of voxels, within the allowed range."""
    return max(min(_DEFAULT_RESOLUTION, int((voxels / max(count, 1)) ** (1 / 3))), _MIN_RESOLUTION)


def _build_templates(spec: VolumetricPrimitivesSpec, scales: Tensor) -> Tensor:
    names, count = spec.template_names or ["ball"], len(scales)
    check_rows({"template": len(names)}, count, spec.file or "positions")
    resolution = spec.resolution or _affordable_resolution(_VOXEL_BUDGET, count)
    check_voxels(count * resolution**3, "template")
    return torch.from_numpy(procedural_templates(names, scales.numpy(), resolution, spec.seed, spec.shadow))


def _scaled_step(instance: Instance) -> float:
    """An instance's ray-marching step, in the batch's coordinates."""
    assert isinstance(instance.spec, VolumetricPrimitivesSpec) and instance.spec.step
    if not MIN_MAGNITUDE <= (step := instance.spec.step * instance.scale) <= MAX_MAGNITUDE:
        raise InputError(
            f"an mvp object's `step` is {step:g} once scaled, outside {MIN_MAGNITUDE:g} to {MAX_MAGNITUDE:g}"
        )
    return step


def _is_gray(arrays: Tensors) -> bool:
    return arrays["template"].shape[-1] == 2 and ("colors" not in arrays or arrays["colors"].shape[1] == 1)


def _shared_step(steps: Sequence[float]) -> tuple[float, list[int]]:
    """The step of objects that are marched together, and each one's stride in such steps."""
    shared = max(min(steps), _MIN_STEP_FRACTION * max(steps))
    halvings = (math.ceil(math.log2(shared / (_MAX_UNDERSAMPLING * step))) for step in steps)
    divisors = [min(2 ** max(count, 0), MAX_STRIDE) for count in halvings]
    return shared / (finest := max(divisors)), [finest // divisor for divisor in divisors]


def _box_layout(instance: Instance, stride: int) -> BoxLayout:
    assert isinstance(instance.spec, VolumetricPrimitivesSpec)
    warp = instance.arrays["warp"].shape[1:4] if "warp" in instance.arrays else (0, 0, 0)
    template = instance.arrays["template"].shape[1:4]
    return BoxLayout(
        tuple(template), tuple(warp), instance.spec.fade_scale, instance.spec.fade_exponent, stride
    )


def _concat(arrays: list[Tensor]) -> Tensor:
    return torch.cat(arrays) if len(arrays) > 1 else arrays[0]


def _rgba_template(arrays: Tensors) -> Tensor:
    """The template as RGB and density, multiplied by `colors` and `densities`."""
    template = arrays["template"]
    if template.shape[-1] == 2:
        gray, density = template.unbind(-1)
        template = torch.stack([gray, gray, gray, density], -1)
    if arrays.keys() & {"colors", "densities"}:
        ones = template.new_ones(len(template), 1)
        factors = [arrays.get("colors", ones).expand(-1, 3), arrays.get("densities", ones).view(-1, 1)]
        template = template * torch.cat(factors, 1)[:, None, None, None]
    return template
