"""How each op's time and memory grow with primitives and pixels, and under load imbalance."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.measure import FEW_REPEATS, Benchmarker, Passes, make_passes
from benchmarks.tables import Row, format_count, format_figures
from renderkit import ops

_WIDTH, _HEIGHT = 1280, 720
# The primitives that cover a pixel, at an op's count on a GPU.
_COVERAGE = 20
_FULL_SCREEN_COUNT = 10
_NEIGHBORS = 16


class Case(NamedTuple):
    """A variation on the base case."""

    heading: str
    """Its column in the table."""
    count_factor: int = 1
    """The factor on the number of primitives. They shrink, so that they cover as much."""
    image_scale: float = 1
    """The factor on the image's sides, and on the primitives' size in pixels."""
    clustered: bool = False
    """All the primitives lie in 4x4 pixels of one tile, or in one tiny cluster."""
    full_screen: bool = False
    """A few of the primitives each fill the image."""


_CASES = {
    "base": Case("Base"),
    "items_x10": Case("10x primitives", count_factor=10),
    "pixels_x10": Case("10x pixels", image_scale=math.sqrt(10)),
    "crowd": Case("Clustered (10x primitives)", count_factor=10, clustered=True),
    "giants": Case("Full-screen", full_screen=True),
    "8k": Case("8K (36x pixels)", image_scale=6),
}


class InputGenerator:
    """Generates a case's seeded inputs on the device."""

    def __init__(self, case: Case, base_count: int, device: torch.device) -> None:
        self.case, self.device, self._generator = case, device, torch.Generator(device).manual_seed(0)
        self.count = case.count_factor * base_count // (1 if device.type == "cuda" else 10)
        self.width, self.height = round(_WIDTH * case.image_scale), round(_HEIGHT * case.image_scale)
        area = _COVERAGE * self.width * self.height / max(1, case.count_factor * base_count)
        self.radius = 1.5 if case.clustered else math.sqrt(area / math.pi)

    def uniform(self, *shape: int, low: float = 0, high: float = 1) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self._generator)

    def discs(self) -> tuple[Tensor, Tensor]:
        """2D centres and radii, in pixels."""
        size = torch.tensor([self.width, self.height], device=self.device)
        # A cluster lies in the patch of 8x8 pixels whose corner is the image's centre.
        centers = self.uniform(self.count, 2)
        centers = size / 2 + 2 + 4 * centers if self.case.clustered else size * centers
        radii = self.radius * self.uniform(self.count, low=0.75, high=1.25)
        if self.case.full_screen:
            centers[:_FULL_SCREEN_COUNT], radii[:_FULL_SCREEN_COUNT] = size / 2, 0.7 * self.width
        return centers, radii

    def bounding_spheres(self) -> tuple[Tensor, Tensor, ops.Camera]:
        """3D positions and radii that project to `discs`, at depths from 2 to 4, and the camera."""
        (centers, radii), depths = self.discs(), self.uniform(self.count, 1, low=2, high=4)
        focal = float(self.width)
        intrinsics = torch.tensor(
            [[focal, 0, self.width / 2], [0, focal, self.height / 2], [0, 0, 1]], device=self.device
        )
        positions = torch.cat([(centers - intrinsics[:2, 2]) / focal * depths, depths], 1)
        camera = ops.Camera(torch.eye(4, device=self.device), intrinsics, self.width, self.height)
        return positions, radii * depths[:, 0] / focal, camera

    def half_extents(self, radii: Tensor) -> Tensor:
        """Half extents in x, y and z, with z capped so that no full-screen primitive contains the camera."""
        return torch.stack([radii, radii, radii.clamp(max=5 * self.radius / self.width)], 1)

    def cloud(self) -> Tensor:
        """Points in the unit cube. A cluster is so small that float32 makes many of its points equal."""
        return (
            self.uniform(self.count, 3, low=0.4, high=0.400001)
            if self.case.clustered
            else self.uniform(self.count, 3)
        )


def _gaussians2d(source: InputGenerator) -> Passes:
    means, radii = source.discs()
    cholesky = torch.stack([radii, torch.zeros_like(radii), radii], 1) / 3
    colors = source.uniform(source.count, 3)
    return make_passes(
        [means, cholesky, colors],
        lambda: ops.gaussians2d(means, cholesky, colors, source.width, source.height),
    )


def _gaussians3d(source: InputGenerator) -> Passes:
    means, radii, camera = source.bounding_spheres()
    quats = torch.eye(4, device=source.device)[0].repeat(source.count, 1)
    opacities = source.uniform(source.count, low=0.1, high=0.9)
    sh = source.uniform(source.count, 16, 3, low=-0.1, high=0.1)
    inputs = means, quats, source.half_extents(radii) / 3, opacities, sh
    return make_passes(inputs, lambda: ops.gaussians3d(*inputs, camera, 3)[:2])


def _spheres(source: InputGenerator) -> Passes:
    positions, radii, camera = source.bounding_spheres()
    inputs = positions, radii, source.uniform(source.count, 3)
    return make_passes(inputs, lambda: ops.spheres(*inputs, camera, gamma=0.1, far=5).color)


