"""Exit codes, and the code and message that each kind of exception gets."""

import errno
from enum import IntEnum

from renderkit.errors import InputError, MachineError


class ExitCode(IntEnum):
    """What the process tells its caller."""

    OK = 0
    IMAGES_DIFFER = 1
    BAD_INPUT = 2
    MACHINE_FAILED = 3
    INTERRUPTED = 130


_BAD_PATH_ERRNOS = {errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EISDIR, errno.EEXIST}
_BAD_PATH_ERRNOS |= {errno.ENAMETOOLONG, errno.ELOOP, errno.EROFS}


def explain_exception(error: Exception) -> tuple[ExitCode, str]:
    """Returns the exit code for an exception, and a message in the user's terms."""
    if isinstance(error, InputError):
        return ExitCode.BAD_INPUT, str(error)
    if isinstance(error, MachineError):
        return ExitCode.MACHINE_FAILED, str(error)
    if isinstance(error, OSError):
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return ExitCode.BAD_INPUT if error.errno in _BAD_PATH_ERRNOS else ExitCode.MACHINE_FAILED, message
    if isinstance(error, MemoryError) or any(
        text in str(error) for text in ("out of memory", "allocate memory")
    ):
        return ExitCode.MACHINE_FAILED, "out of memory; try a smaller size or count, or another --device"
    advice = "Run it again with --debug for the traceback."
    return ExitCode.MACHINE_FAILED, f"{type(error).__name__}: {error}\n{advice}"
