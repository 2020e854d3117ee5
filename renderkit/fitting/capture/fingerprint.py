"""The checksum by which a resumed run knows its capture."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

from renderkit.fitting.capture.plates import Plate, checksum_of
from renderkit.fitting.capture.site import Site
from renderkit.fitting.capture.sweep import parallax_depth
from renderkit.primitives.similarity import Doubles

Views = tuple[Sequence[Plate], Sequence[Plate]]
"""Those that train, and those held out."""


def site_and_fingerprint(
    views: Views, points: Doubles | None, background: list[float] | None, stored: int | None
) -> tuple[Site, int]:
    """The coordinates to train in, and the run's fingerprint. `stored` is that of a checkpoint to resume.

    A checkpoint of release 0.1 keeps both as that release made them: it placed the subject by the optical
    axes wherever the principal point was, and knew only the masks in `masks` and in `mask_path`.
    """

    def fingerprint(site: Site, sums: object) -> int:
        cloud = None if points is None else checksum_of(points)
        return zlib.crc32(repr((sums, cloud, checksum_of(site.to_capture.matrix()), background)).encode())

    site = Site.of(views[0], points, parallax_depth)
    current = fingerprint(site, [[(one.checksums, one.shot.crop_radius) for one in part] for part in views])
    if stored is None or stored == current:
        return site, current
    on_axis = Site.of([_centred(plate) for plate in views[0]], points, parallax_depth)
    for masks in (True, False):
        sums = [[one.checksums[bool(masks and one.shot.mask)] for one in part] for part in views]
        if stored == fingerprint(on_axis, sums):
            return on_axis, stored
    return site, current


def _centred(plate: Plate) -> Plate:
    width, height = plate.lens.size
    return replace(plate, lens=replace(plate.lens, cx=width / 2, cy=height / 2))
