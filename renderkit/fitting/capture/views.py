"""Which of a capture's views train and which are held out, with a count of all that is left out."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

from renderkit.errors import InputError
from renderkit.fitting.capture.plates import Plate, read_plates
from renderkit.io.captures import PosedImage
from renderkit.io.captures.colors import assign_tone_curve
from renderkit.io.captures.file_warnings import warn_about_files

# With fewer photos, all are needed for depth.
_FEWEST_TO_HOLD_OUT = 3

Views = tuple[list[Plate], list[Plate]]
"""Those that train, and those held out."""


def own_split(shots: Sequence[PosedImage]) -> tuple[list[PosedImage], list[PosedImage]] | None:
    train, val, test = ([shot for shot in shots if shot.split == name] for name in ("train", "val", "test"))
    return (train, test or val) if train and (test or val) else None


def load_views(
    path: Path, shots: Sequence[PosedImage], holdout: int | None, max_side: int, device: torch.device
) -> Views:
    """The views to train on, and those held out. A `holdout` of None stands for the capture's own split.

    Photos are divided before panoramas are cut, so no face is scored beside a face that was trained on.
    """
    training, held_out = _divided(shots, holdout)
    if unused := {shot.name for shot in shots} - {shot.name for shot in (*training, *held_out)}:
        problem = f"left out the {len(unused):,} photo(s) of its `val` split, as its `test` split is scored"
        warn_about_files(path, f"{problem} (--holdout N uses them all)", unused)
    used = assign_tone_curve([*training, *held_out], torch.get_num_threads())
    plates = read_plates(used, max_side, device)
    plates.sort(key=lambda plate: plate.shot.face or "")  # so that every Nth view is not always one face
    held_names = {shot.name for shot in held_out}
    trained = [plate for plate in plates if plate.shot.name not in held_names]
    return trained, [plate for plate in plates if plate.shot.name in held_names]


def is_hidden(plate: Plate) -> bool:
    return plate.mask is not None and not plate.mask.any()


def visible_views(path: Path, views: Views) -> Views:
    """Without those that show nothing. A panorama's face may, and no photo is lost by that."""
    trained, held_out = ([plate for plate in part if not is_hidden(plate)] for part in views)
    kept = [*trained, *held_out]
    if hidden := {plate.shot.name for part in views for plate in part} - {plate.shot.name for plate in kept}:
        problem = "whose mask hides everything, as when it is all black"
        warnings.warn(f"skipped {len(hidden):,} photo(s) {problem}, such as {min(hidden)}", stacklevel=2)
    _warn_of_dropped_pixels(path, kept)
    if not trained:
        raise InputError(
            f"{path}: its masks leave no photo to train on; a mask is white where it counts, and a "
            "dynamic_mask black"
        )
    return trained, held_out


def warn_of_shrinking(path: Path, plates: Sequence[Plate], max_side: int) -> None:
    if sizes := {plate.shot.name: plate.shrunk_from for plate in plates if plate.shrunk_from}:
        width, height = max(sizes.values(), key=max)
        warnings.warn(
            f"{path}: downscaled {len(sizes):,} photo(s) of up to {width}x{height} for views of {max_side:,} "
            "pixels a side; --max-side keeps more",
            stacklevel=2,
        )


def _divided(shots: Sequence[PosedImage], holdout: int | None) -> tuple[list[PosedImage], list[PosedImage]]:
    if holdout is None and (split := own_split(shots)):
        return split
    if not holdout or len(shots) < _FEWEST_TO_HOLD_OUT:
        return list(shots), []
    return [shot for index, shot in enumerate(shots) if index % holdout], list(shots[::holdout])


def _warn_of_dropped_pixels(path: Path, plates: Sequence[Plate]) -> None:
    fractions: dict[str, dict[str, float]] = defaultdict(dict)
    for plate in plates:
        for reason, fraction in plate.dropped.items():
            if fraction:
                fractions[reason][plate.shot.name] = fraction
    for reason, by_name in fractions.items():
        percent = float(f"{100 * sum(by_name.values()) / len(by_name):.2g}")
        warn_about_files(path, f"{percent:g}% of the pixels of {len(by_name):,} photo(s) {reason}", by_name)
