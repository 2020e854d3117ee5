"""How each op's time and memory grow with its items and pixels, and when the items are spread badly."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.meter import FEW, Meter, Passes, both_passes
from benchmarks.tables import brief, figures, ratios
from renderkit import ops

HEADER = ["case", "size", "ms", "ms / base's", "MiB", "MiB / base's"]

_WIDTH, _HEIGHT = 1280, 720
# The items over a pixel, with a family's whole count.
_COVERAGE = 20
_GIANTS = 10
_NEIGHBOURS = 16


class Case(NamedTuple):
    items: int = 1
    """As a multiple of the base's. They shrink, so that they cover as much."""
    zoom: float = 1
    """Of the picture's sides, and of the items with them."""
    crowd: bool = False
    """All the items lie in 4x4 pixels of one tile, or in one tiny clump."""
    giants: bool = False
    """A few of the items each fill the picture."""


_CASES = {
    "base": Case(),
    "items_x10": Case(items=10),
    "pixels_x10": Case(zoom=math.sqrt(10)),
    "crowd": Case(items=10, crowd=True),
    "giants": Case(giants=True),
    "8k": Case(zoom=6),
}


class Stage:
    """A case's seeded items, made on the device."""

    def __init__(self, case: Case, base_count: int, device: torch.device) -> None:
        self.case, self.device, self._generator = case, device, torch.Generator(device).manual_seed(0)
        self.count = case.items * base_count // (1 if device.type == "cuda" else 10)
        self.width, self.height = round(_WIDTH * case.zoom), round(_HEIGHT * case.zoom)
        area = _COVERAGE * self.width * self.height / max(1, case.items * base_count)
        self.radius = 1.5 if case.crowd else math.sqrt(area / math.pi)

    def uniform(self, *shape: int, low: float = 0, high: float = 1) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self._generator)

    def discs(self) -> tuple[Tensor, Tensor]:
        """Centres and radii, in pixels."""
        size = torch.tensor([self.width, self.height], device=self.device)
        # A crowd lies in the patch of 8x8 pixels whose corner is the picture's middle.
        centres = self.uniform(self.count, 2)
        centres = size / 2 + 2 + 4 * centres if self.case.crowd else size * centres
        radii = self.radius * self.uniform(self.count, low=0.75, high=1.25)
        if self.case.giants:
            centres[:_GIANTS], radii[:_GIANTS] = size / 2, 0.7 * self.width
        return centres, radii

    def balls(self) -> tuple[Tensor, Tensor, ops.Camera]:
        """The positions and radii of those discs at depths from 2 to 4, and the camera."""
        (centres, radii), depths = self.discs(), self.uniform(self.count, 1, low=2, high=4)
        focal = float(self.width)
        lens = torch.tensor(
            [[focal, 0, self.width / 2], [0, focal, self.height / 2], [0, 0, 1]], device=self.device
        )
        positions = torch.cat([(centres - lens[:2, 2]) / focal * depths, depths], 1)
        camera = ops.Camera(torch.eye(4, device=self.device), lens, self.width, self.height)
        return positions, radii * depths[:, 0] / focal, camera

    def half_sizes(self, radii: Tensor) -> Tensor:
        """Along x, y and z. A giant is no deeper than the rest, so that it does not hold the camera."""
        return torch.stack([radii, radii, radii.clamp(max=5 * self.radius / self.width)], 1)

    def cloud(self) -> Tensor:
        """In the unit cube. A clump is so small that float32 makes many of its points equal."""
        return (
            self.uniform(self.count, 3, low=0.4, high=0.400001)
            if self.case.crowd
            else self.uniform(self.count, 3)
        )


def _gaussians2d(stage: Stage) -> Passes:
    means, radii = stage.discs()
    cholesky = torch.stack([radii, torch.zeros_like(radii), radii], 1) / 3
    colors = stage.uniform(stage.count, 3)
    return both_passes(
        [means, cholesky, colors], lambda: ops.gaussians2d(means, cholesky, colors, stage.width, stage.height)
    )


def _gaussians3d(stage: Stage) -> Passes:
    means, radii, camera = stage.balls()
    quats = torch.eye(4, device=stage.device)[0].repeat(stage.count, 1)
    opacities = stage.uniform(stage.count, low=0.1, high=0.9)
    harmonics = stage.uniform(stage.count, 16, 3, low=-0.1, high=0.1)
    inputs = means, quats, stage.half_sizes(radii) / 3, opacities, harmonics
    return both_passes(inputs, lambda: ops.gaussians3d(*inputs, camera, 3)[:2])


