"""The parts of posing that need no structure from motion."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFilter

from renderkit.errors import InputError
from renderkit.io.captures.formats import needs_poses
from renderkit.reconstruct.poses import footage
from renderkit.reconstruct.poses.footage import find_footage
from renderkit.reconstruct.poses.keyframes import extract_keyframes, select_keyframes
from renderkit.reconstruct.poses.lenses import read_lens
from renderkit.reconstruct.poses.pairs import image_similarities, top_pairs
from tests.captures import write_capture
from tests.footage import orbit, render_frames, write_video

TAGS = ExifTags.Base


def save_photos(folder, *names, **exif_tags):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif).update({TAGS[name]: value for name, value in exif_tags.items()})
    for name in names:
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 6), "white").save(path, exif=exif)
    return path


@given(
    st.lists(st.tuples(st.floats(0, 100), st.floats(0, 0.04)), min_size=1, max_size=60), st.integers(3, 70)
)
def test_keyframes_are_as_many_as_asked_and_in_order(frames, count):
    chosen = select_keyframes(*np.array(frames).T, count)
    assert chosen == sorted(set(chosen) & set(range(len(frames))))
    assert len(chosen) == min(count, len(frames))


def test_keyframes_follow_the_motion_and_not_the_clock():
    motion = np.repeat([0.03, 0.01, 0], 100)
    counts = np.bincount(np.array(select_keyframes(np.ones(300), motion, 40)) // 100)
    assert counts.tolist() == pytest.approx([30, 10, 1], abs=1)


def test_a_videos_sharp_frames_are_chosen(tmp_path):
    frames = render_frames(orbit(24, 24))
    blurred = [np.asarray(Image.fromarray(frame).filter(ImageFilter.GaussianBlur(1.5))) for frame in frames]
    video = write_video(tmp_path / "a.mp4", [(blurred, frames)[i % 3 == 1][i] for i in range(24)])
    times = extract_keyframes(video, tmp_path, 5, lambda done: None)
    assert len(times) == 5
    for path, seconds in times.items():
        assert int(path.stem) % 3 == 1 and seconds == pytest.approx(int(path.stem) / 10)
        assert np.abs(np.asarray(Image.open(path), int) - frames[int(path.stem)]).mean() < 4


def test_retrieval_finds_the_images_that_share_descriptors():
    rng = np.random.default_rng(0)
    ring, order = rng.integers(0, 255, (200, 20, 128), np.uint8), rng.permutation(200)
    descriptors = [np.concatenate(np.roll(ring, -place, 0)[:6]) for place in order]
    pairs = top_pairs(image_similarities(descriptors), 4)
    gaps = [min((order[i] - order[j]) % 200, (order[j] - order[i]) % 200) for i, j in pairs]
    assert len(pairs) <= 4 * 200 and max(gaps) < 6 and gaps.count(1) == 200


@pytest.mark.parametrize("sigma", [2, 4])
def test_blur_is_measured_along_its_worst_direction(sigma):
    pytest.importorskip("pycolmap")
    from renderkit.reconstruct.poses.features import measure_edges

    y, x = np.indices((480, 640))
    disc = Image.fromarray(np.where(np.hypot(x - 320, y - 240) < 150, 200, 72).astype(np.uint8))
    blur, contrast = measure_edges(disc.filter(ImageFilter.GaussianBlur((sigma, 0))))
    assert 640 * blur == pytest.approx(sigma, abs=0.4)
    assert contrast == pytest.approx(0.5, abs=0.1)
    assert 640 * measure_edges(disc)[0] < 1


def test_photos_share_a_lens_only_at_one_zoom(tmp_path):
    wide, focused, tele, cropped = (
        read_lens(save_photos(tmp_path, "a.jpg", FocalLength=focal, FocalLengthIn35mmFilm=equivalent))
        for focal, equivalent in ((4.73, 26), (4.74, 26), (9, 77), (4.73, 52))
    )
    assert wide == focused and len({wide, tele, cropped}) == 3
    assert wide.focal == pytest.approx(26 / 43.27, rel=1e-3)
    assert read_lens(save_photos(tmp_path, "a.jpg", FocalLengthIn35mmFilm=0)).focal is None
    assert read_lens(save_photos(tmp_path, "left/a.png")) != read_lens(save_photos(tmp_path, "right/a.png"))


def test_a_folders_photos_are_listed_in_natural_order_without_its_other_images(tmp_path):
    save_photos(
        tmp_path, "10.JPG", "2.jpeg", "mask_1.jpg", "._2.jpg", "2.mask.png", "masks/10.png", "old/3.jpg"
    )
    (tmp_path / "2.MOV").touch()
    found = find_footage(tmp_path)
    assert list(found.photos) == ["2.jpeg", "10.JPG", "mask_1.jpg"]
    assert found.masks == {"2.jpeg": tmp_path / "2.mask.png", "10.JPG": tmp_path / "masks/10.png"}
    (tmp_path / "walk.mp4").touch()
    with pytest.warns(UserWarning, match=r"not its 1 video.*walk.mp4"):
        find_footage(tmp_path)


def test_photos_may_lie_in_subfolders_of_images(tmp_path):
    save_photos(tmp_path, "preview.jpg", "Images/a/1.jpg", "Images/b/1.jpg", os.fsdecode(b"Images/\xe9.jpg"))
    assert list(find_footage(tmp_path).photos) == ["a/1.jpg", "b/1.jpg", "_xe9.jpg"]


def test_the_digest_follows_the_content_and_not_the_place(tmp_path):
    for folder in "ab":
        save_photos(tmp_path / folder, "1.jpg", "2.jpg", "3.jpg")
    digest = find_footage(tmp_path / "a").digest
    assert find_footage(tmp_path / "b").digest == digest
    save_photos(tmp_path / "a", "masks/1.png")
    save_photos(tmp_path / "b", "3.jpg", FocalLength=5)
    assert len({digest, find_footage(tmp_path / "a").digest, find_footage(tmp_path / "b").digest}) == 3


def test_too_many_photos_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(footage, "MAX_IMAGES", 3)
    save_photos(tmp_path, *(f"{number}.jpg" for number in range(4)))
    with pytest.raises(InputError, match="has 4 photos, and the limit for poses is 3"):
        find_footage(tmp_path)


def test_only_what_has_no_poses_of_any_kind_needs_them(cwd):
    write_capture("scan")
    for folder in ("a/photos", "b/llff", "c/run"):
        save_photos(folder, "1.jpg")
    for name in ("b/llff/poses_bounds.npy", "c/run/scene.yaml", "clip.MOV"):
        Path(name).touch()
    names = ["a/photos", "clip.MOV", "scan", "scan/images", "b/llff", "c/run", "a", "absent.mp4"]
    assert [name for name in names if needs_poses(Path(name))] == names[:2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("poses absent.mp4 -o out", "no such file"),
        ("poses photos/1.jpg -o out", "is not a video"),
        ("poses clip.mp4 -o out --frames 2", "frames: must be from 3"),
        ("poses photos -o out --frames 5", "frames: is for a video"),
        ("poses photos -o photos --overwrite", "holds the input"),
        ("poses clip.mp4 -o photos --overwrite", "which `renderkit poses` did not write"),
        ("poses clip.mp4 -o photos/1.jpg", "is a file, not a folder"),
        ("poses . -o out", "for a video, name the file, as in clip.mp4"),
        ("poses clip.mp4 -o out/deep", "is not a video that can be read"),
        ("fit clip.mp4", "is not a video that can be read"),
        ("fit few", "to fit each image by itself"),
        ("fit clip.mp4 --type gaussians2d", "a capture brings its own cameras"),
        ("fit clip.mp4 --timelapse-file clip.mp4 --overwrite", "would replace this input"),
        ("eval photos clip.mp4", "is not a run that posed it"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(cli, cwd, line, message):
    pytest.importorskip("pycolmap")
    save_photos("photos", "1.jpg", "2.jpg", "3.jpg")
    save_photos("few", "1.jpg")
    Path("clip.mp4").write_text("not a video")
    before = {path: path.is_file() and path.read_bytes() for path in cwd.rglob("*")}
    outcome = cli(*line.split())
    assert outcome.code == 2 and message in outcome.err
    assert {path: path.is_file() and path.read_bytes() for path in cwd.rglob("*")} == before
