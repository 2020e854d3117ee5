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
from tests import damage, splat_files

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


def assert_valid_splats(splats):
    assert all(len(array) == splats.count for array in splats.arrays().values())
    assert not ((splats.scales <= 0) | (np.abs(splats.opacities - 0.5) > 0.5)[:, None]).any()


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
        assert_valid_splats(read_splats(damaged_file(tmp_path, name, random)))


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2, 3])
@many_examples
@given(random=randoms)
def test_the_files_within_a_sog(tmp_path, version, random):
    """A ZIP's checksums would catch most damage, so this damages the loose files of a streamed SOG."""
    meta, images = splat_files.sog_parts(version)
    for section in meta.values():  # or nearly every replaced value would be a codebook's
        if isinstance(section, dict) and "codebook" in section:
            section["codebook"] = section["codebook"][:3]
    lod = splat_files.lod_meta({0: (0, 0, 1), 1: (0, 0, 1)}, filenames=["meta.json"], environment="meta.json")
    documents = {"meta.json": meta, "lod-meta.json": lod}
    files = images | {name: json.dumps(data).encode() for name, data in documents.items()}
    name = random.choice(["meta.json", "meta.json", "lod-meta.json", random.choice(list(images))])
    files[name] = (
        damage.corrupt(images[name], random)
        if name in images
        else damage.corrupt_json(documents[name], random)
    )
    note((name, files[name]))
    with read_or_refused(tmp_path):
        assert_valid_splats(read_splats(splat_files.write_files(tmp_path, files)))


@pytest.mark.slow
@pytest.mark.parametrize("color_space", ["srgb_rec709_display", "lin_rec709_display"])
@settings(max_examples=8 * settings().max_examples)
@given(random=randoms)
def test_any_value_in_a_gltf(tmp_path, color_space, random):
    document, data = splat_files.elaborate_gltf_parts()
    document["meshes"][0]["primitives"][0]["extensions"][splat_files.KHR]["colorSpace"] = color_space
    document["buffers"][0]["uri"] = "a.bin"
    note(text := damage.corrupt_json(document, random))
    data = damage.corrupt(data, random) if random.random() < 0.3 else data
    with read_or_refused(tmp_path):
        assert_valid_splats(
            read_splats(splat_files.write_files(tmp_path, {"a.gltf": text, "a.bin": data}) / "a.gltf")
        )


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
    if path.suffix == ".json":
        data = damage.corrupt_json(json.loads(path.read_text()), random)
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
