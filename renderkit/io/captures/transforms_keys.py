"""Warnings about the keys of a transforms.json that affect its photos and are not supported."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_SHUTTER = "each photo is taken as exposed at one instant"
_COLOR_KEY = "the photos are taken with their own alpha, or as opaque"
_EXPOSURE = "`--refine exposure` learns a gain for each photo"
_STATIC = "the subject and its lighting are taken as constant"
_ALL_FRAMES = "every listed photo is used"

# Each key, with what renderkit does instead. These matter whenever they are not zero.
_IF_SET = {
    "rolling_shutter": _SHUTTER,
    "rolling_shutter_time": _SHUTTER,
    "exposure_time": _SHUTTER,
    "transform_matrix_end": _SHUTTER,
    "white_transparent": _COLOR_KEY,
    "black_transparent": _COLOR_KEY,
    "fix_premult": "an EXR is taken as premultiplied",
    "envmap": "the background is learnt with the subject",
    "sharpen": "the photos are not sharpened",
    "n_extra_learnable_dims": _EXPOSURE,
    "n_frames": _ALL_FRAMES,
    "sharpness_discard_threshold": _ALL_FRAMES,
}
# These matter if they differ between the frames.
_IF_VARYING = {
    "exposure": _EXPOSURE,
    "iso": _EXPOSURE,
    "gain": _EXPOSURE,
    "time": _STATIC,
    "driver_parameters": _STATIC,
}


def warn_ignored_keys(source: Path, documents: Mapping[Path, dict[str, Any]]) -> None:
    """Gives one warning for each kind of key, with the number of views that have it."""
    frames = [(frame, meta) for meta in documents.values() for frame in meta["frames"]]
    present = {key for scope in (*documents.values(), *(frame for frame, _ in frames)) for key in scope}
    ignored: dict[str, list[str]] = {}
    for key, outcome in (_IF_SET | _IF_VARYING).items():
        if key not in present:
            continue
        values = [value for frame, meta in frames if (value := frame.get(key, meta.get(key))) is not None]
        if key in _IF_SET:
            values = [value for value in values if (any(value) if isinstance(value, list) else value)]
        if values and (key in _IF_SET or any(value != values[0] for value in values)):
            ignored.setdefault(outcome, []).append(f"`{key}` in {len(values):,} view(s)")
    for outcome, keys in ignored.items():
        warnings.warn(f"{source}: ignored {' and '.join(keys)}; {outcome}", stacklevel=2)
