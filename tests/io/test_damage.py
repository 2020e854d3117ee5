"""A damaged file is read, or refused by its name. `--hypothesis-profile thorough` tries many more."""

import json
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from renderkit.errors import InputError
from renderkit.io.captures import read_capture, read_photo
from renderkit.io.clouds import read_cloud
from renderkit.io.images.reader import read_image
from renderkit.io.splats import read_splats
from renderkit.io.volumes import read_volume
from tests import damage

randoms = st.randoms(use_true_random=True)
# These examples take a millisecond or two.
many_examples = settings(max_examples=3 * settings().max_examples)


@contextmanager
def read_or_refused(folder):
    """Any warning or error must name a file in the folder."""
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", str(folder))
        try:
            yield
        except InputError as error:
            assert str(error).startswith(str(folder))


def damaged_file(folder, name, random):
    note(data := damage.corrupt((damage.FILES | damage.IMAGES)[name](folder), random))
    (folder / name).write_bytes(data)
    return folder / name


def assert_valid_cloud(cloud):
    assert cloud.positions.shape == (cloud.count, 3)
    assert all(len(array) == cloud.count for array in cloud.arrays().values())
    assert cloud.colors is None or not ((cloud.colors < 0) | (cloud.colors > 1)).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", damage.SPLATS)
@many_examples
@given(random=randoms)
def test_splats(tmp_path, name, random):
    with read_or_refused(tmp_path):
        splats = read_splats(damaged_file(tmp_path, name, random))
        assert all(len(array) == splats.count for array in splats.arrays().values())
        assert not ((splats.scales <= 0) | (np.abs(splats.opacities - 0.5) > 0.5)[:, None]).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", damage.CLOUDS)
@many_examples
@given(random=randoms)
def test_clouds(tmp_path, capfd, name, random):
    with read_or_refused(tmp_path):
        assert_valid_cloud(read_cloud(damaged_file(tmp_path, name, random)))
    assert capfd.readouterr() == ("", "")


WORDS = [*'0123 ,;\t\n\n\r"#-.e|', "x,y,z", "x y z r g b", "1 2 3", "1,2,3", "nan", "1e999", "\xa0", "\x0c"]


@settings(max_examples=8 * settings().max_examples)
@given(words=st.lists(st.sampled_from(WORDS), max_size=30))
def test_any_text_as_a_cloud(tmp_path, words):
    (tmp_path / "a.xyz").write_bytes("".join(words).encode())
    with read_or_refused(tmp_path):
        assert_valid_cloud(read_cloud(tmp_path / "a.xyz"))


@pytest.mark.parametrize("name", damage.VOLUMES)
@many_examples
@given(random=randoms)
def test_volumes(tmp_path, name, random):
    with read_or_refused(tmp_path):
        voxels = read_volume(damaged_file(tmp_path, name, random)).voxels
        assert voxels.ndim in (3, 4) and not np.isinf(voxels).any()


@pytest.mark.parametrize("name", damage.IMAGES)
@given(random=randoms)
def test_images(tmp_path, name, random):
    with read_or_refused(tmp_path):
        assert read_image(damaged_file(tmp_path, name, random)).pixels.shape[2] in (1, 2, 3, 4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", damage.CAPTURES)
@many_examples
@given(random=randoms)
def test_captures(tmp_path, kind, random):
    path = random.choice(sorted(damage.write_capture(tmp_path, kind).rglob("*.*")))
    if path.suffix == ".json" and random.random() < 0.7:
        data = json.dumps(
            damage.replace_random_values(json.loads(path.read_text()), damage.VALUES, random)
        ).encode()
    else:
        data = damage.corrupt(path.read_bytes(), random)
    note((path.name, data))
    path.write_bytes(data)
    all_intrinsics = []
    with read_or_refused(tmp_path):
        for image in read_capture(tmp_path).images:
            assert np.isfinite(image.viewmat).all()
            all_intrinsics.append(read_photo(image, 8).intrinsics)
    with read_or_refused("the lens distortion"):
        for intrinsics in all_intrinsics[:1]:
            intrinsics.undistort()
