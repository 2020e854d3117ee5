"""NumPy's .npy files."""

import threading
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.files import require_file

# `catch_warnings` on two threads at once would leave all later warnings ignored.
_LOCK = threading.Lock()


def open_npy(path: Path, what: str) -> NDArray[Any]:
    """Maps an array of real numbers, without reading it. `what` says what it is to hold, for messages."""
    require_file(path)
    try:
        with _LOCK, warnings.catch_warnings(action="ignore"):  # NumPy's and Python's, about the header's text
            stored: NDArray[Any] = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # a damaged header raises whatever Python's own parser does
        raise InputError(f"{path}: is not a whole .npy file of numbers ({error!s:.200})") from error
    if stored.dtype.kind not in "biuf":
        raise InputError(f"{path}: holds {stored.dtype}, and {what} holds real numbers")
    return stored
