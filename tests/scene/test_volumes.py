"""Dense volumes from .npy files."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit import ops
from renderkit.io.images.reader import read_image
from tests.agreement import assert_near

VIEWMAT = [[0.8, 0, -0.6, 0], [0, -1, 0, 0], [-0.6, 0, -0.8, 4], [0, 0, 0, 1]]
CAMERA = {"viewmat": VIEWMAT, "K": [[50, 0, 24.5], [0, 50, 16.5], [0, 0, 1]]}


@pytest.fixture
def volume(load_3d, cwd):
    def load(array, camera=CAMERA, **keys):
        np.save(cwd / "v.npy", array)
        return load_3d({"type": "mvp", "file": "v.npy", **keys}, camera=camera)

    return load


def blob(shape=(20, 24, 28)):
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in shape), indexing="ij")
    return np.round(255 * np.maximum(0.8 - np.sqrt((x - 0.1) ** 2 + y * y + z * z), 0))


@given(shape=st.tuples(*[st.sampled_from([1, 2, 15, 16, 17, 33])] * 3), density=st.sampled_from([0.5, 6]))
def test_the_bricks_add_up_to_the_whole_volume(volume, device, shape, density):
    """The reference is one box, a voxel larger on each side. The middle row of rays runs between bricks."""
    voxels = np.random.default_rng(0).random((*shape, 4), np.float32) * np.float32([1, 1, 1, density])
    got = volume(voxels, step=0.031).render()
    whole = np.pad(voxels, [(1, 1)] * 3 + [(0, 0)], mode="edge")
    whole[..., 3] = np.pad(voxels[..., 3], 1)
    inverse_scales = max(shape) / (torch.tensor([shape[::-1]]) + 1)
    camera = ops.Camera(torch.tensor(VIEWMAT), torch.tensor(CAMERA["K"]), 48, 32)
    boxes = torch.zeros(1, 3), torch.eye(3)[None], inverse_scales, torch.from_numpy(whole)[None]
    want = ops.mvp(*boxes, camera, 0.031, fade_scale=0)
    assert (got.color.cpu() - want.color).abs().max() < 1e-4


def test_empty_bricks_are_left_out_and_the_axes_are_z_y_x(volume):
    voxels = np.zeros((32, 48, 64), bool)
    voxels[2, 40, 50] = voxels[20, 3, 3] = True
    model = volume(voxels).objects["a"]
    assert model.positions.tolist() == [[0.75, 0.5, -0.25], [-0.75, -0.5, 0.25]]
    stretched = volume(voxels, spacing=[1, 1, 4]).objects["a"]
    assert stretched.positions.tolist() == [[0.375, 0.25, -0.5], [-0.375, -0.25, 0.5]]


@pytest.mark.parametrize(
    "stored",
    [
        np.uint8,
        np.float16,
        lambda a: (a * 100).astype(">u2"),
        lambda a: a * 1e-20,
        lambda a: a * 1e30,
        lambda a: (a * 8 - 1000).astype(np.int16),
        np.asfortranarray,
        lambda a: a[..., None],
        lambda a: a[None],
        lambda a: a[None, None],
    ],
)
def test_any_dtype_unit_and_layout_gives_the_same_image(volume, stored):
    want = volume(blob()).render()
    assert_near(volume(stored(blob())).render().color, want.color.cpu(), 1e-4)
    assert want.alpha.max() == 1 and want.color.shape[2] == 1 and want.color.max() > 0.6


def test_colors_may_be_uint8_or_channels_first(volume):
    voxels = np.stack([blob(), 255 - blob(), 0 * blob(), blob()], -1)
    floats = voxels / 255 * [1, 1, 1, 14]  # a voxel is 1/14 long
    want = volume(floats).render().color.cpu()
    for stored in (np.uint8(voxels), np.moveaxis(floats, -1, 0)):
        assert_near(volume(stored).render().color, want, 1e-4)


def test_a_wall_of_uint8_255_is_opaque(volume):
    voxels = np.zeros((9, 30, 30, 4), np.uint8)
    voxels[4] = 255
    assert volume(voxels).render().alpha[16, 24] == 1


@pytest.mark.parametrize(
    ("voxels", "keys", "message"),
    [
        (np.ones((9, 9, 3)), {}, "as an image or a list of points may"),
        (np.full((5, 5, 5, 4), 255.0), {}, "divide by 255"),
        (blob(), {"window": [300, 400]}, r"`window` leaves it empty; its values are 0 to 1\d\d"),
    ],
)
def test_a_likely_mistake_gives_a_warning(volume, voxels, keys, message):
    with pytest.warns(UserWarning, match=message):
        volume(voxels, **keys)


def test_the_voxel_limit_is_checked_before_self_shadowing(volume, monkeypatch):
    monkeypatch.setattr("renderkit.limits.MAX_VOXELS", 17**3)
    monkeypatch.delattr("renderkit.primitives.mvp.bricks.self_shadow")
    with pytest.raises(ValueError, match="in boxes with their borders: comes to 5,832 voxels"):
        volume(np.ones((16, 16, 16)))


def test_a_window_picks_the_values_and_may_be_reversed(volume):
    want = volume(blob().clip(100, 150) - 100).render().color.cpu()
    assert_near(volume(blob(), window=[100, 150]).render().color, want, 1e-5)
    assert_near(volume(-blob(), window=[-100, -150]).render().color, want, 1e-5)


@pytest.mark.parametrize("channels", [(), (4,)])
def test_voxels_that_are_not_finite_are_empty_and_counted(volume, channels):
    voxels = np.random.default_rng(0).random((5, 6, 7, *channels))
    voxels[1, 2, 3:5] = 0
    want = volume(voxels).render().color.cpu()
    voxels[1, 2, 3:5].flat[[0, -1]] = np.nan, np.inf
    with pytest.warns(UserWarning, match="skipped 2 voxel"):
        assert_near(volume(voxels).render().color, want, 1e-6)


@pytest.mark.parametrize(("value", "alpha"), [(0, 0), (-3, 0), (7, 1)])
def test_a_constant_volume(volume, value, alpha):
    assert volume(np.full((5, 5, 5), value), camera=None).render().alpha.max() == alpha


def test_the_commands_take_a_bare_volume(cli, cwd):
    np.save("v.npy", blob())
    (cwd / "v.npy").rename("V.NPY")
    assert cli("render", "V.NPY", "--size", "64x64").code == 0
    lit = read_image(cwd / "out.png").pixels[..., 0] > 0.02
    assert 0.2 < lit.mean() < 0.7 and not lit[[0, -1]].any()
    about = cli("info", "V.NPY", "--json").json
    assert (about["kind"], about["size"], about["min"], about["max"]) == (
        "volume",
        [28, 24, 20],
        [0],
        [blob().max()],
    )


def test_an_archive_is_refused_with_what_to_do(cli, cwd):
    np.savez("v.npz", blob())
    done = cli("render", "v.npz")
    assert done.code == 2 and "numpy.save" in done.err


def huge(path):
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": (1024,) * 3}
        )
        file.truncate(file.tell() + 2**30)


def truncated(path):
    np.save(path, blob())
    path.write_bytes(path.read_bytes()[:500])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: np.save(path, np.ones((9, 3))), "has shape (9, 3); a volume is (Z, Y, X)"),
        (lambda path: np.save(path, np.ones((5, 5, 5, 3))), "has shape (5, 5, 5, 3)"),
        (lambda path: np.save(path, np.ones((0, 5, 5))), "has shape (0, 5, 5)"),
        (lambda path: np.save(path, np.ones((5, 5, 5), complex)), "holds complex128"),
        (lambda path: np.save(path, np.ones((5, 5, 5, 4), np.int64)), "holds int64; colours are floats"),
        (lambda path: np.save(path, np.array([{}], object)), "is not a whole .npy file of numbers"),
        (lambda path: path.write_text("1 2 3"), "is not a whole .npy file"),
        (truncated, "is not a whole .npy file"),
        (huge, "comes to 1,073,741,824 voxels, and the limit is"),
    ],
)
def test_an_invalid_file_is_refused_by_name(cli, cwd, write, message):
    write(cwd / "v.npy")
    done = cli("render", "v.npy")
    assert done.code == 2 and message in done.err and "v.npy" in done.err
