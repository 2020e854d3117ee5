"""Structure from motion: which pairs are matched, and which mapper's model is kept."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pycolmap
from numpy.typing import NDArray

from renderkit.reconstruct.poses.database import Database
from renderkit.reconstruct.poses.pairs import Pair, sequential_pairs, top_pairs
from renderkit.reconstruct.poses.stages import Stages

_SEQUENCE_OFFSETS = (1, 2, 3, 5, 8)
# Images are in the order of a walk if this fraction match the next one.
_MIN_SEQUENCE_LINKS = 0.9
# The look-alikes that each image is matched with: in a video, among photos, and in other components.
_LOOP_PAIRS, _PHOTO_PAIRS, _BRIDGE_PAIRS = 3, 12, 6
# SIFT seldom matches views that are further apart, so such a match is more likely a repeated pattern.
_MAX_LOOP_ANGLE = np.radians(50)

_DRAFT = {"skip_retriangulation": True, "ba_num_iterations": 1, "track_required_tracks_per_view": 100}
_FINAL = {"track_required_tracks_per_view": 300}
# An image that sees fewer points is not placed.
_MIN_OBSERVATIONS = 15
# The global mapper has failed if it places under this fraction of the largest connected set of images, or
# triangulates under this fraction of the tracked keypoints.
_MIN_PLACED, _MIN_TRIANGULATED = 0.95, 0.7
# It is run again if it began further than this from the focal length that it found, as a log ratio.
_MAX_FOCAL_CHANGE = 0.15
# In longer sides of the image: from 136 degrees of view to 3.
_MIN_FOCAL, _MAX_FOCAL, _MAX_DISTORTION = 0.2, 20, 1.0


class Models(NamedTuple):
    """A mapper's result."""

    mapper: str
    models: list[pycolmap.Reconstruction]
    """One for each set of images that hang together, the largest first."""
    triangulated: float
    """Their observations, over the keypoints that are matched in two or more other images."""


def match_images(
    database: Database, similarities: NDArray[np.float32], is_video: bool, stages: Stages
) -> None:
    """Matches a bounded number of pairs for each image.

    A sequence is first mapped from its neighbours alone. That draft tells a return to the same place from the
    like-looking other side of a can or a building, which would fold the model in two.
    """
    count, scores = len(similarities), similarities.copy()
    database.match(sequential_pairs(count, _SEQUENCE_OFFSETS[:1]), stages.progress("neighbors", 0, 0.2))
    if is_video or len(database.inliers()) >= _MIN_SEQUENCE_LINKS * (count - 1):
        database.match(sequential_pairs(count, _SEQUENCE_OFFSETS), stages.progress("neighbors", 0.2, 1))
        stages.begin("draft")
        drafts = _validated(database.map_globally(**_DRAFT))
        _adopt_focals(database, drafts)
        for draft in drafts:
            _rule_out_opposed(scores, draft)
    if is_video:
        scores[np.abs(np.subtract.outer(range(count), range(count))) <= _SEQUENCE_OFFSETS[-1]] = -np.inf
    database.match(
        top_pairs(scores, _LOOP_PAIRS if is_video else _PHOTO_PAIRS), stages.progress("loops", 0, 0.9)
    )

    labels = connected_components(count, database.inliers())
    scores[labels[:, None] == labels] = -np.inf
    for first, second in database.tried:
        scores[first, second] = scores[second, first] = -np.inf
    database.match(top_pairs(scores, _BRIDGE_PAIRS), stages.progress("loops", 0.9, 1))


def map_images(database: Database, count: int, stages: Stages) -> Models:
    """The global mapper's models, or the incremental mapper's if that fails and these are better."""
    inliers = database.inliers()
    connected, tracked = (
        np.bincount(connected_components(count, inliers)).max(),
        _count_tracked(count, inliers),
    )

    def result(mapper: str, models: Iterable[pycolmap.Reconstruction]) -> Models:
        valid = _validated(models)
        return Models(
            mapper, valid, sum(model.compute_num_observations() for model in valid) / max(tracked, 1)
        )

    stages.begin("global")
    results = [result("global", database.map_globally(**_FINAL))]
    if _adopt_focals(database, results[0].models):
        results.append(result("global", database.map_globally(**_FINAL)))
    if max(map(_rank, results)) < (True, _MIN_PLACED * connected):
        stages.begin("incremental")
        results.append(result("incremental", database.map_incrementally()))
    return max(results, key=_rank)


def _rank(result: Models) -> tuple[bool, int, float]:
    placed = result.models[0].num_reg_images() if result.models else 0
    return result.triangulated >= _MIN_TRIANGULATED, placed, result.triangulated


def connected_components(count: int, pairs: Iterable[Pair]) -> NDArray[np.intp]:
    """Labels each image with the index of one image of its component."""
    labels = np.arange(count)
    for first, second in pairs:
        labels[labels == labels[second]] = labels[first]
    return labels


def _count_tracked(count: int, inliers: Mapping[Pair, NDArray[np.uint32]]) -> int:
    """The number of keypoints that are matched in two or more other images, and so should be triangulated."""
    matched: list[list[NDArray[np.uint32]]] = [[] for _ in range(count)]
    for pair, matches in inliers.items():
        for image, keypoints in zip(pair, matches.T, strict=True):
            matched[image].append(keypoints)
    return sum(int((np.bincount(np.concatenate(lists)) > 1).sum()) for lists in matched if lists)


def _adopt_focals(database: Database, models: Sequence[pycolmap.Reconstruction]) -> bool:
    """Has the next mapping start from the models' focal lengths. Returns whether any has changed much."""
    focals = {
        camera_id: model.camera(camera_id).focal_length
        for model in reversed(models)
        for camera_id in {model.image(image_id).camera_id for image_id in model.reg_image_ids()}
    }
    is_far = any(
        abs(np.log(focal / database.focals[key])) > _MAX_FOCAL_CHANGE for key, focal in focals.items()
    )
    database.focals |= focals
    return is_far


def _rule_out_opposed(scores: NDArray[np.float32], draft: pycolmap.Reconstruction) -> None:
    ids = np.array(draft.reg_image_ids())
    directions = np.array([draft.image(image_id).viewing_direction() for image_id in ids])
    first, second = np.nonzero(directions @ directions.T < np.cos(_MAX_LOOP_ANGLE))
    scores[ids[first] - 1, ids[second] - 1] = -np.inf


def _validated(models: Iterable[pycolmap.Reconstruction]) -> list[pycolmap.Reconstruction]:
    """The models, the largest first, without the images that see few points or have an impossible lens."""
    models = list(models)
    for model in models:
        manager = pycolmap.ObservationManager(model)
        for image in map(model.image, model.reg_image_ids()):
            bogus = model.camera(image.camera_id).has_bogus_params(_MIN_FOCAL, _MAX_FOCAL, _MAX_DISTORTION)
            if bogus or image.num_points3D < _MIN_OBSERVATIONS:
                manager.deregister_frame(image.frame_id)
    return sorted((model for model in models if model.num_points3D()), key=lambda one: -one.num_reg_images())
