"""The names of devices, which are checked before torch is imported."""

import difflib
import re

from renderkit.errors import InputError

DEVICE_KINDS = ("auto", "cpu", "cuda")


def parse_device(name: object) -> tuple[str, int | None]:
    """Splits `auto`, `cpu`, `cuda` or `cuda:N`, in any case, into its kind and its index."""
    if not (match := re.fullmatch(r"(auto|cpu|cuda)|(cuda):([0-9]{1,9})", str(name).lower())):
        word = str(name).lower().replace("gpu", "cuda")  # which is nearer to `cpu` by its letters
        nearest = difflib.get_close_matches(word, DEVICE_KINDS, n=1)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        raise InputError(f"device: expected auto, cpu, cuda or cuda:N, got {str(name)!r}{hint}")
    return (match[1], None) if match[1] else (match[2], int(match[3]))
