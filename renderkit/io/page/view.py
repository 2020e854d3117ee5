"""The camera and the background with which a page opens."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from renderkit.io.splats.data import Vector


@dataclass(frozen=True)
class PageView:
    """A pinhole camera and a background, in the coordinates of the splats that they show."""

    position: "Vector"
    look_at: "Vector"
    """The orbit's pivot."""
    up: "Vector"
    """The orbit's axis."""
    fov_y: float
    """The vertical field of view, in degrees."""
    aspect: float
    """The width over the height of the scene's image, all of which the page keeps in view in any window."""
    background: "Vector"
    """sRGB, from 0 to 1."""
    near: float | None = None
    """The near plane. None is 1% of the distance to `look_at`."""
    far: float | None = None
    """The far plane, if there is one."""
