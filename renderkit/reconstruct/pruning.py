"""The filters of `convert` that weigh splats against each other on a device: `--clean` and `--count`."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.camera_math import transform_viewmat
from renderkit.ops.gaussians3d import Gaussians
from renderkit.ops.native import choose_device, on_device
from renderkit.reconstruct.cleaning import MIN_OPACITY, MIN_PIXELS, find_by_neighbors, find_by_views
from renderkit.reconstruct.contribution import Contribution, Views, select_rows
from renderkit.reconstruct.inputs import SplatInput
from renderkit.reconstruct.neighborhoods import Neighborhoods
from renderkit.reconstruct.options import ConvertOptions
from renderkit.reconstruct.run_cameras import read_run_cameras
from renderkit.reconstruct.selection import Mask, Selection
from renderkit.scene.export import TO_FILE_UP
from renderkit.scene.module import get_background

# Cameras that see under this fraction of the splats are not the ones that those were fitted to.
_MIN_SEEN_FRACTION = 0.25
# A round of `--count` keeps this fraction or more, unless that would take more rounds than these.
_ROUND_FRACTION, _MAX_ROUNDS = 0.7, 4
# What stands in for a transparent background, so that both dark and light splats show on it.
_GRAY = [0.5]


def prune(
    inputs: Sequence[SplatInput],
    selections: Sequence[Selection],
    options: ConvertOptions,
    device_name: str,
    progress: Callable[[float, str], None],
) -> int:
    """Drops splats from the selections. Returns the number of views that they were weighed by."""
    device = choose_device(device_name)
    pruners = [_Pruner(*pair, device, progress) for pair in zip(inputs, selections, strict=True)]
    with on_device(device), torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        for pruner in pruners if options.clean else ():
            pruner.clean()
        if options.count:
            shares = _shares([selection.count for selection in selections], options.count)
            for pruner, share in zip(pruners, shares, strict=True):
                pruner.keep_most_important(share)
    return sum(len(pruner.views.cameras) for pruner in pruners if pruner.views)


def _shares(counts: list[int], limit: int) -> list[int]:
    """Divides the limit in proportion to the counts, as importance does not compare across inputs."""
    total = max(sum(counts), limit)
    return [end - start for start, end in pairwise(n * limit // total for n in accumulate(counts, initial=0))]


class _Pruner:
    """Prunes one input: by its run's training views if it has those, and else by neighbours."""

    def __init__(
        self,
        item: SplatInput,
        selection: Selection,
        device: torch.device,
        progress: Callable[[float, str], None],
    ) -> None:
        self.item, self.selection, self.device, self.progress = item, selection, device, progress
        self.views: Views | None = None
        source, scene = item.source.scene, item.scene
        if source and scene and (cameras := [c for c in read_run_cameras(source, scene) if not c.held_out]):
            cameras = [
                c._replace(viewmat=transform_viewmat(c.viewmat, TO_FILE_UP.inverse())) for c in cameras
            ]
            background = np.broadcast_to(get_background(scene) or _GRAY, 3).tolist()
            self.views = Views(cameras, background, progress)

    def clean(self) -> None:
        """Judges the whole input, whatever is cropped away: the views and the neighbours saw it whole."""
        if not self.selection.count:
            return
        rows = self.item.splats.finite()
        gaussians = self._upload(rows)
        seen = self._contribution(gaussians, "finding what the views see")
        if seen and (seen.pixels >= MIN_PIXELS).sum() <= _MIN_SEEN_FRACTION * self._opaque_count(gaussians):
            problem = "its cameras see few of its splats, so those are cleaned by their neighbours"
            warnings.warn(f"{self.item.source.path}: {problem}", stacklevel=2)
            self.views = None
        if self.views and seen:
            masks = find_by_views(gaussians, self.views, seen)
        else:
            self.progress(0, "finding floaters and smears")
            masks = find_by_neighbors(gaussians)
        for reason, mask in masks.items():
            self._drop(reason, rows, mask)

    def keep_most_important(self, count: int) -> None:
        """Prunes in rounds where there are views, as removing a splat makes those behind it matter more."""
        rows, total = self.selection.keep.copy(), self.selection.count
        kept = torch.arange(total if count else 0, device=self.device)
        if 0 < count < total:
            gaussians = self._upload(rows)
            rounds = (
                min(math.ceil(math.log(count / total, _ROUND_FRACTION)), _MAX_ROUNDS) if self.views else 1
            )
            self.progress(0, "ranking")
            kept = Neighborhoods(gaussians).importance().argsort(descending=True, stable=True)
            for index in range(1, rounds + 1):
                stage = f"ranking, round {index} of {rounds}"
                if seen := self.views and self._contribution(select_rows(gaussians, kept), stage):
                    # Error alone would drop all the splats that stand in for each other.
                    kept = kept[(seen.pixels.double() * seen.error).argsort(descending=True, stable=True)]
                kept = kept[: round(total * (count / total) ** (index / rounds))]
        self._drop(
            "count", rows, torch.ones(total, dtype=torch.bool, device=self.device).index_fill(0, kept, False)
        )

    @staticmethod
    def _opaque_count(gaussians: Gaussians) -> int:
        return int((gaussians.opacities >= MIN_OPACITY).sum())

    def _contribution(self, gaussians: Gaussians, stage: str) -> Contribution | None:
        return replace(self.views, stage=stage).contribution(gaussians) if self.views else None

    def _upload(self, rows: Mask) -> Gaussians:
        splats = self.item.splats if rows.all() else self.item.splats.select(rows)
        arrays = [torch.from_numpy(array).to(self.device) for array in splats.arrays().values()]
        return Gaussians._make([*arrays, splats.antialiased, splats.blur])

    def _drop(self, reason: str, rows: Mask, mask: Tensor) -> None:
        """Drops those of `rows` that `mask`, which has an entry for each of them, names."""
        dropped = np.zeros_like(rows)
        dropped[rows] = mask.cpu().numpy()
        self.selection.drop(reason, dropped)
