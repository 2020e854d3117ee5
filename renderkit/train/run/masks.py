"""The masks that a run was trained with. It stores none, so they are read from its capture."""

import warnings
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from renderkit.errors import InputError
from renderkit.io.captures import read_capture
from renderkit.train.capture_views import load_views
from renderkit.train.config import DEFAULT_MAX_SIDE
from renderkit.train.run.stored import StoredRun


def read_run_masks(
    stored: StoredRun, names: Collection[str], capture: Path | None, option: str
) -> dict[str, Tensor]:
    """The undistorted masks of the cameras with these names. `capture` is the value of `option`, if given."""
    if stored.mask_count == 0 and not capture:
        return {}
    if not (capture := capture or next(iter(stored.find_captures()), None)):
        lost = "its masks are" if stored.mask_count else "any masks are"
        problem = f"its capture was not found, so {lost} not honoured"
        warnings.warn(f"{stored.path}: {problem}; name it with {option}", stacklevel=2)
        return {}
    max_side = stored.settings.get("max_side") or DEFAULT_MAX_SIDE["cuda"]
    with warnings.catch_warnings(action="ignore"):  # the fit gave them
        images = read_capture(capture).images
        views = load_views([image for image in images if image.masked], max_side, torch.device("cpu"))
    photos = {image.name for image in images}
    if not any(name in photos or name.rpartition(" ")[0] in photos for name in names):
        raise InputError(f"{capture}: has none of the photos of {stored.path}; name its own with {option}")
    named = {f"{view.source.name} {view.source.face or ''}".strip(): view.mask for view in views}
    masks = {name: mask for name, mask in named.items() if name in names and mask is not None}
    if len(masks) < (stored.mask_count or 0):
        problem = (
            f"has masks for {len(masks):,} of the {stored.mask_count:,} views that were trained with one"
        )
        warnings.warn(f"{capture}: {problem}", stacklevel=2)
    return masks
