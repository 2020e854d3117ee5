"""What a run needs of the thing that it fits, be that a picture or a capture."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch

from renderkit.io.threads import Submit
from renderkit.primitives.stepper import Stepper
from renderkit.scene.module import Scene
from renderkit.scene.schema import FitSpec
from renderkit.scene.source import SceneSource


class Task(ABC):
    CHOSEN: ClassVar[tuple[str, ...]] = ("count", "steps")
    """The keys of `fit` whose defaults a resumed run keeps, though it be on another device."""

    source: SceneSource
    fit: FitSpec
    """With the defaults filled in."""
    device: torch.device
    inputs: tuple[Path, ...]
    """The files that it was read from."""
    data_range: float = 1.0

    @abstractmethod
    def fingerprint(self) -> int:
        """A checksum of all that was read. Call it before any step."""

    def settings(self) -> dict[str, Any]:
        """Those that a resumed run must share."""
        return self.fit.model_dump(mode="json")

    def rehearse(self) -> None:  # noqa: B027
        """Start-up that is not to count as the fit's time."""

    @abstractmethod
    def start(self) -> tuple[Scene, Stepper]: ...

    @abstractmethod
    def fit_psnr(self, scene: Scene) -> float:
        """What `fit.psnr` is held against."""

    @abstractmethod
    def conclude(self, scene: Scene, folder: Path | None, later: Submit, *, finished: bool) -> dict[str, Any]:
        """Returns the scores and `size` for the summary, and writes the result's pictures, now or `later`.

        The scene's arrays are being saved meanwhile, and must keep their values.
        """
