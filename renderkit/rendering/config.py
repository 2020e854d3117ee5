"""The options of a render. Importing this loads neither NumPy nor pydantic, as `--help` needs it."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from renderkit.errors import InputError, suggestion
from renderkit.limits import check_time

if TYPE_CHECKING:
    from renderkit.ops import Camera

OUTPUTS = ("color", "alpha", "depth", "surface_depth", "normal")
DEFAULT_FPS = 30.0
FULL_TURN = "full"
NAME_PLACEHOLDER = "{name}"

CamerasOption: TypeAlias = "str | os.PathLike[str] | Camera | Sequence[Camera]"


@dataclass(frozen=True)
class RenderConfig:
    """What to render of a scene, under the names of the options. None is an option that was not given."""

    outputs: Sequence[str] = ("color",)
    size: tuple[int, int] | None = None
    scale: float | None = None
    at: float | None = None
    """In seconds."""
    cameras: "CamerasOption | None" = None
    orbit: float | None = None
    """The seconds that an orbit takes."""
    swing: float | str | None = None
    """A number of degrees, or `FULL_TURN`."""
    elevation: float | None = None
    """In degrees."""
    fps: float | None = None
    overwrite: bool = False
    prefix: str = ""
    """What messages put before an option's name: `--` on the command line."""

    def __post_init__(self) -> None:
        for name in self.outputs or [""]:
            if name not in OUTPUTS:
                raise self.error("outputs", f"unknown output {name!r}{suggestion(str(name), OUTPUTS)}")
        if self.at is not None:
            check_time(self.at, f"{self.prefix}at")
        if self.orbit is not None and not 0 < self.orbit < math.inf:
            raise self.error("orbit", f"expected a positive number of seconds, got {self.orbit!r}")
        if self.elevation is not None and not -90 <= self.elevation <= 90:
            raise self.error("elevation", f"expected -90 to 90 degrees, got {self.elevation!r}")
        if self.swing not in (None, FULL_TURN) and (isinstance(self.swing, str) or not 0 < self.swing <= 360):
            expected = f"more than 0 and at most 360 degrees, or {FULL_TURN}"
            raise self.error("swing", f"expected {expected}, got {self.swing!r}")
        for first, second in (("scale", "size"), ("orbit", "cameras"), ("elevation", "cameras")):
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise self.error(first, f"not allowed with {self.prefix}{second}")
        if self.swing is not None and self.orbit is None:
            raise self.error("swing", f"needs {self.prefix}orbit SECONDS, the time to go there and back")

    def error(self, option: str, problem: str) -> InputError:
        return InputError(f"{self.prefix}{option}: {problem}")

    def camera_keys(self) -> dict[str, Any]:
        """The keys of the scene's camera that the options replace."""
        keys: dict[str, Any] = {} if self.elevation is None else {"elevation": self.elevation}
        return (
            keys if self.swing is None else keys | {"swing": None if self.swing == FULL_TURN else self.swing}
        )
