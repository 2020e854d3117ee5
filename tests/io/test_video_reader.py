import numpy as np
import pytest
from numpy.testing import assert_allclose

from renderkit.errors import InputError
from renderkit.io import video_reader
from renderkit.io.images import icc
from renderkit.io.images.color_tags import PRIMARIES
from renderkit.io.images.hdr import tone_map
from renderkit.io.video_reader import read_frames
from tests.footage import write_video

av = pytest.importorskip("av")

COLORS = np.array([[[200, 30, 40], [30, 170, 60]], [[40, 50, 190], [128, 128, 128]]], np.uint8)
# Kr and Kb of ITU-T H.273.
MATRICES = {"bt709": (0.2126, 0.0722), "smpte170m": (0.299, 0.114), "bt2020nc": (0.2627, 0.0593)}
# From ITU-R BT.2087.
SRGB_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


def blocks(colors, height=32, width=48):
    return colors.repeat(height // 2, 0).repeat(width // 2, 1)


def first_image(path):
    return np.asarray(next(read_frames(path)).image())


def centers(image):
    height, width = image.shape[:2]
    return image[height // 4 :: height // 2, width // 4 :: width // 2].astype(int)


def write_yuv(path, signal, matrix, bits=8, full=False, codec="libx264", **tags):
    """Encodes R'G'B' from 0 to 1 by the standard's own formulas, so that FFmpeg's are not their own test."""
    (kr, kb), (red, green, blue) = MATRICES[matrix], np.moveaxis(signal, -1, 0)
    luma = kr * red + (1 - kr - kb) * green + kb * blue
    chroma = (blue - luma) / (2 - 2 * kb), (red - luma) / (2 - 2 * kr)
    planes = [255 * luma if full else 16 + 219 * luma, *(128 + (255 if full else 224) * c for c in chroma)]
    pix_fmt, dtype = ("yuv420p", np.uint8) if bits == 8 else ("yuv420p10le", np.uint16)
    frame = av.VideoFrame(luma.shape[1], luma.shape[0], pix_fmt)
    for plane, values, step in zip(frame.planes, planes, (1, 2, 2), strict=True):
        padded = np.zeros((plane.height, plane.line_size // dtype().itemsize), dtype)
        padded[:, : plane.width] = np.rint(values[::step, ::step] * 2 ** (bits - 8))
        plane.update(padded)
    # With B-frames, x265 leaves a lone frame's timestamp uninitialised.
    quiet = {"x265-params": "log-level=none:bframes=0"} if codec == "libx265" else {}
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 10, options={"crf": "1", **quiet, **tags})
        stream.pix_fmt, stream.height, stream.width = pix_fmt, *luma.shape
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("matrix", ["bt709", "smpte170m"])
def test_the_tagged_matrix_and_range_are_used(tmp_path, matrix, full, codec):
    tags = {"colorspace": matrix, "color_range": "pc" if full else "tv"}
    path = write_yuv(tmp_path / "a.mp4", blocks(COLORS) / 255, matrix, full=full, codec=codec, **tags)
    assert_allclose(centers(first_image(path)), COLORS, atol=2)


@pytest.mark.parametrize(("size", "matrix"), [((480, 640), "smpte170m"), ((1280, 720), "bt709")])
def test_an_untagged_video_has_the_matrix_that_players_assume(tmp_path, size, matrix):
    path = write_yuv(tmp_path / "a.mp4", blocks(COLORS, *size) / 255, matrix)
    assert_allclose(centers(first_image(path)), COLORS, atol=2)


def to_hdr(nits, transfer):
    """BT.2100's inverse EOTF."""
    if transfer == "smpte2084":
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene = nits / 1000 * ((nits @ [0.2627, 0.678, 0.0593])[..., None] / 1000) ** (-0.2 / 1.2)
    upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
def test_hdr_hevc_gives_back_the_srgb_colors_that_it_holds(tmp_path, transfer):
    linear = ((blocks(COLORS) / 255 + 0.055) / 1.055) ** 2.4
    signal = to_hdr(203 * linear @ SRGB_TO_BT2020.T, transfer)
    tags = {"colorspace": "bt2020nc", "color_primaries": "bt2020", "color_trc": transfer}
    path = write_yuv(tmp_path / "a.mov", signal, "bt2020nc", bits=10, codec="libx265", **tags)
    assert_allclose(centers(first_image(path)), COLORS, atol=4)


@pytest.mark.parametrize(("transfer", "name"), [("smpte2084", "PQ"), ("arib-std-b67", "HLG")])
def test_highlights_stay_apart_and_below_white(transfer, name):
    nits = np.array([100.0, 203, 400, 1000])[None, :, None].repeat(3, 2)
    signal = np.rint(65535 * to_hdr(nits, transfer).clip(0, 1)).astype(np.uint16)
    gray = tone_map(signal, name, icc.rgb_to_xyz(*PRIMARIES[9]))[0].astype(int)
    assert (np.ptp(gray, axis=1) <= 1).all()
    assert gray[:, 0].tolist() == [186, 231, 245, 251]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frames_are_upright_by_the_display_matrix(tmp_path, turns, mirrored):
    def tag(stream):
        stream.set_display_rotation(90 * turns, hflip=mirrored)  # counterclockwise, and then mirrored

    image = first_image(write_video(tmp_path / "a.mp4", [blocks(COLORS)], prepare=tag))
    expected = np.rot90(blocks(COLORS), turns)[:, :: -1 if mirrored else 1]
    assert image.shape == expected.shape
    assert_allclose(centers(image), centers(expected), atol=4)


def test_anamorphic_pixels_become_square(tmp_path):
    assert first_image(write_video(tmp_path / "a.mp4", [blocks(COLORS)], aspect="4/3")).shape == (32, 64, 3)


@pytest.mark.parametrize("suffix", [".mp4", ".MOV", ".mkv", ".avi", ".mts"])
def test_each_container_gives_every_frame_and_its_time(tmp_path, suffix):
    frames = list(read_frames(write_video(tmp_path / f"a:b{suffix}", [blocks(COLORS)] * 5, bf="0")))
    assert_allclose([frame.seconds for frame in frames], np.arange(5) / 10, atol=1e-3)


def noise(count):
    return list(np.random.RandomState(0).randint(0, 255, (count, 32, 48, 3), np.uint8))


def test_a_cut_video_gives_what_is_left_with_a_warning(tmp_path):
    whole = write_video(tmp_path / "a.mp4", noise(20))
    with (
        av.open(str(whole)) as source,
        av.open(str(tmp_path / "b.mp4"), "w", options={"movflags": "faststart"}) as to,
    ):
        stream = to.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                to.mux(packet)
    data = (tmp_path / "b.mp4").read_bytes()
    (tmp_path / "b.mp4").write_bytes(data[: len(data) // 2])
    with pytest.warns(UserWarning, match="damaged or cut short"):
        assert 5 < len(list(read_frames(tmp_path / "b.mp4"))) < 12


@pytest.mark.filterwarnings("error")
def test_a_cut_matroska_file_is_known_by_its_duration(tmp_path):
    path = write_video(tmp_path / "a.mkv", noise(40))
    assert len(list(read_frames(path))) == 40
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.warns(UserWarning, match="damaged or cut short"):
        assert 10 < len(list(read_frames(path))) < 25


@pytest.mark.filterwarnings("ignore:.*damaged or cut short", "ignore:.*unknown colour space")
@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_damage_is_an_input_error_or_is_skipped(tmp_path, suffix):
    data, rng, refused = (
        write_video(tmp_path / f"a{suffix}", noise(3)).read_bytes(),
        np.random.RandomState(0),
        0,
    )
    for trial in range(150):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.randint(-900, 900, 8)] = rng.randint(0, 256, 8)  # the headers lie at either end
        (path := tmp_path / f"b{suffix}").write_bytes(
            damaged[: rng.randint(len(data)) if trial % 5 == 0 else None]
        )
        try:
            assert all(frame.image().mode == "RGB" and frame.gray(16).size for frame in read_frames(path))
        except InputError:
            refused += 1
    assert 0 < refused < 150


def test_a_playlist_under_a_videos_name_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "private.mp4", noise(3))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(InputError, match="is not a video that can be read"):
        list(read_frames(tmp_path / "a.mp4"))


def test_a_video_past_the_limit_is_refused_before_its_first_frame(tmp_path, monkeypatch):
    monkeypatch.setattr(video_reader, "MAX_INPUT_FRAMES", 4)
    with pytest.raises(InputError, match="over 4 frames"):
        next(read_frames(write_video(tmp_path / "a.mp4", noise(5))))
