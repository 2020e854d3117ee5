"""A re-export of the zstd module."""

from renderkit.io.splats.spz import zstd  # type: ignore[attr-defined]

__all__ = ["zstd"]
