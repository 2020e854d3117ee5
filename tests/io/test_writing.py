"""The rule for writing files: what is replaced, modes, links, devices and syncing."""

import errno
import os
import stat
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from renderkit.errors import InputError
from renderkit.io import marks
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.formats import WRITABLE_SUFFIXES
from renderkit.io.images.reader import read_image
from renderkit.io.images.writer import write_image
from renderkit.io.marks import has_mark
from renderkit.io.writing import OVERWRITE, OutputPolicy, atomic_write, write_text
from tests.sample_images import photo

pytestmark = pytest.mark.usefixtures("cwd")

NOTE, FILE = OutputPolicy("note"), Path("a.txt")


def permissions(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("policy", "replaced"),
    [
        (OutputPolicy(), set()),
        (NOTE, {"empty", "note"}),
        (OVERWRITE, {"empty", "note", "report", "mine"}),
        (OutputPolicy("note", overwrite=True, inputs=(Path("link"),)), {"empty", "report", "mine"}),
    ],
)
def test_what_a_policy_replaces(policy, replaced):
    Path("empty").touch()
    Path("mine").write_text("renderkit note 12345678 is my own text")
    for kind in ("note", "report"):
        write_text(Path(kind), f"{OutputPolicy(kind).mark} and text", OutputPolicy(kind))
    os.link("note", "link")
    for path in map(Path, ("empty", "note", "report", "mine")):
        before = path.read_text()
        if path.name in replaced:
            write_text(path, f"new {policy.mark}", policy)
            assert path.read_text().startswith("new ")
        else:
            with pytest.raises(InputError, match=f"^{path}: "):
                write_text(path, f"new {policy.mark}", policy)
            assert path.read_text() == before


def test_a_file_that_appears_during_the_work_is_kept(cwd):
    with pytest.raises(InputError, match="is there already"), atomic_write(FILE, OutputPolicy()):
        FILE.write_text("mine")
    assert [path.read_text() for path in cwd.iterdir()] == ["mine"]


def test_a_failed_write_keeps_the_old_file_and_names_it(cwd):
    FILE.write_text("old")
    with pytest.raises(OSError, match=r"No space left: 'a\.txt'"), atomic_write(FILE):
        raise OSError(errno.ENOSPC, "No space left")
    assert [path.read_text() for path in cwd.iterdir()] == ["old"]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o755])
def test_the_mode_is_kept_and_the_new_file_is_never_more_open(mode):
    FILE.write_text("old")
    FILE.chmod(mode)
    with atomic_write(FILE) as temporary:
        assert permissions(temporary) & ~mode == 0
        temporary.write_text("new")
    assert (FILE.read_text(), permissions(FILE)) == ("new", mode)


def test_a_new_file_follows_the_umask():
    before = os.umask(0o027)
    try:
        write_text(FILE, "new")
    finally:
        os.umask(before)
    assert permissions(FILE) == 0o640


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_the_owner_is_kept():
    FILE.write_text("old")
    os.chown(FILE, 1234, 5678)
    write_text(FILE, "new")
    assert (FILE.stat().st_uid, FILE.stat().st_gid) == (1234, 5678)


def test_what_is_write_protected_is_refused_even_with_overwrite():
    FILE.write_text("old")
    FILE.chmod(0o444)
    Path("folder").mkdir(0o555)
    for path in (FILE, Path("folder/new/a.txt")):
        with pytest.raises(InputError, match="is write-protected"):
            write_text(path, "new")
    assert FILE.read_text() == "old" and not any(Path("folder").iterdir())


def test_a_link_stays_and_its_file_is_checked_and_replaced():
    write_text(Path("store/real.txt"), "mine")
    FILE.symlink_to("store/real.txt")
    with pytest.raises(InputError, match="is not an earlier note"):
        NOTE.check(FILE)
    write_text(FILE, "new")
    assert FILE.is_symlink() and Path("store/real.txt").read_text() == "new"
    write_text(FILE, "newer", OutputPolicy(follow_links=False))
    assert (FILE.read_text(), Path("store/real.txt").read_text()) == ("newer", "new")


def test_a_pipe_gets_the_finished_file_and_stays_a_pipe():
    os.mkfifo(pipe := Path("pipe.png"))
    reader = threading.Thread(target=lambda: Path("got.png").write_bytes(pipe.read_bytes()), daemon=True)
    reader.start()
    write_image(pipe, ImageBuffer(photo()), NOTE)
    reader.join()
    assert pipe.is_fifo() and has_mark(Path("got.png"), "note")


def test_a_device_is_written_to_and_not_replaced():
    primary, secondary = os.openpty()
    try:
        write_text(terminal := Path(os.ttyname(secondary)), "text", OutputPolicy())
        assert os.read(primary, 4) == b"text" and terminal.is_char_device()
    finally:
        os.close(primary)
        os.close(secondary)


def test_the_file_is_synced_before_the_rename_and_its_folder_after(monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor), FILE.exists())))
    write_text(FILE, "text")
    (file, renamed_before), (folder, renamed_after) = synced
    assert (file.st_ino, file.st_size, renamed_before) == (FILE.stat().st_ino, 4, False)
    assert (folder.st_ino, renamed_after) == (Path().stat().st_ino, True)


@pytest.mark.parametrize("suffix", WRITABLE_SUFFIXES)
def test_the_mark_changes_no_pixel(suffix):
    plain, marked = Path(f"plain{suffix}"), Path(f"marked{suffix}")
    write_image(plain, ImageBuffer(photo()))
    write_image(marked, ImageBuffer(photo()), NOTE)
    assert (has_mark(plain, "note"), has_mark(marked, "note")) == (False, True)
    np.testing.assert_array_equal(read_image(marked).pixels, read_image(plain).pixels)


def test_an_edited_image_loses_the_mark_though_it_keeps_the_metadata():
    write_image(path := Path("a.png"), ImageBuffer(photo()), NOTE)
    with Image.open(path) as image:  # which checks the CRC of the mark's chunk
        chunks = PngImagePlugin.PngInfo()
        chunks.add_text("Software", image.info["Software"])
        edited = image.rotate(180)
    edited.save(path, pnginfo=chunks)
    assert b"renderkit note " in path.read_bytes() and not has_mark(path, "note")


@given(st.integers(0, 30), st.integers(4, 500), st.booleans(), st.data())
def test_a_mark_near_either_end_is_found_and_any_change_voids_it(near, far, at_end, data):
    before, after = (far, near) if at_end else (near, far)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(marks, "_SEARCH_BYTES", 64)
        write_text(FILE, "x" * before + NOTE.mark + "y" * after, OutputPolicy("note", overwrite=True))
        assert has_mark(FILE, "note")
        content, end = bytearray(FILE.read_bytes()), before + len(NOTE.mark)
        content[data.draw(st.sampled_from([*range(end), *range(end + 4, len(content))]))] ^= 1
        FILE.write_bytes(content)
        assert not has_mark(FILE, "note")
