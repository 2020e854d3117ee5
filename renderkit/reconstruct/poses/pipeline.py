"""Posing from beginning to end: frames, features, matches, a model, its checks, and the capture's files."""

import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pycolmap

from renderkit.io.captures import Intrinsics, PosedImage
from renderkit.io.captures.colors import assign_tone_curve
from renderkit.io.captures.masks import DYNAMIC_MASK_PREFIX
from renderkit.io.files import utf8_name
from renderkit.io.images.reader import read_image_size
from renderkit.io.threads import thread_count
from renderkit.reconstruct.poses.database import Database
from renderkit.reconstruct.poses.diagnosis import Diagnosis
from renderkit.reconstruct.poses.features import Features, extract_features
from renderkit.reconstruct.poses.folder import IMAGES, MASKS, MODEL
from renderkit.reconstruct.poses.footage import Footage
from renderkit.reconstruct.poses.intrinsics import refine_intrinsics
from renderkit.reconstruct.poses.keyframes import extract_keyframes
from renderkit.reconstruct.poses.lenses import Lens, read_lens
from renderkit.reconstruct.poses.pairs import image_similarities
from renderkit.reconstruct.poses.parallax import parallax
from renderkit.reconstruct.poses.sfm import map_images, match_images
from renderkit.reconstruct.poses.stages import Stages
from renderkit.reconstruct.poses.worker import Progress


def make_capture(footage: Footage, folder: Path, progress: Progress) -> dict[str, Any]:
    """Writes the images that can be placed, their masks and the COLMAP model. Returns the summary."""
    began, stages = time.perf_counter(), Stages(progress)
    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)
    with TemporaryDirectory(dir=folder) as scratch, utf8_name(Path(scratch)) as name:
        work = Path(name)
        if footage.is_video:
            times = extract_keyframes(
                footage.path, Path(scratch), footage.frames, stages.progress("keyframes")
            )
            photos = {path.name: path for path in times}
            labels, lenses = [f"{seconds:.1f} s" for seconds in times.values()], [Lens()] * len(photos)
        else:
            photos = footage.photos
            labels, lenses = list(photos), list(map(read_lens, photos.values()))
        images = assign_tone_curve(
            [_unposed(name, path, footage) for name, path in photos.items()], thread_count()
        )
        features = extract_features(images, stages.progress("features"))
        diagnosis = Diagnosis(footage, labels, features)
        diagnosis.check_images()

        database = Database(work, features, lenses)
        similarities = image_similarities([found.descriptors for found in features])
        match_images(database, similarities, footage.is_video, stages)
        diagnosis.check_matches(database.inliers())
        result = map_images(database, len(images), stages)
        diagnosis.check_models(result)

        stages.begin("intrinsics")
        model = refine_intrinsics(result.models[0])
        placed = [images[image_id - 1] for image_id in model.reg_image_ids()]
        _finish_model(model, images, features)
        (work / MODEL).mkdir(parents=True)
        model.write_binary(work / MODEL)
        (work / MODEL).parent.rename((folder / MODEL).parent)
        for image in placed:
            _copy_files(image, folder)
    return {
        "source": footage.path.name,
        "frames": len(images),
        "placed": len(placed),
        "unplaced": sorted(photos.keys() - {image.name for image in placed}),
        "cameras": model.num_cameras(),
        "points": model.num_points3D(),
        "reprojection_error": model.compute_mean_reprojection_error(),
        "parallax": parallax(model),
        "pairs": len(database.tried),
        "mapper": result.mapper,
        "seconds": time.perf_counter() - began,
    }


def _unposed(name: str, path: Path, footage: Footage) -> PosedImage:
    """A photo as a capture lists it, so that it is decoded just as the fit will decode it."""
    intrinsics = Intrinsics(read_image_size(path), fx=1, fy=1, cx=0, cy=0)
    masks = footage.masks.get(name), footage.dynamic_masks.get(name)
    return PosedImage(name, path, masks[0], np.eye(4), intrinsics, dynamic_mask_path=masks[1])


def _finish_model(
    model: pycolmap.Reconstruction, images: Sequence[PosedImage], features: Sequence[Features]
) -> None:
    """Gives the points their colours, and the images their names and the sizes of their files."""
    for point in model.points3D.values():
        colors = [features[seen.image_id - 1].colors[seen.point2D_idx] for seen in point.track.elements]
        point.color = np.rint(np.mean(colors, 0)).astype(np.uint8)
    model.tear_down()  # removes the images that were not placed, and their cameras
    for image_id, image in model.images.items():
        image.name, size = images[image_id - 1].name, images[image_id - 1].intrinsics.size
        if size != features[image_id - 1].size:
            scale = np.divide(size, features[image_id - 1].size)
            image.camera.rescale(*size)
            for point in image.points2D:
                point.xy = point.xy * scale
    model.update_point_3d_errors()


def _copy_files(image: PosedImage, folder: Path) -> None:
    photo = folder / IMAGES / image.name
    copies = {photo: image.path}
    if image.mask_path:
        copies[folder / MASKS / f"{image.name}{image.mask_path.suffix}"] = image.mask_path
    if image.dynamic_mask_path:
        copies[photo.with_name(f"{DYNAMIC_MASK_PREFIX}{photo.stem}.png")] = image.dynamic_mask_path
    for copy, original in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, copy)
