"""Structure from motion: which pairs are matched, and which mapper's model is kept."""

from collections.abc import Iterable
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
# The global mapper has failed if it places under this fraction of the largest connected set of images.
_MIN_PLACED = 0.95
# In longer sides of the image: from 136 degrees of view to 3.
_MIN_FOCAL, _MAX_FOCAL, _MAX_DISTORTION = 0.2, 20, 1.0


class Models(NamedTuple):
    """A mapper's result."""

    mapper: str
    models: list[pycolmap.Reconstruction]
    """One for each set of images that hang together, the largest first."""

    @property
    def placed(self) -> int:
        return int(self.models[0].num_reg_images()) if self.models else 0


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
        for draft in _validated(database.map_globally(**_DRAFT)):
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
    """The global mapper's models, or the incremental mapper's if that fails and these are larger."""
    stages.begin("global")
    best = Models("global", _validated(database.map_globally(**_FINAL)))
    if best.placed < _MIN_PLACED * np.bincount(connected_components(count, database.inliers())).max():
        stages.begin("incremental")
        best = max(
            best, Models("incremental", _validated(database.map_incrementally())), key=lambda one: one.placed
        )
    return best


def connected_components(count: int, pairs: Iterable[Pair]) -> NDArray[np.intp]:
    """Labels each image with the index of one image of its component."""
    labels = np.arange(count)
    for first, second in pairs:
        labels[labels == labels[second]] = labels[first]
    return labels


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
            bogus = image.camera.has_bogus_params(_MIN_FOCAL, _MAX_FOCAL, _MAX_DISTORTION)
            if bogus or image.num_points3D < _MIN_OBSERVATIONS:
                manager.deregister_frame(image.frame_id)
    return sorted((model for model in models if model.num_points3D()), key=lambda one: -one.num_reg_images())
