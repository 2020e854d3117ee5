"""Whatever a scene or a file holds, a command works or exits with 2, and gives only warnings of its own.

`--hypothesis-profile thorough` tries many more.
"""

import json
import warnings

import numpy as np
import pytest
from hypothesis import currently_in_test_context, given, note, settings
from hypothesis import strategies as st

import renderkit
from renderkit.errors import InputError
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.writer import write_image
from renderkit.io.tensors import read_tensors, write_tensors
from renderkit.scene.serialization import save_scene
from renderkit.scene.source import read_source
from tests import damage
from tests.sample_images import photo
from tests.small_scenes import SCENES

pytestmark = pytest.mark.filterwarnings("error", "ignore::UserWarning")

randoms = st.randoms(use_true_random=True)
few = settings(max_examples=settings().max_examples // 2)

# Extreme numbers that the schema accepts.
EXTREMES = [0, -1, 1e-320, 1e-45, 1e-38, 1e-20, 1e-9, 1e9, 1e18, -1e18]
FIT = ("--steps", 2, "--output", "run", "--overwrite")


@pytest.fixture
def works(cli, cwd):
    """Runs a command, asserts that it exits with 0 or 2, and returns whether it succeeded."""
    write_image(cwd / "photo.png", ImageBuffer(photo(12, 8)))
    for name in ("single.npy", "version2.spz"):
        (cwd / name).write_bytes(damage.FILES[name](cwd))

    def run(*arguments):
        done = cli(*arguments, "--device", "cpu")
        assert done.code in (0, 2), done.err
        return done.code == 0

    return run


def write_scene(cwd, scene):
    text = json.dumps(scene).replace("Infinity", ".inf").replace("NaN", ".nan")
    if currently_in_test_context():
        note(text)
    (cwd / "scene.yaml").write_text(text)
    return cwd / "scene.yaml"


@pytest.mark.parametrize("name", SCENES)
def test_the_undamaged_scenes_render_and_fit(works, cwd, name):
    path = write_scene(cwd, SCENES[name])
    assert works("render", path) and works("fit", path, *FIT)


@pytest.mark.parametrize("name", SCENES)
@given(random=randoms)
def test_a_value_of_any_kind_at_any_key(cwd, name, random):
    path = write_scene(cwd, damage.replace_random_values(SCENES[name], damage.VALUES, random))
    try:
        read_source(path)
    except InputError as error:
        assert all(line.startswith((f"{path}:1:", "... and")) for line in str(error).split("\n"))


@settings(max_examples=5 * settings().max_examples)
@given(random=randoms)
def test_damaged_text(cwd, root, random):
    whole = (
        root / "configs" / random.choice(["crystal.yaml", "find_camera.yaml", "blobs.yaml"])
    ).read_bytes()
    note(data := damage.corrupt(whole, random))
    (cwd / "scene.yaml").write_bytes(data)
    try:
        read_source(cwd / "scene.yaml")
    except InputError as error:
        assert str(error).startswith(str(cwd / "scene.yaml"))


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENES)
@few
@given(random=randoms)
def test_extreme_numbers(works, cwd, name, random):
    scene = SCENES[name]
    numbers = [keys for keys in damage.key_paths(scene) if type(damage.value_at(scene, keys)) in (int, float)]
    for keys in random.sample([keys for keys in numbers if not {"count", "size"} & set(keys)], 2):
        scene = damage.replace_at(scene, keys, random.choice(EXTREMES))
    if works("render", path := write_scene(cwd, scene)) and random.random() < 0.3:
        works("fit", path, *FIT)


@pytest.mark.slow
@settings(max_examples=3 * settings().max_examples)
@given(random=randoms)
def test_damaged_files(works, cwd, random):
    name = random.choice(list(damage.FILES))
    note((name, data := damage.corrupt(damage.FILES[name](cwd), random)))
    (cwd / name).write_bytes(data)
    if works("info", name):
        works("render", name, "--size", "8x8")
        works(
            "convert",
            name,
            "out" + random.choice([".ply", ".compressed.ply", ".spz", ".splat", ".sog", ".glb", ".csv"]),
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", damage.CAPTURES)
@few
@given(random=randoms)
def test_damaged_captures(works, cwd, kind, random):
    files = sorted(damage.write_capture(cwd / "capture", kind).rglob("*.*"))
    path = random.choice([path for path in files if path.parent.name != "images"])
    note((path.name, data := damage.corrupt(path.read_bytes(), random)))
    path.write_bytes(data)
    if works("info", "capture"):
        works("fit", "capture", "--count", 8, *FIT)


@pytest.mark.slow
@settings(max_examples=3 * settings().max_examples)
@given(random=randoms)
def test_damaged_models(works, cwd, random):
    save_scene(renderkit.load(write_scene(cwd, random.choice(list(SCENES.values()))), device="cpu"), cwd)
    arrays, header = read_tensors(path := cwd / "model.safetensors", "model")
    array = arrays[name := random.choice(sorted(arrays))]
    match fault := random.choice(["header", "value", "shape", "bytes"]):
        case "header":
            header = damage.replace_random_values(header, damage.VALUES, random)
        case "value":
            with warnings.catch_warnings(action="ignore"):
                array.flat[random.randrange(array.size)] = float(random.choice(damage.NUMBERS))
        case "shape":
            arrays[name] = np.ones([random.choice([side, side, 0, 1, 5]) for side in array.shape], np.float32)
    write_tensors(path, arrays, "model", header)
    if fault == "bytes":
        path.write_bytes(damage.corrupt(path.read_bytes(), random))
    note(path.read_bytes())
    if works("info", path):
        works("render", path, "--size", "8x8")


@pytest.mark.parametrize(("size", "scale"), [(1, 1e-38), (1e18, 1e18)])
def test_a_volume_scaled_out_of_range(cli, cwd, size, scale):
    box = {"type": "mvp", "positions": [0, 0, 0], "scales": [[size] * 3], "transform": {"scale": scale}}
    camera = {"position": [0, -3, 1], "look_at": [0, 0, 0]}
    done = cli("render", write_scene(cwd, {"camera": camera, "objects": {"box": box}}))
    assert done.code == 2 and "once scaled" in done.err, done.err