def _points(source: InputGenerator) -> Passes:
    positions, radii, camera = source.bounding_spheres()
    radii, features = radii * source.width / positions[:, 2], source.uniform(source.count, 3)
    return make_passes([positions, features], lambda: ops.points(positions, radii, features, camera).color)


def _mvp(source: InputGenerator) -> Passes:
    """Boxes of 8³ voxels. A ray takes about four steps in each, and ends after about twenty boxes."""
    positions, radii, camera = source.bounding_spheres()
    step = 1.5 * source.radius / source.width
    template = source.uniform(source.count, 8, 8, 8, 4)
    template[..., 3] *= 0.05 / step
    rotations = torch.eye(3, device=source.device).repeat(source.count, 1, 1)
    inputs = positions, rotations, 1 / source.half_extents(radii), template
    return make_passes(inputs, lambda: ops.mvp(*inputs, camera, step).color)


def _hashgrid(source: InputGenerator) -> Passes:
    """16 levels of 2 channels, from a resolution of 16 to one of 2,048."""
    per_level_scale, offsets = 2 ** (7 / 15), [0]
    for level in range(16):
        offsets.append(offsets[-1] + min(2**19, (round(16 * per_level_scale**level) + 1) ** 3))
    x, table = source.cloud(), source.uniform(offsets[-1], 2, low=-1)
    return make_passes([table], lambda: ops.hashgrid(x, table, offsets, per_level_scale))


def _knn(source: InputGenerator) -> Passes:
    return [[partial(ops.knn, source.cloud(), None, _NEIGHBORS)]]


def _farthest(source: InputGenerator) -> Passes:
    return [[partial(ops.farthest_points, source.cloud(), source.count // 25)]]


def _group(source: InputGenerator) -> Passes:
    """Groups 32 channels by the cloud's kNN. In a cluster, all the points have the same neighbours."""
    index, features = ops.knn(source.cloud(), None, _NEIGHBORS)[0], source.uniform(source.count, 32)
    if source.case.clustered:
        index = index[:1].repeat(source.count, 1)
    return make_passes([features], lambda: ops.group(features, index))


def _ssim(source: InputGenerator) -> Passes:
    a, b = (source.uniform(source.height, source.width, 3) for _ in range(2))
    return make_passes([a], lambda: ops.ssim(a, b))


class OpConfig(NamedTuple):
    """An op, and the dimensions along which it can grow."""

    build: Callable[[InputGenerator], Passes]
    base_count: int = 100_000
    """The base case's primitives on a GPU; a CPU takes a tenth."""
    has_image: bool = True

    def applies(self, case: Case) -> bool:
        needs_primitives = case.count_factor > 1 or case.full_screen
        needs_image = case.image_scale > 1 or case.full_screen
        return (self.base_count > 0 or not needs_primitives) and (self.has_image or not needs_image)


_OPS = {
    "gaussians2d": OpConfig(_gaussians2d),
    "gaussians3d": OpConfig(_gaussians3d),
    "spheres": OpConfig(_spheres),
    "points": OpConfig(_points),
    "mvp": OpConfig(_mvp, 10_000),
    "hashgrid": OpConfig(_hashgrid, has_image=False),
    "knn": OpConfig(_knn, has_image=False),
    "farthest": OpConfig(_farthest, has_image=False),
    "group": OpConfig(_group, has_image=False),
    "ssim": OpConfig(_ssim, 0),
}


@dataclass(frozen=True)
class Result:
    """One op's time for each pass and peak memory in one case, beside those of its base case."""

    name: str
    size: str
    ms: list[float]
    mib: float
    base_ms: list[float]
    base_mib: float


WORKLOADS = {
    f"{op}_{case_name}": (op, case)
    for op, config in _OPS.items()
    for case_name, case in _CASES.items()
    if config.applies(case)
}


@cache
def _measure(config: OpConfig, case: Case, bench: Benchmarker) -> tuple[str, list[float], float]:
    source = InputGenerator(case, config.base_count, bench.device)
    passes = config.build(source)
    size = [format_count(source.count)] if config.base_count else []
    if config.has_image:
        size.append(f"{source.width}x{source.height}")
    return ", ".join(size), bench.time_ms(passes, FEW_REPEATS), bench.peak_mib(passes)


def run(name: str, bench: Benchmarker) -> Result:
    op, case = WORKLOADS[name]
    _, base_ms, base_mib = _measure(_OPS[op], _CASES["base"], bench)
    return Result(name, *_measure(_OPS[op], case, bench), base_ms, base_mib)


def table(results: Iterable[Result]) -> list[Row]:
    """A row for each op: the base case's last pass, and the other cases as multiples of it."""
    rows: dict[str, Row] = {}
    for result in results:
        op, case = WORKLOADS[result.name]
        row = rows.setdefault(op, {"Op": f"`{op}`"} | {other.heading: "" for other in _CASES.values()})
        row[case.heading] = f"{result.ms[-1] / result.base_ms[-1]:.1f} ({result.mib / result.base_mib:.1f})"
        row["Base"] = f"{format_figures(result.base_ms[-1:])} ms, {format_figures([result.base_mib])} MiB"
    return [*rows.values()]
