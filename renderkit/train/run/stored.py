"""How a run was trained, for `--init`, `eval`, `convert` and `mesh`. Nothing here imports torch."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from renderkit.io.captures.formats import capture_root, is_capture
from renderkit.io.g2d import is_g2d
from renderkit.scene.source import (
    CAMERAS_FILE,
    SCENE_FILE,
    SPLATS_FILE,
    Overrides,
    expand_user,
    overrides_from_values,
    read_source,
)
from renderkit.train.run.folder import SCENE_FILES, SUMMARY
from renderkit.train.run.manifest import is_unchanged

_KEPT_OPTIONS = "holdout", "max_side", "refine", "geometry", "depth_kind", "depth_weight", "normal_weight"
_DAMAGED = OSError, ValueError, LookupError, TypeError, RecursionError


@dataclass(frozen=True)
class StoredRun:
    """The run that a model is, or is the scene, model or splats.ply of. Any other model's is empty."""

    model: Path

    @property
    def path(self) -> Path:
        return self.model.parent if self.model.name in SCENE_FILES else self.model

    @cached_property
    def _summary(self) -> dict[str, Any]:
        with suppress(*_DAMAGED):
            summary = dict(json.loads((self.path / SUMMARY).read_bytes()))
            return summary | {"settings": dict(summary["settings"])}
        return {}

    @property
    def _capture_summary(self) -> dict[str, Any]:
        return self._summary if "held_out" in self._summary and (self.path / SCENE_FILE).is_file() else {}

    @property
    def image_summary(self) -> dict[str, Any]:
        """The summary, if the run was fitted to an image. A .g2d file is the run's only if it had a `bpp`."""
        summary = self._summary
        is_own = not is_g2d(self.model) or "bpp" in summary
        has_paths = {"target", "mask"} <= summary.get("settings", {}).keys()
        return summary if is_own and has_paths and "held_out" not in summary else {}

    @property
    def settings(self) -> dict[str, Any]:
        """Those of a capture's run."""
        return dict(self._capture_summary.get("settings", {}))

    @property
    def capture(self) -> Path | None:
        """The folder in the run that it was trained on, if it posed its target itself."""
        with suppress(*_DAMAGED):
            return self.path / Path(self._capture_summary["poses"]["output"]).name
        return None

    @property
    def mask_count(self) -> int | None:
        """How many of its training views had a mask, if its summary says."""
        count = self._capture_summary.get("masks")
        return count if isinstance(count, int) else None

    @property
    def has_outline(self) -> bool:
        """Whether its photos had alpha or depth maps, which tell a backdrop from the subject."""
        with suppress(*_DAMAGED):
            summary = self._capture_summary
            # Where the summary does not say, a white background was the default for photos with alpha.
            has_alpha = summary.get("alpha", read_source(self.path).spec.image.background == [1.0])
            return bool(has_alpha or summary["priors"]["depth"])
        return False

    def find_captures(self, folders: Iterable[Path] = ()) -> list[Path]:
        """Its capture and any copy: in the run, where the typed path leads from here or from above the run.

        One that has the summary's `photo` is known to be its own, and may also be among `folders`. If none
        has, any of the others may be.
        """
        guesses = [self.capture] if self.capture else []
        with suppress(*_DAMAGED):
            typed = Path(expand_user(self.settings["target"]))
            above = (*self.path.resolve().parents, *self.path.absolute().parents)
            guesses += [typed, *(folder / typed for folder in above)]
        candidates = dict.fromkeys((*guesses, *folders))
        known = [path for path in candidates if self._has_photo(path) and is_capture(path)]
        return list({path.resolve(): path for path in known or filter(is_capture, guesses)}.values())

    def _has_photo(self, capture: Path) -> bool:
        with suppress(*_DAMAGED):
            photo = self._capture_summary["photo"]
            return is_unchanged(capture_root(capture) / photo["path"], int(photo["crc32"]))
        return False

    @cached_property
    def cameras(self) -> dict[tuple[str, str | None], dict[str, Any]]:
        """The records of cameras.json, by the photo's name and a panorama's face."""
        with suppress(*_DAMAGED):
            records = json.loads((self.path / CAMERAS_FILE).read_bytes())["cameras"] if self.settings else ()
            return {(record["name"], record.get("face")): record for record in map(dict, records)}
        return {}

    def defaults(self) -> Overrides:
        """The options that hold for the model unless others are given, lest its score mean something else."""
        values = {f"fit.{key}": self.settings.get(key) for key in _KEPT_OPTIONS}
        if self.settings and self.model.name == SPLATS_FILE:
            values["image.background"] = read_source(self.path).spec.image.background or "transparent"
        given = {key: value for key, value in values.items() if value is not None}
        return overrides_from_values(given, str(self.path / SUMMARY))
