"""The checksum by which a resumed run knows its capture."""

import zlib
from collections.abc import Sequence

from renderkit.fitting.capture.plates import checksum_of
from renderkit.fitting.capture.site import Site
from renderkit.geometry.sim3 import Float64Array


def capture_fingerprint(
    sums: Sequence[Sequence[object]], points: Float64Array | None, site: Site, background: list[float] | None
) -> int:
    """`sums` identify each view that trains, and each that is held out."""
    cloud = None if points is None else checksum_of(points)
    return zlib.crc32(repr((sums, cloud, checksum_of(site.to_capture.matrix()), background)).encode())
