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
from renderkit.reconstruct.poses.lenses import Lens
from renderkit.reconstruct.poses.pairs import Pair

_CAMERA_MODEL = "SIMPLE_RADIAL"
# A phone's main camera, as a fraction of the image's diagonal: 28 mm on 35 mm film.
_DEFAULT_FOCAL = 0.65
# Pairs are matched in batches, between which progress is shown.
_PAIRS_PER_THREAD = 64
_SEED = 0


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

    def match(self, pairs: Iterable[Pair], progress: Callable[[float], None]) -> None:
        """Matches and verifies the pairs that have not been tried."""
        new, listing = sorted(set(pairs) - self.tried), self.folder / "pairs.txt"
        batch = _PAIRS_PER_THREAD * thread_count()
        for start in range(0, len(new), batch):
            listing.write_text("".join(f"{i + 1} {j + 1}\n" for i, j in new[start : start + batch]))
            pycolmap.match_image_pairs(
                self.path,
                {"num_threads": thread_count()},
                {"match_list_path": listing},
                {"ransac": {"random_seed": _SEED}},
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
            if len(geometry.inlier_matches)
            and geometry.config != pycolmap.TwoViewGeometryConfiguration.WATERMARK
        }

    def map_globally(self, **options: object) -> list[pycolmap.Reconstruction]:
        """The models of GLOMAP (Pan et al., 2024), the largest first."""
        # Calibration rewrites the cameras and the pairs, and marks those that it rejects for good.
        calibrated = self.folder / "calibrated.db"
        shutil.copyfile(self.path, calibrated)
        pycolmap.calibrate_view_graph(calibrated, {"random_seed": _SEED})
        options = {"num_threads": thread_count(), "random_seed": _SEED, "mapper": options}
        return _largest_first(
            pycolmap.global_mapping(calibrated, self.folder, self.folder / "global", options)
        )

    def map_incrementally(self) -> list[pycolmap.Reconstruction]:
        """The models of COLMAP's incremental mapper, the largest first."""
        options = {
            "num_threads": thread_count(),
            "random_seed": _SEED,
            "min_model_size": 3,
            "extract_colors": False,
        }
        return _largest_first(
            pycolmap.incremental_mapping(self.path, self.folder, self.folder / "incremental", options)
        )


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


def _largest_first(models: dict[int, pycolmap.Reconstruction]) -> list[pycolmap.Reconstruction]:
    return sorted(models.values(), key=lambda model: -model.num_reg_images())
