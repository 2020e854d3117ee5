"""The viewer's tools for a scene of 3D Gaussians: a crop box, an opacity threshold, and export."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

import numpy as np
import torch
import viser

from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.primitives.base3d import MAX_DISTANCE
from renderkit.primitives.gaussians3d.model import Gaussians3D
from renderkit.reconstruct.options import parse_numbers
from renderkit.viewer.crop_box import CropBox
from renderkit.viewer.export import SUFFIXES, Download, Exporter, SplatFilter
from renderkit.viewer.panel import RECOVERABLE_ERRORS, format_error, preformatted
from renderkit.viewer.transform import ViewerTransform

# The box starts as a cube about the pivot, this fraction of the view's height, with its gizmos in view.
_BOX_FRACTION = 0.6
# Its corners keep this many digits of that size.
_DIGITS = 3
_OPACITY_DIGITS = 2

Models = Mapping[str, Gaussians3D]


class CleaningTools:
    """One client's tools. Viser's threads only set flags here, and `update` acts on them."""

    def __init__(
        self, client: viser.ClientHandle, exporter: Exporter, pool: ThreadPool, wake: Callable[[], None],
        models: Models, transform: ViewerTransform,
    ) -> None:  # fmt: skip
        self.client, self.exporter, self.pool, self.wake = client, exporter, pool, wake
        self.filter = SplatFilter()
        self.filtered: list[Gaussians3D] | None = None
        """The objects with the dropped splats made transparent, or None if there is no filter."""
        self._models: Models = {}
        self._box: CropBox | None = None
        self._wants_download = False
        self._export: AsyncResult[Download] | None = None

        to_object = next(iter(models.values())).to_world.inverse()
        size = _BOX_FRACTION * transform.height * to_object.scale
        self._decimals = _DIGITS - math.ceil(math.log10(size))
        self._corners = self._round(to_object.apply(transform.pivot) + size * np.array([[-0.5], [0.5]]))
        gui, self._folder = client.gui, client.gui.add_folder("Clean and export")
        with self._folder:
            self._crop = gui.add_checkbox("Crop", False, hint="Drag an arrow to move a face of the box")
            # Text, as viser's number fields drop the sign while -0.5 is typed.
            self._fields = [
                gui.add_text(label, _format_corner(corner), hint="X, Y, Z", visible=False)
                for label, corner in zip(("Lowest", "Highest"), self._corners, strict=True)
            ]
            self._opacity = gui.add_slider("Min. opacity", 0.0, 1.0, 10**-_OPACITY_DIGITS, 0.0)
            self._kept = gui.add_html("")
            self._suffix = gui.add_dropdown("Format", SUFFIXES)
            self._button = gui.add_button("Download")
            self._report, self._command = gui.add_html(""), gui.add_html("")
        inputs: list[viser.GuiInputHandle[Any]] = [self._crop, *self._fields, self._opacity, self._suffix]
        for handle in inputs:
            handle.on_update(lambda _: wake())
        self._button.on_click(lambda _: self._request_download())
        self._typed = [field.value for field in self._fields]

    def update(self, models: Models, transform: ViewerTransform) -> None:
        """Reads the controls, filters the objects if anything has changed, and starts or ends an export."""
        self._update_corners(models, transform)
        opacity = round(self._opacity.value, _OPACITY_DIGITS)
        crop = tuple(np.sort(self._corners, 0).flatten().tolist()) if self._is_cropping(models) else None
        splat_filter = SplatFilter(crop, opacity if 0 < opacity <= 1 else None)
        if splat_filter != self.filter or models is not self._models:
            self.filter, self._models = splat_filter, models
            self._apply_filter()
        suffix = self._suffix.value if self._suffix.value in SUFFIXES else SUFFIXES[0]  # it ends a path
        self._command.content = preformatted("command", self.exporter.command(self.filter, suffix))
        self._update_export(suffix)

    def remove(self) -> None:
        self._folder.remove()
        if self._box:
            self._box.remove()

    def _is_cropping(self, models: Models) -> bool:
        return bool(self._crop.value and _shared_to_world(models))

    def _round(self, corners: Float64Array) -> Float64Array:
        return np.asarray(corners.clip(-MAX_DISTANCE, MAX_DISTANCE).round(self._decimals) + 0.0)

    def _update_corners(self, models: Models, transform: ViewerTransform) -> None:
        """Takes the corners from the fields or the gizmos, whichever changed, and shows them in the other."""
        to_world, is_cropping = _shared_to_world(models), self._is_cropping(models)
        self._crop.visible = to_world is not None
        for field in self._fields:
            field.visible = is_cropping
        if (typed := [field.value for field in self._fields]) != self._typed:
            self._typed = typed
            with suppress(ValueError):  # until it is typed in full
                self._corners = self._round(np.array([parse_numbers("X,Y,Z", text) for text in typed]))
        to_browser = transform.to_browser if is_cropping else None
        placement = to_browser.compose(to_world) if to_browser and to_world else None
        if self._box and self._box.to_browser != placement:
            self._box.remove()
            self._box = None
        if not placement:
            return
        self._box = self._box or CropBox(self.client.scene, placement, self.wake)
        corners = np.sort(self._corners, 0)
        if not np.array_equal(dragged := self._round(self._box.apply_drags(corners)), corners):
            self._corners = corners = dragged
            self._typed = [*map(_format_corner, corners)]
            for field, text in zip(self._fields, self._typed, strict=True):
                field.value = text  # type: ignore[misc]
        self._box.show(corners)

    def _apply_filter(self) -> None:
        models = list(self._models.values())
        masks = [_keep_mask(model, self.filter) for model in models]
        self.filtered = [*map(_masked, models, masks)] if any(self.filter) else None
        kept, total = sum(int(mask.sum()) for mask in masks), sum(map(len, masks))
        self._kept.content = preformatted("kept", f"Keeps {kept:,} of {total:,} splats")

    def _request_download(self) -> None:
        self._wants_download = True
        self.wake()

    def _update_export(self, suffix: str) -> None:
        if self._wants_download and not self._export:
            self._export = self.pool.apply_async(self.exporter.export, (self.filter, suffix))
            self._report.content = preformatted("export", f"Writing {self.exporter.file_name(suffix)}...")
        self._wants_download = False
        if self._export and self._export.ready():
            job, self._export = self._export, None
            try:
                name, content, report = job.get()
            except RECOVERABLE_ERRORS as error:
                self._report.content = preformatted("export", format_error(error), is_error=True)
            else:
                self.client.send_file_download(name, content, save_immediately=True)
                self._report.content = preformatted("export", report)
        self._button.disabled = self._export is not None


def _format_corner(corner: Float64Array) -> str:
    return ", ".join(np.format_float_positional(value, trim="-") for value in corner)


def _shared_to_world(models: Models) -> Similarity | None:
    """The objects' transform, if they have the same: `--crop` is in each object's own coordinates."""
    first, *others = {model.to_world for model in models.values()}
    return None if others else first


def _keep_mask(model: Gaussians3D, splat_filter: SplatFilter) -> torch.Tensor:
    """The splats that `convert` keeps, by the same comparisons in float32."""
    keep = model.opacities >= (splat_filter.min_opacity or 0)
    if splat_filter.crop:
        lowest, highest = model.means.new_tensor(splat_filter.crop).view(2, 3)
        keep &= ((lowest <= model.means) & (model.means <= highest)).all(1)
    return keep


def _masked(model: Gaussians3D, keep: torch.Tensor) -> Gaussians3D:
    """A copy that shares all the arrays but the opacities, which are 0 where a splat is not kept."""
    return type(model)(model.spec, model.arrays() | {"opacities": model.opacities * keep})
