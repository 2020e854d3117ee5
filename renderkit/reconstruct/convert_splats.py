"""`convert` for splats: filters each input, brings them to one frame, merges them and writes the result.

Torch is imported only for a scene, a transform, a SOG or a page, or the filters that weigh splats.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from renderkit.errors import InputError
from renderkit.geometry.sim3 import Similarity
from renderkit.io import DEFAULT_SPZ_AXES
from renderkit.io.page import PAGE_SUFFIX
from renderkit.io.splats import DEFAULT_UP, Splats, select_output_format, write_splats
from renderkit.io.splats.formats import Format
from renderkit.io.writing import OutputPolicy
from renderkit.reconstruct.inputs import SplatInput, SplatSource, read_input
from renderkit.reconstruct.options import ConvertOptions
from renderkit.reconstruct.selection import Selection, require_rows
from renderkit.scene.screen_filter import majority_filter

_PAGE = Format("html", PAGE_SUFFIX, "renderkit.io.page", stores_up=True)
# Writing fewer splats than this takes too little time to report.
_MIN_REPORTED_COUNT = 100_000


def _output_format(output: Path) -> Format:
    if output.suffix.lower() == PAGE_SUFFIX:
        return _PAGE
    try:
        return select_output_format(output)
    except InputError as error:
        raise InputError(f"{error}, {PAGE_SUFFIX}") from None


def check_splat_output(output: Path, options: ConvertOptions) -> None:
    """Raises an `InputError` unless splats can be written with this suffix and these options."""
    if _output_format(output).name != "spz" and options.spz_axes_out:
        raise InputError(f"{options.label('spz_axes_out')}: is for an SPZ file, and {output} is not one")


def needs_torch(sources: list[SplatSource], output: Path, options: ConvertOptions) -> bool:
    """Whether the conversion will run kernels, or read a scene."""
    is_clustered = _output_format(output).name in ("sog", _PAGE.name)
    return bool(options.clean or options.count or is_clustered or any(source.scene for source in sources))


def convert_splats(
    sources: list[SplatSource],
    output: Path,
    options: ConvertOptions,
    policy: OutputPolicy,
    device: str,
    progress: Callable[[float, str], None],
) -> tuple[dict[str, Any], list[Selection]]:
    """Writes the output. Returns the summary's keys that describe it, and each input's selection."""
    inputs = [read_input(source, options) for source in sources]
    output_format, paths = _output_format(output), [source.path for source in sources]
    keeps_up = output_format.stores_up and (options.frame == "scene" or not inputs[0].scene)
    up = inputs[0].splats.up if keeps_up else DEFAULT_UP
    transforms = [_to_output(item, inputs[0], up, options) for item in inputs]
    selections, summary = [_select(item, options) for item in inputs], dict[str, Any]()
    require_rows(selections, paths, "splat", options)
    if options.clean or options.count:
        from renderkit.reconstruct.pruning import prune

        summary["views"] = prune(inputs, selections, options, device, progress)
        require_rows(selections, paths, "splat", options)
    parts = {
        str(path): _bake(item.splats, selection, transform, options.degree)
        for path, item, selection, transform in zip(paths, inputs, selections, transforms, strict=True)
        if selection.count
    }
    splats = replace(_merge(parts), up=up)
    if not (all(transform.is_identity for transform in transforms) or splats.finite().all()):
        raise InputError(f"{output}: the transform takes some splats beyond the range of 32 bits")
    if options.translate and np.median(np.spacing(np.abs(splats.means).max(1)) / splats.scales.max(1)) > 1:
        problem = f"loses detail, as {options.label('translate')} goes too far from the origin for 32 bits"
        warnings.warn(f"{output}: {problem}", stacklevel=4)
    if splats.count >= _MIN_REPORTED_COUNT and needs_torch(sources, output, options):
        progress(0, "writing")
    if output_format is _PAGE:
        from renderkit.io.page import write_page
        from renderkit.reconstruct.page_camera import opening_view

        unrotated = options.model_copy(update={"rotate": None})
        levels = [_to_output(item, inputs[0], up, unrotated) for item in inputs]
        view = opening_view(inputs, transforms, levels, splats)
        write_page(output, splats, view, policy, title=output.stem, device=device)
    else:
        axes = options.spz_axes_out or DEFAULT_SPZ_AXES
        write_splats(output, splats, policy, spz_axes=axes, known_finite=True, device=device)
    degree = splats.degree if output_format.stores_sh else 0
    return {"format": output_format.name, "count": splats.count, "degree": degree, **summary}, selections


def _select(item: SplatInput, options: ConvertOptions) -> Selection:
    """Applies the filters that look at one splat at a time."""
    selection = Selection(item.splats.finite(), item.source.path, "splat")
    selection.crop(item.crop_means, options)
    if options.min_opacity:
        selection.drop("opacity", item.splats.opacities < options.min_opacity)
    return selection


def _to_output(
    item: SplatInput, first: SplatInput, up: tuple[float, ...], options: ConvertOptions
) -> Similarity:
    """The transform from an input's splats to the output's, which have that `up`.

    The options' transform acts in the first input's own coordinates: a file's, or a scene's with y up.
    """
    if options.frame == "capture":
        if not item.scene:  # a file is taken to be in the capture's coordinates already
            return options.transform
        from renderkit.scene.export import TO_FILE_UP, capture_frame

        option = f"{options.label('frame')} capture"
        to_capture = capture_frame(item.scene, item.source.path, option, options.transform)
        return to_capture.compose(TO_FILE_UP.inverse())
    transform = first.to_upright.compose(options.transform).compose(first.to_upright.inverse())
    return Similarity.upright(up).inverse().compose(transform).compose(Similarity.upright(item.splats.up))


def _bake(splats: Splats, selection: Selection, transform: Similarity, degree: int | None) -> Splats:
    """The selected splats, with their SH up to `degree`, under the transform."""
    if not selection.keep.all():
        splats = splats.select(selection.keep)
    if degree is not None:
        splats = splats.truncate_sh(degree)
    if transform.is_identity:
        return splats
    from renderkit.scene.export import transform_splats

    return transform_splats(splats, transform)


def _merge(parts: dict[str, Splats]) -> Splats:
    """Concatenates named sets of splats, under the screen-space filter that most of the splats have."""
    if len(parts) == 1:
        return next(iter(parts.values()))
    filters = {name: ((part.antialiased, part.blur), part.count) for name, part in parts.items()}
    return Splats.concatenate([*parts.values()], *majority_filter(filters, "inputs"))
