"""Scores a stopped fit, and writes what a run holds besides its scene: images, splats and cameras."""

import math
import os
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from operator import itemgetter
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from renderkit.geometry.camera_math import transform_viewmat
from renderkit.geometry.sim3 import Similarity
from renderkit.io.captures.file_warnings import warn_about_files
from renderkit.io.captures.formats import capture_root
from renderkit.io.files import to_json
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.writer import write_image
from renderkit.io.splats import write_splats
from renderkit.io.threads import Submit, background_pool
from renderkit.io.writing import RENDER_KIND, OutputPolicy, write_text
from renderkit.ops import Camera
from renderkit.scene.export import scene_splats
from renderkit.scene.module import get_camera, render_image
from renderkit.scene.source import CAMERAS_FILE, SCENE_FILE, SPLATS_FILE
from renderkit.train.capture_views import LoadedView
from renderkit.train.config import DEFAULT_HOLDOUT
from renderkit.train.evaluate import Comparison, Evaluator, image_scores, write_comparison
from renderkit.train.run import folder as run
from renderkit.train.run.manifest import file_checksum
from renderkit.train.run.stored import StoredRun
from renderkit.train.scene_params.per_view import DELTA_SHAPE, PoseExposureDelta, borrow_exposures

if TYPE_CHECKING:
    from renderkit.train.capture import LoadedCapture

# In radians and in distances to the subject. Refinement moves no camera so far, so it is another capture's.
_MAX_POSE_DELTA = 0.3


def export_image_results(evaluator: Evaluator, folder: Path | None, submit: Submit) -> dict[str, Any]:
    """Returns the summary's scores and `size`, and has `submit` write the images to any folder."""
    target = evaluator.data.require_target()
    rendered = render_image(evaluator.scene)
    if folder:
        policy = OutputPolicy(RENDER_KIND, overwrite=True)
        submit(partial(write_image, folder / run.RENDER, rendered, policy))
        if target.source.image.is_float:
            submit(partial(write_image, folder / run.RENDER_FLOAT, rendered, policy))
        submit(partial(write_comparison, folder / run.COMPARE, target.source.image, rendered))
    return {**image_scores(target, rendered), "size": list(target.size)}


def export_capture_results(
    evaluator: Evaluator, folder: Path | None, submit: Submit, *, finished: bool
) -> dict[str, Any]:
    """Does the same for a capture. Held-out views get test-time alignment only if the fit has `finished`."""
    capture = evaluator.data.require_capture()
    scene, scored, threads = evaluator.scene, scored_sources(evaluator), torch.get_num_threads()
    deltas = {
        view.source: PoseExposureDelta.for_view(evaluator.deltas, index)
        for index, view in enumerate(capture.train)
    }
    with background_pool(threads, backlog=threads) as submit_view:
        stems = view_stems(scored)

        def on_view(index: int, comparison: Comparison) -> None:
            deltas[scored[index].source] = comparison.delta
            if folder:
                submit_view(
                    partial(write_image, run.view_path(folder, stems[index]), comparison.side_by_side())
                )
            if folder and index == 0:
                images = (ImageBuffer(image.cpu().numpy()) for image in comparison[:2])
                submit_view(partial(write_comparison, folder / run.COMPARE, *images))

        unaligned = None if finished or not capture.test else [PoseExposureDelta()] * len(scored)
        scores = evaluator.evaluate(on_view, unaligned)
        if folder:  # while the last views are written
            submit(partial(write_image, folder / run.RENDER, render_image(scene), OutputPolicy(RENDER_KIND)))
            if (exposures := evaluator.exposures) is not None:
                rows = [*exposures, *borrow_exposures(evaluator.data, exposures)]
                for view, row in zip((*capture.train, *capture.test), rows, strict=True):
                    deltas[view.source] = deltas[view.source]._replace(exposure=row)
            figures = {view.source: record for view, record in zip(scored, scores["views"], strict=True)}
            records = [
                _camera_record(view, capture.to_capture, deltas[view.source], held_out)
                | figures.get(view.source, {})
                for held_out, part in ((False, capture.train), (True, capture.test))
                for view in part
            ]
            document = {
                "version": run.FORMAT_VERSION,
                "scene_to_capture": capture.to_capture.matrix().tolist(),
                "splats_origin": _export_splats(folder / SPLATS_FILE, evaluator, capture.to_capture),
                "cameras": sorted(records, key=itemgetter("name")),
            }
            write_text(folder / CAMERAS_FILE, to_json(document, indent=1) + "\n")
    tone_curve = next(
        filter(None, (view.source.tone_curve for view in (*capture.train, *capture.test))), None
    )
    return {
        **{key: value for key, value in scores.items() if key != "views"},
        "fit_psnr": evaluator.fit_psnr(),
        "size": list(scene.size),
        "swing": round(camera.spec.swing) if (camera := get_camera(scene)) and camera.spec.swing else None,
        "views": len(capture.train),
        "held_out": len(capture.test),
        "masks": sum(view.source.masked for view in capture.train),
        "alpha": evaluator.data.has_alpha,
        **_describe_photo(capture),
        **_describe_priors(capture),
        **({"tone_curve": asdict(tone_curve)} if tone_curve else {}),
    }


