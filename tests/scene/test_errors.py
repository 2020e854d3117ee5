"""Error messages for wrong scenes, objects and model files."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import renderkit
from renderkit.io.tensors import write_tensors


def test_all_errors_are_reported_together_with_their_locations(scene_file):
    path = scene_file("""\
image: {size: [0, 10], backgroud: white}
objects:
  dots:
    type: gaussians2d
    means: [[1, 2], [3, .nan]]
    scale: 2
    colors: #ff0000
    angles: 1
    angles: 2
  other: {type: Gaussian2D}
""")
    with pytest.raises(ValueError) as failure:
        renderkit.load(path)
    assert sorted(str(failure.value).splitlines()) == [
        "scene.yaml:10:3: objects.other: unknown type 'Gaussian2D'; did you mean 'gaussians2d'?",
        "scene.yaml:1:24: image: unknown key 'backgroud'; did you mean 'background'?",
        "scene.yaml:1:9: image.size: the size: 0x10 is out of range; an image has 1 to 65,535 pixels a side "
        "and at most 268,435,456 in all",
        "scene.yaml:5:25: objects.dots.means.1.1: must be a finite number, got nan",
        "scene.yaml:6:5: objects.dots: unknown key 'scale'; did you mean 'scales'?",
        'scene.yaml:7:5: objects.dots.colors: expected a colour; a hex code needs quotes, as in "#ff8000"',
        "scene.yaml:9:5: repeated key 'angles'; it first stands at scene.yaml:8:5",
    ]


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("", "needs `means`, `file` or `random`"),
        (
            "means: [[1, 2], [3, 4]], scales: [1, 2, 3]",
            "expected 2 rows to match means, or 1 for all, but scales has 3",
        ),
        ("means: [1, 2, 3]", "expected 2 items"),
        ("means: [1, 2], scales: 0", "must be greater than 0"),
        ("means: [1, 2], scales: true", "expected a number, got True"),
        ("means: [1, 2], scales: '2,5'", "a number has no quotes, and a point for decimals"),
        ("means: [1, 1e39]", "must be less than or equal to 1e18"),
        ("means: [1, 2], colors: blurple", "expected a colour"),
        ("means: [1, 2], colors: [1, 0]", "colour of 3 channels"),
        ("means: [1, 2], opaque: true, alphas: 1", "an opaque object has no `alphas`"),
        ("random: {count: 1.5}", "expected an integer"),
        ("random: {count: 1000M}", "less than or equal to 100000000"),
        ("random: {cont: 5}", "did you mean 'count'"),
        ("random: {count: 5}, file: a.safetensors", "exclude each other"),
        ("file: gone.safetensors", "gone.safetensors: no such file"),
        ("file: scene.yaml", "is not a whole safetensors file"),
    ],
)
def test_a_wrong_object(scene_file, block, message):
    with pytest.raises(ValueError, match=rf"^scene.yaml:1:\d+: objects.a(?s:.*){message}"):
        renderkit.load(scene_file(f"objects: {{a: {{type: gaussians2d, {block}}}}}"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a scene"),
        ("image: {}", "missing key 'objects'"),
        ("objects: [1]", "expected a mapping"),
        ("objects: {a: 1}", "expected a mapping with a `type`"),
        ("objects: {a.b: {type: gaussians2d, means: []}}", "a word without a dot"),
        ("version: 2\nobjects: {}", "upgrade renderkit"),
        ("fit: {loss: l3}\nobjects: {}", "unknown key 'l3'"),
        ("fit: {loss: {l1: 0}}\nobjects: {}", "needs a weight above 0"),
    ],
)
def test_a_wrong_scene(scene_file, text, message):
    with pytest.raises(ValueError, match=message):
        renderkit.load(scene_file(text))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"means": np.ones((3, 3))}, r"means: expected shape \(N, 2\), got \(3, 3\)"),
        ({"means": np.ones((3, 2)), "angles": np.ones(2)}, "angles has 2"),
        ({"means": np.ones((3, 2)), "scales": -np.ones((3, 2))}, "scales: must be greater than 0"),
        ({"means": np.ones((3, 2)), "colours": np.ones((3, 3))}, "holds colours"),
        ({"angles": np.ones(3)}, "holds no means"),
    ],
)
def test_a_wrong_model_file(scene_file, arrays, message):
    save_file(arrays, "a.safetensors")
    with pytest.raises(ValueError, match=message):
        renderkit.load(scene_file("objects: {a: {type: gaussians2d, file: a.safetensors}}"))


def test_a_model_of_a_later_format_asks_for_an_upgrade(cwd):
    write_tensors(cwd / "a.safetensors", {}, "model", {"version": 2})
    with pytest.raises(ValueError, match=r"format version 2.*upgrade"):
        renderkit.load("a.safetensors")


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("means: [1, 2]", "expected 3 items"),
        ("means: [0, 0, 0], scales: [1, 2, 3]", r"is written \[\[a, b, c\]\]"),
        ("means: [0, 0, 0], quats: [0, 0, 0, 0]", "no rotation"),
        ("means: [0, 0, 0], opacities: 1.5", "less than or equal to 1"),
        ("means: [0, 0, 0], harmonics: [[[1, 2, 3]]]", "3, 8 or 15 coefficients"),
        ("means: [0, 0, 0], up: w", "must be 'x', 'y', 'z'"),
        ("means: [0, 0, 0], transform: {scale: -1}", "greater than 0"),
        ("means: [0, 0, 0], transform: {scale: [1, 2, 1]}", "expected a number"),
        ("means: [0, 0, 0], transform: {rotation: [0, 0, 0]}", "did you mean 'rotate'"),
        ("file: gone.ply", "gone.ply: no such file"),
    ],
)
def test_a_wrong_3d_object(scene_file, block, message):
    with pytest.raises(ValueError, match=rf"^scene.yaml:1:\d+: objects.a.*{message}"):
        renderkit.load(scene_file(f"objects: {{a: {{type: gaussians3d, {block}}}}}"))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            "  b: {type: gaussians3d, means: []}",
            "scene.yaml:2:3: objects.a: is 2D, and 'b' is 3D",
        ),
        ("camera: {fov: 30}", "scene.yaml:3:1: camera: is for 3D objects"),
    ],
)
def test_2d_objects_mix_with_neither_3d_objects_nor_a_camera(scene_file, other, message):
    with pytest.raises(ValueError, match=message):
        renderkit.load(scene_file(f"objects:\n  a: {{type: gaussians2d, means: []}}\n{other}"))
