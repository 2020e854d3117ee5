"""COLMAP's database of features and verified matches, and the mappers that read it."""

import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import pycolmap
from numpy.typing import NDArray

from renderkit.io.threads import thread_count
from renderkit.reconstruct.poses.features import Features
from renderkit.reconstruct.poses.footage import MIN_IMAGES
from renderkit.reconstruct.poses.lenses import Lens
from renderkit.reconstruct.poses.pairs import Pair

_CAMERA_MODEL = "SIMPLE_RADIAL"
# As a fraction of the image's diagonal: 35 mm on film. Mapping recovers from too long a guess, not too short.
_DEFAULT_FOCAL = 0.8
# Pairs are matched in batches, between which progress is shown.
_PAIRS_PER_THREAD = 64
_SEED = 0
_WATERMARK = pycolmap.TwoViewGeometryConfiguration.WATERMARK


class Database:
    """A database in a scratch folder. Image `i` has the id `i + 1`, and is named by that."""

    def __init__(self, folder: Path, features: Sequence[Features], lenses: Sequence[Lens]) -> None:
        self.folder, self.path = folder, folder / "database.db"
        self.tried: set[Pair] = set()
        cameras: dict[tuple[Lens, tuple[int, int]], int] = {}
        with pycolmap.Database.open(self.path) as database, pycolmap.DatabaseTransaction(database):
            for image_id, (found, lens) in enumerate(zip(features, lenses, strict=True), 1):
                if (key := (lens, found.size)) not in cameras:
                    cameras[key] = _write_camera(database, len(cameras) + 1, *key)
                image = pycolmap.Image(name=str(image_id), camera_id=cameras[key], image_id=image_id)
                database.write_image(image, use_image_id=True)
                frame = pycolmap.Frame(frame_id=image_id, rig_id=cameras[key])
                frame.add_data_id(image.data_id)
                database.write_frame(frame, use_frame_id=True)
                database.write_keypoints(image_id, found.keypoints)
                sift = pycolmap.FeatureExtractorType.SIFT
                database.write_descriptors(image_id, pycolmap.FeatureDescriptors(sift, found.descriptors))
            self.focals = {camera.camera_id: camera.focal_length for camera in database.read_all_cameras()}

    def match(self, pairs: Iterable[Pair], progress: Callable[[float], None]) -> None:
        """Matches and verifies the pairs that have not been tried."""
        new, listing = sorted(set(pairs) - self.tried), self.folder / "pairs.txt"
        batch = _PAIRS_PER_THREAD * thread_count()
        for start in range(0, len(new), batch):
            listing.write_text("".join(f"{i + 1} {j + 1}\n" for i, j in new[start : start + batch]))
            pycolmap.match_image_pairs(
                self.path,
                pycolmap.FeatureMatchingOptions(num_threads=thread_count()),
                pycolmap.ImportedPairingOptions(match_list_path=listing),
                pycolmap.TwoViewGeometryOptions(ransac={"random_seed": _SEED}),
                pycolmap.Device.cpu,
            )
            progress(min((start + batch) / len(new), 1))
        self.tried.update(new)

    def inliers(self) -> dict[Pair, NDArray[np.uint32]]:
        """The verified pairs, each with the indices `(M, 2)` of its matching keypoints."""
        with pycolmap.Database.open(self.path) as database:
            pair_ids, geometries = database.read_two_view_geometries()
        return {
            _to_pair(pair_id): np.array(geometry.inlier_matches)
            for pair_id, geometry in zip(pair_ids, geometries, strict=True)
            if len(geometry.inlier_matches) and geometry.config != _WATERMARK
        }

    def map_globally(self, **mapper: object) -> list[pycolmap.Reconstruction]:
        """The models of GLOMAP (Pan et al., 2024), from `focals`, with these options for its mapper.

        Focal lengths are not estimated from the fundamental matrices: an orbit, on which the optical axes
        meet at one distance from all cameras, leaves them undetermined (Sturm, 1997).
        """
        # Calibration rewrites the pairs, and marks those that it rejects for good.
        calibrated = self.folder / "calibrated.db"
        shutil.copyfile(self.path, calibrated)
        with pycolmap.Database.open(calibrated) as database:
            for camera in database.read_all_cameras():
                camera.focal_length, camera.has_prior_focal_length = self.focals[camera.camera_id], True
                database.update_camera(camera)
        pycolmap.calibrate_view_graph(calibrated, pycolmap.ViewGraphCalibrationOptions(random_seed=_SEED))
        options = pycolmap.GlobalPipelineOptions(num_threads=thread_count(), random_seed=_SEED, mapper=mapper)
        return list(
            pycolmap.global_mapping(calibrated, self.folder, self.folder / "global", options).values()
        )

    def map_incrementally(self) -> list[pycolmap.Reconstruction]:
        """The models of COLMAP's incremental mapper."""
        options = pycolmap.IncrementalPipelineOptions(
            num_threads=thread_count(), random_seed=_SEED, min_model_size=MIN_IMAGES, extract_colors=False
        )
        output = self.folder / "incremental"
        return list(pycolmap.incremental_mapping(self.path, self.folder, output, options).values())


def _write_camera(database: pycolmap.Database, camera_id: int, lens: Lens, size: tuple[int, int]) -> int:
    """Adds a camera, and the rig of the same id that holds it alone."""
    focal = (lens.focal or _DEFAULT_FOCAL) * math.hypot(*size)
    camera = pycolmap.Camera.create_from_model_name(camera_id, _CAMERA_MODEL, focal, *size)
    camera.has_prior_focal_length = lens.focal is not None
    database.write_camera(camera, use_camera_id=True)
    rig = pycolmap.Rig(rig_id=camera_id)
    rig.add_ref_sensor(camera.sensor_id)
    database.write_rig(rig, use_rig_id=True)
    return camera_id


def _to_pair(pair_id: int) -> Pair:
    first, second = pycolmap.pair_id_to_image_pair(pair_id)
    return first - 1, second - 1
