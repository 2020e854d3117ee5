"""A capture's views and coordinates as renderkit 0.1.0 had them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from renderkit.fitting.capture.fingerprint import capture_fingerprint
from renderkit.fitting.capture.plates import Plate
from renderkit.fitting.capture.site import Site
from renderkit.fitting.capture.views import Views, is_hidden
from renderkit.geometry.sim3 import Float64Array

# All that `parallax_depth` could return. Which it did depends on the photos' colours and masks.
_PARALLAX_DEPTHS = np.geomspace(0.25, 200, 64).astype(np.float32).tolist()


def _is_in_masks_folder(mask: Path) -> bool:
    in_folder = any(part.lower().startswith("masks") for part in mask.parent.parts)
    return in_folder and not mask.stem.lower().endswith((".mask", "_mask"))


# Which of the masks it found: all, as with `mask_path`; those in `masks` under their photos' names; or none.
_FOUND_MASKS: tuple[Callable[[Path], bool], ...] = (lambda _: True, _is_in_masks_folder, lambda _: False)


def legacy_views(
    views: Views, points: Float64Array | None, background: list[float] | None, fingerprint: int
) -> tuple[Views, Site] | None:
    """The views and the site that have this fingerprint, or None if it is another capture's.

    Masks that were not found then are used, unless they would take a whole view out of the optimiser's state.
    """
    for was_found in _FOUND_MASKS:
        masked = {
            one.shot for part in views for one in part if one.shot.mask_path and was_found(one.shot.mask_path)
        }
        trained, held_out = (
            [one for one in part if not (one.shot in masked and is_hidden(one))] for part in views
        )
        sums = [[one.checksums[one.shot in masked] for one in part] for part in (trained, held_out)]
        for site in _sites(trained, points) if trained else ():
            if capture_fingerprint(sums, points, site, background) != fingerprint:
                continue
            if kept := {one.shot for one in trained if is_hidden(one)}:
                problem = "that hide all of their photos, as the fit began with those photos"
                warnings.warn(f"ignored {len(kept):,} mask(s) {problem}", stacklevel=2)
            return (
                [replace(one, mask=None) if one.shot in kept else one for one in views[0]],
                views[1],
            ), site
    return None


def _sites(plates: Sequence[Plate], points: Float64Array | None) -> Iterator[Site]:
    """Those that it may have chosen. It followed the optical axes, wherever the principal points were."""
    centred = [
        replace(one, lens=replace(one.lens, cx=one.lens.size[0] / 2, cy=one.lens.size[1] / 2))
        for one in plates
    ]
    depths = iter(_PARALLAX_DEPTHS)
    for _ in _PARALLAX_DEPTHS:
        yield Site.of(centred, points, lambda *_: next(depths))
