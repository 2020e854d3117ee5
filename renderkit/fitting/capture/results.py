"""What a capture's run writes besides its scene: photos beside their renders, splats and cameras."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from renderkit.fitting import report, run_folder
from renderkit.fitting.capture.plates import Plate
from renderkit.fitting.capture.refinement import Correction
from renderkit.fitting.capture.scoring import Comparison
from renderkit.fitting.capture.site import Site
from renderkit.io.files import to_json
from renderkit.io.images.writer import write_image
from renderkit.io.threads import background_pool
from renderkit.io.writing import write_text
from renderkit.primitives.training import BaseTraining


@contextmanager
def showing(folder: Path | None, plates: Sequence[Plate]) -> Iterator[Callable[[int, Comparison], None]]:
    """Gives a function that takes each plate's comparison, and has other threads write it."""
    threads, stems = torch.get_num_threads(), _stems(plates)

    def show(index: int, comparison: Comparison) -> None:
        if not folder:
            return
        path = run_folder.view_path(folder, stems[index])
        later(partial(write_image, path, comparison.side_by_side()))
        if index == 0:
            later(partial(report.write_comparison, folder / run_folder.COMPARE, *comparison.pictures()))

    with background_pool(threads, backlog=threads) as later:
        yield show


def _stems(plates: Sequence[Plate]) -> list[str]:
    """Numbered if any two are alike."""
    stems = [".".join(filter(None, [PurePosixPath(one.shot.name).stem, one.shot.face])) for one in plates]
    if max(Counter(stem.lower() for stem in stems).values()) == 1:
        return stems
    return [f"{index:04d}-{stem}" for index, stem in enumerate(stems)]


@torch.no_grad()
def camera_record(plate: Plate, site: Site, correction: Correction, *, held_out: bool) -> dict[str, Any]:
    """In the capture's own coordinates."""
    viewmat, lens = plate.shot.viewmat, plate.lens
    if correction.poses is not None:
        viewmat = site.viewmat_in_capture(correction.posed(torch.from_numpy(site.viewmat(viewmat))).numpy())
    record: dict[str, Any] = {"name": plate.shot.name, "held_out": held_out, "model": lens.model}
    record.update(size=lens.size, K=lens.matrix().tolist(), viewmat=viewmat.tolist())
    if plate.shot.face:
        record.update(face=plate.shot.face)
    if correction.exposure is not None:
        record.update(gain=correction.exposure[0].exp().tolist(), offset=correction.exposure[1].tolist())
    return record


def export_splats(folder: Path, training: BaseTraining, site: Site) -> list[float]:
    """Writes the type's splat file, if it has one. Returns the point of the capture that is its origin.

    That is the capture's own, unless float32 would then move a splat by half a pixel, as in map coordinates.
    """
    to_capture, path, origin = site.to_capture, folder / run_folder.SPLATS, np.zeros(3)
    with np.errstate(over="ignore", invalid="ignore"):  # writing refuses positions beyond float32
        spacing = np.spacing(np.float32(max(map(abs, to_capture.translation))))
        is_too_coarse = spacing > training.budget.pixel * to_capture.scale / 2
    if is_too_coarse:
        origin = np.round(to_capture.translation, -math.floor(math.log10(to_capture.scale)))
    training.export(path, replace(to_capture, translation=tuple((to_capture.translation - origin).tolist())))
    if origin.any() and path.exists():
        warnings.warn(
            f"{path.name}: the capture lies too far from its origin for a PLY's 32 bits, so positions count "
            f"from {tuple(origin.tolist())}, the `splats_origin` of {run_folder.CAMERAS}",
            stacklevel=2,
        )
    return [*origin.tolist()]


def write_cameras(
    folder: Path, site: Site, splats_origin: list[float], records: list[dict[str, Any]]
) -> None:
    document = {
        "version": run_folder.FORMAT_VERSION,
        "scene_to_capture": site.to_capture.matrix().tolist(),
        "splats_origin": splats_origin,
        "cameras": records,
    }
    write_text(folder / run_folder.CAMERAS, to_json(document, indent=1) + "\n")