def _spheres(stage: Stage) -> Passes:
    positions, radii, camera = stage.balls()
    inputs = positions, radii, stage.uniform(stage.count, 3)
    return both_passes(inputs, lambda: ops.spheres(*inputs, camera, gamma=0.1, far=5).color)


def _points(stage: Stage) -> Passes:
    positions, radii, camera = stage.balls()
    radii, features = radii * stage.width / positions[:, 2], stage.uniform(stage.count, 3)
    return both_passes([positions, features], lambda: ops.points(positions, radii, features, camera).color)


def _mvp(stage: Stage) -> Passes:
    """Boxes of 8³ voxels. A ray takes about four steps in each, and ends after about twenty boxes."""
    positions, radii, camera = stage.balls()
    step = 1.5 * stage.radius / stage.width
    template = stage.uniform(stage.count, 8, 8, 8, 4)
    template[..., 3] *= 0.05 / step
    rotations = torch.eye(3, device=stage.device).repeat(stage.count, 1, 1)
    inputs = positions, rotations, 1 / stage.half_sizes(radii), template
    return both_passes(inputs, lambda: ops.mvp(*inputs, camera, step).color)


def _hashgrid(stage: Stage) -> Passes:
    """16 levels of 2 channels, from a resolution of 16 to one of 2,048."""
    growth, offsets = 2 ** (7 / 15), [0]
    for level in range(16):
        offsets.append(offsets[-1] + min(2**19, (round(16 * growth**level) + 1) ** 3))
    x, table = stage.cloud(), stage.uniform(offsets[-1], 2, low=-1)
    return both_passes([table], lambda: ops.hashgrid(x, table, offsets, growth))


def _knn(stage: Stage) -> Passes:
    return [[partial(ops.knn, stage.cloud(), None, _NEIGHBOURS)]]


def _farthest(stage: Stage) -> Passes:
    return [[partial(ops.farthest_points, stage.cloud(), stage.count // 25)]]


def _group(stage: Stage) -> Passes:
    """32 channels by the cloud's kNN. In a crowd, all the points have the same neighbours."""
    index, features = ops.knn(stage.cloud(), None, _NEIGHBOURS)[0], stage.uniform(stage.count, 32)
    if stage.case.crowd:
        index = index[:1].repeat(stage.count, 1)
    return both_passes([features], lambda: ops.group(features, index))


def _ssim(stage: Stage) -> Passes:
    a, b = (stage.uniform(stage.height, stage.width, 3) for _ in range(2))
    return both_passes([a], lambda: ops.ssim(a, b))


class Family(NamedTuple):
    build: Callable[[Stage], Passes]
    items: int = 100_000
    """The base's items on a GPU; a CPU takes a tenth."""
    has_picture: bool = True

    def applies(self, case: Case) -> bool:
        needs_items, needs_picture = case.items > 1 or case.giants, case.zoom > 1 or case.giants
        return (self.items > 0 or not needs_items) and (self.has_picture or not needs_picture)


_FAMILIES = {
    "gaussians2d": Family(_gaussians2d),
    "gaussians3d": Family(_gaussians3d),
    "spheres": Family(_spheres),
    "points": Family(_points),
    "mvp": Family(_mvp, 10_000),
    "hashgrid": Family(_hashgrid, has_picture=False),
    "knn": Family(_knn, has_picture=False),
    "farthest": Family(_farthest, has_picture=False),
    "group": Family(_group, has_picture=False),
    "ssim": Family(_ssim, 0),
}


@dataclass(frozen=True)
class Row:
    name: str
    size: str
    ms: list[float]
    mib: float
    base_ms: list[float]
    base_mib: float

    def cells(self) -> list[str]:
        times = self.ms, ratios(self.ms, self.base_ms)
        return [f"`{self.name}`", self.size, *map(figures, (*times, [self.mib], [self.mib / self.base_mib]))]


@cache
def _measure(family: Family, case: Case, meter: Meter) -> tuple[str, list[float], float]:
    stage = Stage(case, family.items, meter.device)
    passes = family.build(stage)
    size = [brief(stage.count)] * bool(family.items) + [f"{stage.width}x{stage.height}"] * family.has_picture
    return ", ".join(size), meter.milliseconds(passes, FEW), meter.mib(passes)


def row(name: str, meter: Meter) -> Row:
    family, case = ROWS[name]
    _, base_ms, base_mib = _measure(family, _CASES["base"], meter)
    return Row(name, *_measure(family, case, meter), base_ms, base_mib)


ROWS = {
    f"{family_name}_{case_name}": (family, case)
    for family_name, family in _FAMILIES.items()
    for case_name, case in _CASES.items()
    if family.applies(case)
}
