"""Training 3D Gaussians as a Markov chain (Kheradmand et al., 2024), with a native step.

The loss pays for opacity and size, so Gaussians that are of no use fade. Those wander, and at each growth
become copies of others. The paper picks those by opacity; here the pull on their places counts too.
"""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from renderkit import ops
from renderkit.geometry.sim3 import Similarity
from renderkit.io.splats import write_splats
from renderkit.io.splats.data import sh_rest_count
from renderkit.ops.camera import CAMERA_MODELS
from renderkit.ops.capacity import IntersectionCapacity
from renderkit.ops.gaussians3d import DEFAULT_FAR
from renderkit.ops.native import kernels, launch_context, to_dlpack, workspace
from renderkit.primitives.base import Tensors
from renderkit.primitives.base3d import Primitive3D
from renderkit.primitives.gaussians3d.export import as_splats
from renderkit.primitives.gaussians3d.model import Gaussians3D
from renderkit.primitives.gaussians3d.schema import Gaussians3DSpec
from renderkit.primitives.training import (
    FAINTEST,
    MOST_OPAQUE,
    NEAR,
    BaseTraining,
    Pace,
    Rows,
    Seeds,
    draw_donors,
)

_FIRST_OPACITY, _FIRST_SIGMA = 0.3, 0.7
_PLACE_RATE, _WANDERING = 4e-4, 2e5
# The share of the fit after which each further degree of the harmonics is drawn.
_DEGREE_SHARE = 1 / 30
# More heirs than this take the size that this many would.
_MOST_HEIRS = 51


class Training(BaseTraining):
    FIRST_SHARE = 0.03
    HAS_HARMONICS = FUSED = True
    PACES: ClassVar[Mapping[str, Pace]] = {
        "means": Pace(_PLACE_RATE, fall=0.01),
        "quats": Pace(3e-3, fall=0.2),
        "scales": Pace(1e-2, fall=0.2, limits=(1e-7, 100), penalty=0.01),
        "opacities": Pace(5e-2, limits=(1e-6, MOST_OPAQUE), penalty=0.01),
        "colors": Pace(2e-3, fall=0.1),
        "harmonics": Pace(2.5e-4, fall=0.3),
    }

    spec: Gaussians3DSpec
    model: Gaussians3D

    @functools.cached_property
    def room(self) -> IntersectionCapacity:
        return IntersectionCapacity(self.model.means.device, "lower --count or --max-side")

    def first(self, seeds: Seeds, generator: torch.Generator) -> Tensors:
        count, new = len(seeds.positions), seeds.positions.new_empty
        return {
            "means": seeds.positions,
            "quats": torch.nn.functional.normalize(new(count, 4).normal_(generator=generator)),
            "scales": _FIRST_SIGMA * seeds.spacings()[:, None].expand(-1, 3),
            "opacities": new(count).fill_(_FIRST_OPACITY),
            "colors": seeds.colors,
            "harmonics": new(count, sh_rest_count(self.budget.degree), 3).zero_(),
        }

    def grow(self, count: int, strains: Tensor, generator: torch.Generator) -> Rows:
        opacities = self.model.opacities
        weights = opacities * (strains * self.model.scales.amax(1)).sqrt()
        kept, split, heirs = draw_donors(weights, opacities > FAINTEST, count, generator)
        added = {name: array[split] for name, array in self.model.arrays().items()}
        added["opacities"], shrinking = shared_out(added["opacities"], heirs)
        added["scales"] *= shrinking[:, None]
        return Rows(kept, added)

    def attach(self, model: Primitive3D, gradients: Tensors, skip: Tensor, position: float) -> None:
        super().attach(model, gradients, skip, position)
        self._degree = min(int(position / _DEGREE_SHARE), self.budget.degree)
        self._workspace = workspace(0, skip.device)
        values, arrays = model.arrays(), Gaussians3DSpec.ARRAYS
        self._native = kernels.gaussians3d.TrainStep(
            launch_context(skip.device), [to_dlpack(values[name].detach()) for name in arrays],
            [to_dlpack(gradients[name]) for name in arrays], to_dlpack(self.room.max_intersections),
            to_dlpack(skip), self.spec.antialiased, NEAR, DEFAULT_FAR, self.spec.blur,
        )  # fmt: skip

    def detach(self) -> None:
        del self._native, self._workspace
        super().detach()

    def drawn_arrays(self) -> Tensors:
        arrays = self.model.arrays()
        arrays["harmonics"] = arrays["harmonics"][:, : sh_rest_count(self._degree)]
        return arrays

    def differentiate(self, photo: Any, camera: ops.Camera, descent: Any) -> None:
        device, capacity = self._workspace.device, self.room.capacity
        needed = self._native.workspace_bytes(launch_context(device), camera.width, camera.height, capacity)
        if len(self._workspace) < needed:
            self._workspace = workspace(needed, device)
        self._native.forward_backward(
            photo, to_dlpack(camera.viewmat), to_dlpack(camera.K), CAMERA_MODELS.index(camera.model),
            self._degree, to_dlpack(self._workspace), capacity, descent,
        )  # fmt: skip

    def make_room(self) -> None:
        self.room.check_and_grow()

    def settle(self, place: Any, seed: int, pace: float) -> None:
        self._native.inject_noise(place, seed, _WANDERING * _PLACE_RATE * pace)

    @torch.no_grad()
    def export(self, path: Path, to_capture: Similarity) -> None:
        write_splats(path, as_splats([self.model.transformed_arrays(to_capture)], self.spec))


def shared_out(opacities: Tensor, heirs: Tensor) -> tuple[Tensor, Tensor]:
    """The opacity, and the factor on the scales, with which that many copies draw what one Gaussian did.

    The copies' alpha, 1 - (1 - o g)ⁿ for the falloff g, is to be the same at the centre, and to have the same
    integral along a line through it. In the binomial series, gᵏ has 1 / √k of the integral of g.
    """
    heirs, whole = heirs.clamp(max=_MOST_HEIRS), opacities.double()
    each = 1 - (1 - whole) ** (1 / heirs.double())
    powers = torch.arange(1, _MOST_HEIRS + 1, device=heirs.device)
    integral = (_series(heirs.device)[heirs] * each[:, None] ** powers).sum(1)
    return each.clamp(FAINTEST, MOST_OPAQUE).float(), (whole / integral).float()


@functools.cache
def _series(device: torch.device) -> Tensor:
    terms = [
        [math.comb(n, k) * (-1) ** (k + 1) / math.sqrt(k) for k in range(1, _MOST_HEIRS + 1)]
        for n in range(_MOST_HEIRS + 1)
    ]
    return torch.tensor(terms, dtype=torch.float64, device=device)
