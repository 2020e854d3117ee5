"""Judging a picture against its golden image."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from renderkit.compare import difference
from renderkit.errors import InputError
from renderkit.io.image_writer import write_picture
from renderkit.io.images import read_picture
from renderkit.io.picture import Picture
from renderkit.scene.schema import TestSpec

FAILURES = "renderkit-failures"


@dataclass(frozen=True)
class Verdict:
    status: Literal["passed", "failed", "updated"]
    message: str


def is_blank(picture: Picture) -> bool:
    return not np.ptp(picture.clipped().pixels, axis=(0, 1)).any()


def check_golden(
    actual: Picture, golden: Path, tolerance: TestSpec, *, update: bool, failures: Path, switch: str
) -> Verdict:
    """With `update`, a golden image that still matches is left alone, so that it does not churn.

    `switch` is how the user asks for an update.
    """
    if golden.suffix.lower() != ".png":
        raise InputError(f"{golden}: a golden image is a .png")
    actual = actual.clipped()
    evidence = {"actual": actual}
    try:
        evidence["expected"] = read_picture(golden)
        found = difference(actual, evidence["expected"].clipped())
    except InputError as error:
        problem = str(error) if golden.exists() else f"the golden image {golden} is missing"
    else:
        if found.within(tolerance.max_error, tolerance.max_changed):
            return Verdict("passed", found.describe())
        evidence["difference"] = found.heatmap()
        problem = f"{found.describe()} (allowed: {tolerance.max_changed:.3%}, by {tolerance.max_error:g})"
    if update:
        write_picture(golden, actual)
        return Verdict("updated", f"wrote {golden}")
    for kind, picture in evidence.items():
        write_picture(failures / f"{golden.stem}.{kind}.png", picture)
    problem += "; the render is all one colour" if is_blank(actual) else ""
    advice = f"if the render is right, give {switch}"
    return Verdict("failed", f"{problem}; see {failures / golden.stem}.*.png, and {advice}")
