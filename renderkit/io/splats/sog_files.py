"""Where a SOG's files are: in a ZIP, or loose beside their meta.json."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from renderkit.errors import InputError, describe_first_bytes, join_truncated, quote_excerpt
from renderkit.io.splats.formats import SOG_META_NAME
from renderkit.io.splats.manifest import find_beside, relative_name
from renderkit.io.splats.sog_decode import ReadFile
from renderkit.limits import check_bytes

# The other methods have no bound on what one read unpacks.
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    OSError,
    ValueError,
    RuntimeError,
    OverflowError,
)


def is_loose(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def is_zipped_sog(path: Path) -> bool:
    """Whether a ZIP holds a meta.json and a WebP, as a SOG does."""
    with suppress(*_ZIP_ERRORS), zipfile.ZipFile(path) as archive:
        names = [name.lower() for name in archive.namelist()]
        return all(any(name.endswith(end) for name in names) for end in (SOG_META_NAME, ".webp"))
    return False


@contextmanager
def open_sog(path: Path) -> Iterator[tuple[ReadFile, str]]:
    """Gives a reader of the files of a .sog or a loose meta.json, and the meta.json's name."""
    if is_loose(path):

        def read_loose(name: str, max_bytes: int) -> bytes:
            file = path if name == path.name else find_beside(path, name)
            check_bytes(file.stat().st_size, max_bytes, file)
            return file.read_bytes()

        yield read_loose, path.name
        return
    with path.open("rb") as file:
        head = file.peek()
        with _zip_errors(path, f"; it {describe_first_bytes(head)}"):
            archive = zipfile.ZipFile(file)
        members = {
            member.filename.replace("\\", "/").removeprefix("./"): member for member in archive.filelist
        }
        meta = _find_meta(path, list(members))

        def read_member(name: str, max_bytes: int) -> bytes:
            if not (member := members.get(str(meta.parent / relative_name(name, path)))):
                raise InputError(f"{path}: lacks {quote_excerpt(name)}, which its {meta.name} names")
            check_bytes(member.file_size, max_bytes, f"{path}: {quote_excerpt(name)}")
            if member.compress_type not in _ZIP_METHODS:
                raise InputError(
                    f"{path}: {quote_excerpt(name)} is neither stored nor deflated; unpack the ZIP"
                )
            with _zip_errors(path), archive.open(member) as stream:
                return stream.read(member.file_size)

        yield read_member, meta.name


def _find_meta(path: Path, names: list[str]) -> PurePosixPath:
    """The outermost meta.json of a ZIP, which may have been made from the SOG's folder."""
    found = [file for file in map(PurePosixPath, names) if file.name.lower() == SOG_META_NAME]
    depth = min((len(file.parts) for file in found), default=0)
    found = [file for file in found if len(file.parts) == depth]
    if len(found) != 1:
        listed = join_truncated(map(quote_excerpt, map(str, found)))
        problem = f"several SOGs ({listed}); unpack it, and name one" if found else f"no {SOG_META_NAME}"
        raise InputError(f"{path}: is a ZIP archive with {problem}")
    return found[0]


@contextmanager
def _zip_errors(path: Path, detail: str = "") -> Iterator[None]:
    try:
        yield
    except _ZIP_ERRORS as error:
        raise InputError(f"{path}: is truncated, or is not a SOG's ZIP archive ({error}){detail}") from None
