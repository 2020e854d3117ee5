"""The names of devices, which are checked before torch is imported."""

import re

from renderkit.errors import InputError


def parse_device(name: object) -> tuple[str, int | None]:
    """Splits `auto`, `cpu`, `cuda` or `cuda:N`, in any case, into its kind and its index."""
    if not (match := re.fullmatch(r"(auto|cpu|cuda)|(cuda):([0-9]{1,9})", str(name).lower())):
        raise InputError(f"device: expected auto, cpu, cuda or cuda:N, got {str(name)!r}")
    return (match[1], None) if match[1] else (match[2], int(match[3]))