def _describe_photo(capture: "LoadedCapture") -> dict[str, Any]:
    """The summary's `photo`, by which the capture is known wherever it lies. No outer folder is named."""
    photo = capture.train[len(capture.train) // 2].source.path
    path = Path(os.path.relpath(photo, capture_root(capture.path)))
    if ".." not in path.parts:
        with suppress(OSError):  # it was removed during the fit
            return {"photo": {"path": path.as_posix(), "crc32": file_checksum(photo)}}
    return {}


def _describe_priors(capture: "LoadedCapture") -> dict[str, Any]:
    """The summary's `priors`, if any training view has a depth or a normal map."""
    counts = Counter(key for view in capture.train for key in view.targets)
    priors = {"depth": counts["depth"], "depth_kind": capture.depth_kind, "normal": counts["normal"]}
    return {"priors": priors} if counts else {}


def scored_sources(evaluator: Evaluator) -> list[LoadedView]:
    """The capture's views that `Evaluator.scored_views` came from."""
    capture = evaluator.data.require_capture()
    return capture.test or capture.train[::DEFAULT_HOLDOUT]


def view_stems(views: Sequence[LoadedView]) -> list[str]:
    """A file name for each view. They are numbered if any two are alike."""
    stems = [
        ".".join(filter(None, [PurePosixPath(view.source.name).stem, view.source.face])) for view in views
    ]
    if max(Counter(stem.lower() for stem in stems).values()) == 1:
        return stems
    return [f"{index:04d}-{stem}" for index, stem in enumerate(stems)]


@torch.no_grad()
def _camera_record(
    view: LoadedView, to_capture: Similarity, delta: PoseExposureDelta, held_out: bool
) -> dict[str, Any]:
    """A view's entry in cameras.json, in the capture's own coordinates."""
    viewmat, intrinsics = view.source.viewmat, view.intrinsics
    if delta.poses is not None:
        camera = Camera(
            torch.from_numpy(transform_viewmat(viewmat, to_capture)), torch.eye(3), *intrinsics.size
        )
        viewmat = transform_viewmat(delta.apply_pose(camera).viewmat.numpy(), to_capture.inverse())
    record: dict[str, Any] = {"name": view.source.name, "held_out": held_out, "model": intrinsics.model}
    record.update(size=intrinsics.size, K=intrinsics.matrix().tolist(), viewmat=viewmat.tolist())
    if view.source.face:
        record.update(face=view.source.face)
    if delta.exposure is not None:
        record.update(gain=delta.exposure[0].exp().tolist(), offset=delta.exposure[1].tolist())
    return record


def stored_corrections(
    stored: StoredRun, views: Sequence[LoadedView], capture: "LoadedCapture"
) -> list[PoseExposureDelta] | None:
    """The corrections that a run's cameras.json has for the views; None if it is of other photos."""
    deltas = []
    for view in views:
        try:
            record = stored.cameras[view.source.name, view.source.face]
            before, after = (
                Similarity.from_matrix(
                    transform_viewmat(np.array(viewmat, float), capture.to_capture)
                ).inverse()
                for viewmat in (view.source.viewmat, record["viewmat"])
            )
            gain, offset = torch.tensor([record.get("gain", [1.0] * 3), record.get("offset", [0.0] * 3)])
        except (ValueError, LookupError, TypeError):
            return None
        w, *axis = before.compose(after.inverse()).quat
        rotvec = 2 * np.array(axis) * np.sign(w) / np.sinc(math.acos(min(abs(w), 1)) / math.pi)
        poses = torch.tensor(np.stack([rotvec, np.subtract(after.translation, before.translation)]))
        exposure = torch.stack([gain.log(), offset])
        if not (
            poses.abs().max() < _MAX_POSE_DELTA
            and exposure.shape == DELTA_SHAPE
            and exposure.isfinite().all()
        ):
            return None
        deltas.append(
            PoseExposureDelta(*(rows.to(capture.device, torch.float32) for rows in (poses, exposure)))
        )
    return deltas


def warn_about_split(stored: StoredRun, capture: "LoadedCapture") -> None:
    """Warns of held-out photos that the run has trained on, and of a run whose settings are lost."""
    if not stored.settings and all((stored.path / name).is_file() for name in (SCENE_FILE, CAMERAS_FILE)):
        lost = "the run's split, size and corrections are not taken over"
        warnings.warn(f"{stored.path / run.SUMMARY}: is missing or damaged, so {lost}", stacklevel=2)
    records = (stored.cameras.get((view.source.name, view.source.face), {}) for view in capture.test)
    if seen := {record["name"] for record in records if record.get("held_out") is False}:
        problem = f"was trained on {len(seen):,} of the held-out photo(s), which therefore score too well"
        warn_about_files(stored.model, problem, seen)


def _export_splats(path: Path, evaluator: Evaluator, to_capture: Similarity) -> list[float]:
    """Writes a scene of 3D Gaussians as a splat file. Returns the point of the capture that is its origin.

    That is the capture's own, unless float32 would then move a splat by half a pixel, as in map coordinates.
    """
    origin = np.zeros(3)
    with np.errstate(over="ignore", invalid="ignore"):  # writing refuses positions beyond float32
        spacing = np.spacing(np.float32(max(map(abs, to_capture.translation))))
        is_too_coarse = spacing > evaluator.data.pixel_size * to_capture.scale / 2
    if is_too_coarse:
        origin = np.round(to_capture.translation, -math.floor(math.log10(to_capture.scale)))
    to_file = replace(to_capture, translation=tuple((to_capture.translation - origin).tolist()))
    if splats := scene_splats(evaluator.scene, to_file):
        write_splats(path, splats)
    if splats and origin.any():
        warnings.warn(
            f"{path.name}: the capture lies too far from its origin for a PLY's 32 bits, so positions count "
            f"from {tuple(origin.tolist())}, the `splats_origin` of {CAMERAS_FILE}",
            stacklevel=2,
        )
    return [*origin.tolist()]
