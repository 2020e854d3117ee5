"""The crop box in the browser: its edges, and a gizmo on each face that drags it along its axis."""

from collections.abc import Callable
from itertools import combinations, product

import numpy as np
import viser

from renderkit.geometry.sim3 import Float64Array, Similarity

_COLOR = 255, 200, 40
_GIZMO_PIXELS, _GIZMO_LINE_PIXELS, _EDGE_PIXELS = 50, 5, 1.5
# A corner is the side, 0 or 1, that it takes on each axis. An edge joins two that differ on one axis.
_EDGES = np.array(
    [pair for pair in combinations(product((0, 1), repeat=3), 2) if np.abs(np.subtract(*pair)).sum() == 1]
)


class CropBox:
    """One client's box. Corners are `(2, 3)`, the lowest and then the highest, in object coordinates."""

    def __init__(self, scene: viser.SceneApi, to_browser: Similarity, on_drag: Callable[[], None]) -> None:
        self.to_browser, self._on_drag = to_browser, on_drag
        self._shown: Float64Array | None = None
        self._dragged: dict[tuple[int, int], Float64Array] = {}
        """The gizmos' new positions by side and axis, which viser's thread adds."""
        self._held: tuple[int, int] | None = None
        self._edges = scene.add_line_segments(
            "/crop/edges", np.zeros(_EDGES.shape), _COLOR, thickness=_EDGE_PIXELS, thickness_units="screen"
        )
        self._gizmos = {face: self._add_gizmo(scene, *face) for face in product(range(2), range(3))}

    def _add_gizmo(self, scene: viser.SceneApi, side: int, axis: int) -> viser.TransformControlsHandle:
        outwards = Similarity() if side else Similarity.from_axis_angle(np.eye(3)[axis - 1], 180)
        gizmo = scene.add_transform_controls(
            f"/crop/{side}{axis}", _GIZMO_PIXELS, line_width=_GIZMO_LINE_PIXELS, fixed=True,
            active_axes=(axis == 0, axis == 1, axis == 2), disable_sliders=True, disable_rotations=True,
            depth_test=False, wxyz=np.array(self.to_browser.compose(outwards).quat),
        )  # fmt: skip

        @gizmo.on_update
        async def _(event: viser.TransformControlsEvent) -> None:  # a coroutine gets the phases in order
            self._held = None if event.phase == "end" else (side, axis)
            self._dragged[side, axis] = gizmo.position
            self._on_drag()

        return gizmo

    def apply_drags(self, corners: Float64Array) -> Float64Array:
        """The corners, with the faces that were dragged since the last call. None passes its opposite."""
        corners = corners.copy()
        while self._dragged:
            (side, axis), position = self._dragged.popitem()
            value, opposite = self.to_browser.inverse().apply(position)[axis], corners[1 - side, axis]
            if np.isfinite(value):
                corners[side, axis] = max(value, opposite) if side else min(value, opposite)
            self._shown = None
        return corners

    def show(self, corners: Float64Array) -> None:
        """Draws the box, and centres each gizmo on its face, but for one that is being dragged."""
        if self._shown is not None and np.array_equal(corners, self._shown):
            return
        self._shown = corners
        self._edges.points = self.to_browser.apply(corners[_EDGES, range(3)]).astype(np.float32)
        for (side, axis), gizmo in self._gizmos.items():
            if (side, axis) != self._held:
                center = np.where(np.arange(3) == axis, corners[side], corners.mean(0))
                gizmo.position = self.to_browser.apply(center)

    def remove(self) -> None:
        for handle in (self._edges, *self._gizmos.values()):
            handle.remove()
