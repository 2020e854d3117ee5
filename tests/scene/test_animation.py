"""Keyframes of objects and of the background."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import renderkit
from renderkit.errors import InputError
from renderkit.geometry.splines import monotone_cubic
from renderkit.primitives import TYPES, spec_class
from renderkit.scene.module import get_camera, resize
from tests.captures import write_capture
from tests.splat_scenes import centroid, covered_box

CAMERA = {"position": [0, 0, 5], "look_at": [0, 0, 0], "near": 0.1, "far": 20}
POINTS = [[-0.6, 0, 0], [0.5, 0.4, 0.2]]
MOVED = [[-0.2, -0.4, 0], [0.1, 0.8, 0.6]]
TRANSFORM = (
    {"scale": 1, "rotate": [0, 0, 0], "translate": [0, 0, 0]},
    {"scale": 1.5, "rotate": [40, 0, 720], "translate": [0.4, 0, -1]},
)
TRANSFORM_2D = (
    {"scale": 1, "rotate": 0, "translate": [0, 0]},
    {"scale": 0.5, "rotate": 400, "translate": [4, -2]},
)
QUATS = [[1, 0, 0, 0]], [[0.8, 0, 0, 0.6]]
CLOUD = {
    "transform": TRANSFORM,
    "positions": (POINTS, MOVED),
    "radii": ([0.4, 0.3], [0.7, 0.2]),
    "colors": ([[1, 0, 0]], [[0, 0.4, 1]]),
    "opacities": ([1], [0.2]),
    "light": ({"direction": [1, 0, 1], "ambient": 0.1}, {"direction": [0, 1, 1], "ambient": 0.9}),
}
# For each type, its other keys, and the first and the last value of each key that can be animated.
CASES = {
    "gaussians3d": (
        {},
        {
            "transform": TRANSFORM,
            "means": (POINTS, MOVED),
            "scales": ([[0.4, 0.1, 0.1]], [[0.2, 0.3, 0.1]]),
            "opacities": ([1], [0.2]),
            "colors": CLOUD["colors"],
            "blur": (0.3, 4),
            "quats": QUATS,
        },
    ),
    "spheres": ({}, CLOUD | {"gamma": (0.3, 0.8)}),
    "points": ({"normals": [0, 0, 1]}, CLOUD),
    "mvp": (
        {"resolution": 8, "step": 0.05, "template": [[[[1, 1, 1, 1]] * 2] * 2] * 2},
        {
            "transform": TRANSFORM,
            "positions": (POINTS, MOVED),
            "scales": ([[0.6, 0.2, 0.4]], [[0.3, 0.5, 0.4]]),
            "colors": CLOUD["colors"],
            "densities": ([1], [0.4]),
            "fade_scale": (1, 9),
            "fade_exponent": (2, 8),
            "quats": QUATS,
        },
    ),
    "gaussians2d": (
        {},
        {
            "transform": TRANSFORM_2D,
            "means": ([[10, 10], [20, 14]], [[14, 4], [26, 18]]),
            "scales": ([[4, 1]], [[2, 3]]),
            "angles": ([0], [500]),
            "colors": CLOUD["colors"],
            "alphas": ([1], [0.2]),
        },
    ),
    "hashgrid": (
        {"levels": 1, "base_resolution": 4, "growth": 2, "table": [[n % 5 / 5] for n in range(32)]}
        | {"hidden_weights": [[1]]},
        {
            "transform": TRANSFORM_2D,
            "hidden_biases": ([0], [0.3]),
            "output_weights": ([[1]], [[0.2]]),
            "output_biases": ([0], [0.4]),
        },
    ),
}


def load(block, device="cpu", **scene):
    camera = {} if block["type"] in ("gaussians2d", "hashgrid") else {"camera": CAMERA}
    return renderkit.load(
        {"image": {"size": [32, 24]}, **camera, "objects": {"a": block}, **scene}, device=device
    )


def first_values(kind):
    fixed, animated = CASES[kind]
    return {"type": kind, **fixed, **{key: values[0] for key, values in animated.items()}}


def moving(kind):
    last = {key: values[1] for key, values in CASES[kind][1].items()}
    return first_values(kind) | {"keyframes": [{"time": 1}, {"time": 5, **last}]}


def lerp(first, last, fraction):
    if isinstance(first, dict):
        return {key: lerp(first[key], last[key], fraction) for key in first}
    return ((1 - fraction) * np.array(first) + fraction * np.array(last)).tolist()


def assert_same(actual, expected):
    assert expected.alpha.max() > 0.1
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", TYPES)
def test_the_cases_and_the_manual_have_every_key_that_can_be_animated(kind):
    keys = type(spec_class(kind).model_validate(moving(kind)).keyframes[0]).model_fields.keys() - {"time"}
    assert keys - {"radius"} == CASES[kind][1].keys()
    bases = [spec_class(kind), *spec_class(kind).__bases__]
    described = " ".join(base.model_fields["keyframes"].description for base in bases)
    assert all(f"`{key}`" in described for key in keys)


@pytest.mark.parametrize(("kind", "key"), [(kind, key) for kind in CASES for key in CASES[kind][1]])
def test_a_time_shows_the_still_scene_of_the_interpolated_value(kind, key, device):
    first, last = CASES[kind][1][key]
    scene = load(first_values(kind) | {"keyframes": [{"time": 1}, {"time": 5, key: last}]}, device)
    half_angle = np.arctan2(0.6, 0.8) * 0.3
    between = [[np.cos(half_angle), 0, 0, np.sin(half_angle)]] if key == "quats" else lerp(first, last, 0.3)
    for time, value in ((None, first), (0, first), (2.2, between), (5, last), (99, last)):
        assert_same(scene.render(at=time), load(first_values(kind) | {key: value}, device).render())
    assert any(
        (now - first).abs().max() > 4e-3
        for now, first in zip(scene.render(at=2.2), scene.render(), strict=True)
    )


@pytest.mark.parametrize("kind", TYPES)
def test_the_first_keyframe_replaces_the_objects_own_values(kind):
    fixed, animated = CASES[kind]
    first, last = ({key: values[end] for key, values in animated.items()} for end in (0, 1))
    keyframes = [{"time": 1, **first}, {"time": 5, **last}]
    for own in ({}, last):
        scene = load({"type": kind, **fixed, **own, "keyframes": keyframes})
        assert_same(scene.render(), load(first_values(kind)).render())
        assert_same(scene.render(at=2), load(moving(kind)).render(at=2))


def test_a_key_left_out_holds_and_whole_turns_go_all_the_way_round(device):
    keyframes = [
        {"time": 0},
        {"time": 1, "colors": "blue"},
        {"time": 9, "transform": {"rotate": [0, 0, 720]}},
    ]
    block = {"type": "gaussians3d", "means": [1, 0, 0], "colors": 1, "transform": {"scale": 1.2}}
    scene = load(block | {"keyframes": keyframes}, device)
    offsets = np.array([centroid(scene.render(at=time).alpha) for time in np.linspace(1, 9, 60)]) - (16, 12)
    assert np.linalg.norm(offsets, axis=1) == pytest.approx(1.2 * 12 / np.tan(np.pi / 8) / 5, abs=0.1)
    angles = np.unwrap(np.arctan2(-offsets[:, 1], offsets[:, 0]))
    assert angles[-1] == pytest.approx(4 * np.pi, abs=0.02) and (np.diff(angles) > -1e-3).all()
    assert centroid(scene.render(at=0.5).alpha) == pytest.approx(offsets[0] + (16, 12))
    assert scene.render().color.shape[2] == 3 and not scene.render(at=4).color[..., :2].any()


def test_quaternions_take_the_shorter_arc_whatever_their_sign_and_length():
    block = first_values("gaussians3d")
    near, far = (
        load(block | {"keyframes": [{"time": 0}, {"time": 1, "quats": quat}]}).render(at=0.3)
        for quat in ([0.8, 0, 0, 0.6], [-8, 0, 0, -6])
    )
    assert_same(far, near)


@given(st.lists(st.tuples(st.floats(0.01, 5), st.integers(-3, 3)), min_size=2, max_size=6), st.floats(0, 30))
def test_the_spline_stays_between_its_knots_with_finite_gradients(steps, time):
    times, values = np.cumsum([span for span, _ in steps]).tolist(), [float(value) for _, value in steps]
    knots = torch.tensor(values, dtype=torch.float64, requires_grad=True)
    value = monotone_cubic(times, knots.unbind(), time)
    assert value.item() == pytest.approx(monotone_cubic(times, np.array(values), time))
    after = min(max(np.searchsorted(times, time), 1), len(times) - 1)
    assert min(values[after - 1 : after + 1]) - 1e-9 <= value <= max(values[after - 1 : after + 1]) + 1e-9
    value.backward()
    assert knots.grad.sum().item() == pytest.approx(1)  # as adding a constant to all moves it by that


@pytest.mark.parametrize("kind", TYPES)
def test_gradients_at_a_time_are_the_still_scenes_times_the_first_keyframes_weight(kind, device):
    animated = {key: values for key, values in CASES[kind][1].items() if key != "quats"}
    last = {key: values[1] for key, values in animated.items()}
    scene = load(first_values(kind) | {"keyframes": [{"time": 0}, {"time": 1, **last}]}, device)
    still = load(first_values(kind) | {key: lerp(*ends, 0.25) for key, ends in animated.items()}, device)
    for frame in (scene.render(at=0.25), still.render()):
        (frame.color * torch.linspace(0, 1, 32, device=device)[:, None]).square().sum().backward()
    for key, array in scene.objects["a"].arrays().items():
        expected = still.objects["a"].get_parameter(key).grad * (0.75 if key in animated else 1)
        torch.testing.assert_close(
            array.grad, expected, atol=5e-3 * expected.abs().max().item() + 1e-6, rtol=0
        )


def test_held_quaternions_have_finite_gradients(device):
    keyframes = [{"time": 0}, {"time": 1}, {"time": 2, "quats": QUATS[1]}]
    scene = load(first_values("gaussians3d") | {"keyframes": keyframes}, device)
    for time in (0.5, 1.5):
        (grad,) = torch.autograd.grad(scene.render(at=time).color[:10].sum(), scene.objects["a"].quats)
        assert grad.isfinite().all() and grad.any()


def test_the_background_and_the_camera_follow_the_same_clock(device):
    image = {
        "size": [32, 24],
        "background": 0.2,
        "keyframes": [{"time": 0}, {"time": 4, "background": "red"}],
    }
    camera = CAMERA | {"keyframes": [{"time": 0}, {"time": 2, "position": [0, 0, 9]}]}
    scene = load(first_values("gaussians3d"), device, image=image, camera=camera)
    still = {"size": [32, 24], "background": [0.4, 0.15, 0.15]}
    expected = load(first_values("gaussians3d"), device, image=still, camera=CAMERA | {"position": [0, 0, 7]})
    assert_same(scene.render(at=1, scale=2), expected.render(scale=2))
    assert scene.duration == 4 and expected.duration == 0


@pytest.mark.parametrize("kind", ["gaussians3d", "spheres", "points", "mvp"])
@pytest.mark.parametrize("motion", ["turns", "growth", "positions"])
def test_the_automatic_camera_frames_the_whole_motion_and_stays_still(kind, motion):
    position, size = (
        ("means" if kind == "gaussians3d" else "positions"),
        CASES[kind][1].keys() & {"scales", "radii"},
    )
    (size,) = size
    change = {
        "turns": {"transform": {"rotate": [0, 0, 360 * 128], "translate": [0, 0, 1]}},
        "growth": {size: 1.5},
        "positions": {position: [-4, 3, 0]},
    }[motion]
    block = {"type": kind, position: [3, 0, 0], size: 0.4, "keyframes": [{"time": 0}, {"time": 1, **change}]}
    scene = load(block, camera=None, image={"size": [64, 48]})
    camera = get_camera(scene).render_settings(scene.size, torch.device("cpu")).camera
    frames = [scene.render(at=time) for time in (*np.linspace(0, 0.0078, 9), 0.5, 1)]
    boxes = np.array([covered_box(frame.alpha, 0.2) for frame in frames])
    assert boxes.min() > 0 and boxes.max() < 1 and (boxes[:, 2:].max(0) - boxes[:, :2].min(0)).max() > 0.4
    assert_same(frames[-1], scene.render(at=1, camera=camera))


def test_spheres_that_move_away_stay_within_the_blend_range():
    keyframes = [{"time": 0}, {"time": 1, "transform": {"translate": [0, 0, -100], "scale": 20}}]
    block = {"type": "spheres", "positions": [0, 0, 0], "radii": 1, "keyframes": keyframes}
    assert load(block, camera={"position": [0, 0, 5], "look_at": [0, 0, 0]}).render(at=1).alpha[12, 16] > 0.99


@pytest.mark.parametrize("kind", ["gaussians2d", "hashgrid"])
def test_a_2d_transform_turns_clockwise_about_the_centre_and_cuts_off_the_canvas(kind, device):
    block = first_values(kind) | {"size": [24, 24]} | ({"opaque": True} if kind == "gaussians2d" else {})
    block.pop("alphas", None)

    def render(size=24, **transform):
        scene = load(block | {"transform": transform}, device, image={"size": [size, size]})
        return torch.cat([(frame := scene.render()).color, frame.alpha[..., None]], 2)

    plain = render()
    torch.testing.assert_close(render(rotate=90), plain.rot90(-1), atol=1e-4, rtol=0)
    shifted = render(translate=[5, 0])
    torch.testing.assert_close(shifted[:, 5:], plain[:, :-5], atol=1e-4, rtol=0)
    assert not shifted[:, :5].any()
    assert render(translate=[0.25, 0])[3, 0, -1].item() == pytest.approx(0.75)
    torch.testing.assert_close(render(scale=0.5)[8:16, 8:16], render(12)[2:10, 2:10], atol=0.03, rtol=0)


def test_pixel_radii_are_animated_and_resized():
    block = {"type": "points", "positions": [0, 0, 0]}
    scene = load(block | {"keyframes": [{"time": 0, "radius": "2px"}, {"time": 1, "radius": "6px"}]})
    assert_same(scene.render(at=0.5), load(block | {"radius": "4px"}).render())
    doubled = scene.render(at=0.5, scale=2)
    resize(scene, (64, 48))
    assert_same(scene.render(at=0.5), doubled)


def test_a_keyframe_wins_over_a_dicts_array_and_adds_to_a_files_transform(cwd):
    block = {"type": "gaussians3d", "means": np.array(POINTS), "transform": {"scale": 2}}
    load(block | {"keyframes": [{"time": 0, "means": MOVED}, {"time": 7}]}).save("a.safetensors")
    keyframes = [{"time": 0, "transform": {"translate": [1, 0, 0]}}, {"time": 1}]
    scene = load({"type": "gaussians3d", "file": "a.safetensors", "keyframes": keyframes})
    assert_same(
        scene.render(),
        load(block | {"means": MOVED, "transform": {"scale": 2, "translate": [1, 0, 0]}}).render(),
    )
    assert load({"type": "gaussians3d", "file": "a.safetensors"}).duration == 0


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("name", ["a.yaml", "a.safetensors"])
def test_a_saved_scene_moves_as_it_did(cwd, kind, name):
    image = {"size": [32, 24], "keyframes": [{"time": 0, "background": "navy"}, {"time": 6, "background": 1}]}
    scene = load(moving(kind), image=image)
    with torch.no_grad():
        next(scene.parameters()).mul_(0.9)
    scene.save(name)
    again = renderkit.load(name, device="cpu")
    assert again.duration == 6
    for time in (None, 2, 6):
        assert torch.equal(again.render(at=time).color, scene.render(at=time).color)


def test_a_primitive_that_a_save_leaves_out_leaves_its_keyframes(cwd):
    scene = load(moving("spheres"))
    scene.objects["a"].positions.data[0] = torch.nan
    with pytest.warns(UserWarning, match="left out 1 primitive"):
        scene.save("a.yaml")
    assert_same(renderkit.load("a.yaml", device="cpu").render(at=2), scene.render(at=2))


@pytest.mark.parametrize("kind", ["gaussians3d", "points"])
def test_a_file_that_holds_no_motion_says_so(cwd, kind):
    with pytest.warns(UserWarning, match="holds no motion, so 1 object.* first keyframe: a"):
        load(moving(kind)).save("a.ply")


@pytest.mark.slow
def test_a_compressed_image_says_that_it_holds_no_motion(cli):
    load(moving("gaussians2d")).save("a.yaml")
    assert "a .g2d file holds no motion" in cli("convert", "a.yaml", "a.g2d", "--psnr", "20").err


@pytest.mark.slow
def test_a_mesh_says_that_it_holds_no_motion(cli):
    for module in ("skimage", "scipy", "fast_simplification", "trimesh"):
        pytest.importorskip(module)
    load(moving("spheres")).save("a.yaml")
    outcome = cli("mesh", "a.yaml", "-o", "a.ply", "--voxel-size", "0.1")
    assert outcome.code == 0 and "a mesh holds no motion, so 1 object" in outcome.err


@pytest.mark.parametrize("kind", ["spheres", "points"])
def test_keyframes_in_map_coordinates_count_from_the_origin_too(cwd, kind):
    first, last = (np.add(rows, [637_000, 846_000, 30]).tolist() for rows in (POINTS, MOVED))
    block = {"type": kind, "radii": 0.3, "transform": {"translate": [-637_000, -846_000, -30]}}
    scene = load(block | {"positions": first, "keyframes": [{"time": 0}, {"time": 1, "positions": last}]})
    scene.save("a.yaml")
    expected = load({"type": kind, "radii": 0.3, "positions": MOVED}).render()
    assert_same(scene.render(at=1), expected)
    assert_same(renderkit.load("a.yaml", device="cpu").render(at=1), expected)


def test_max_count_keeps_the_same_rows_of_the_keyframes():
    block = {
        "type": "spheres",
        "positions": [[-1, 0, 0], [-0.9, 0, 0], [1, 0, 0]],
        "radii": 0.3,
        "max_count": 2,
    }
    last = {"colors": ["red", "lime", "blue"]}
    scene = load(block | {"keyframes": [{"time": 0}, {"time": 1, **last}]})
    assert_same(scene.render(at=1), load(block | last).render())


@pytest.mark.parametrize("own", [{}, {"means": POINTS}])
def test_one_row_in_the_first_keyframe_places_all_the_primitives(own):
    block = {"type": "gaussians3d", "colors": ["red", "blue"]}
    scene = load(block | own | {"keyframes": [{"time": 0, "means": [0, 0, 0]}, {"time": 1, "means": MOVED}]})
    assert_same(scene.render(), load(block | {"means": [[0, 0, 0]] * 2}).render())
    assert_same(scene.render(at=1), load(block | {"means": MOVED}).render())


@pytest.mark.parametrize(
    ("assignment", "advice"),
    [
        ("image.background=white", "image.keyframes.0.background, or image.keyframes=null"),
        ("camera.fov=20", "camera.keyframes.0.fov"),
        ("objects.a.radii=2", "objects.a.keyframes.0.radius,"),
        ("objects.a.transform.scale=2", "objects.a.keyframes.0.transform.scale"),
        ("objects.a.transform={scale: 2}", "objects.a.keyframes.0.transform.scale"),
        ("objects.a.transform.translate=[1, 0, 0]", None),
        ("objects.a.colors=red", None),
        ("objects.a.keyframes.0.radius=2", None),
        ("image.keyframes=null", None),
    ],
)
def test_an_override_that_the_first_keyframe_replaces_is_named(cli, scene_file, assignment, advice):
    path = scene_file("""
image: {size: 8x8, keyframes: [{time: 0, background: red}, {time: 1}]}
camera: {keyframes: [{time: 0, fov: 30}, {time: 1}]}
objects:
  a:
    type: spheres
    positions: [0, 0, 0]
    keyframes: [{time: 0, radius: 1, transform: {scale: 3}}, {time: 1, colors: blue}]
""")
    outcome = cli("render", path, "--set", assignment)
    assert outcome.code == 0 and (f"; set {advice}" in outcome.err if advice else not outcome.err)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("keyframes: [{time: 0}]", "two keyframes or more"),
        ("keyframes: [{time: 1}, {time: 0}]", "the times must rise"),
        ("keyframes: [{time: 0}, {time: 1, color: red}]", "keyframes.1: unknown key 'color'; did you mean"),
        ("keyframes: [{time: 0}, {time: 1, rotate: [0, 9, 0]}]", "it goes under `transform`"),
        ("keyframes: [{time: 0}, {time: 1, shading: flat}]", "it cannot be animated"),
        ("transform: {keyframes: []}", "they go beside `transform`"),
        ("keyframes: [{time: 0}, {time: 1, opacities: 2}]", "keyframes.1.opacities"),
        ("keyframes: [{time: 0}, {time: 1, radii: [1, 2, 3]}]", "keyframes.1.radii has 3"),
        ("keyframes: [{time: 0}, {time: 1, radius: auto}]", "`auto` goes in the object"),
        ("radius: 1, keyframes: [{time: 0}, {time: 1, radius: 2px}]", "the object needs one too"),
        ("keyframes: [{time: 0}, {time: 1, light: {direction: x}}]", "has no value to change from"),
        ("light: {direction: -x}, keyframes: [{time: 0}, {time: 1, light: {direction: x}}]", "its opposite"),
    ],
)
def test_wrong_keyframes_are_named(scene_file, block, message):
    path = scene_file(f"objects: {{a: {{type: spheres, positions: {POINTS}, {block}}}}}")
    with pytest.raises(InputError, match=r"scene\.yaml:1") as error:
        renderkit.load(path)
    assert message in str(error.value)


@pytest.mark.parametrize("time", [-1, float("nan"), float("inf"), "1"])
def test_a_wrong_time_is_refused(time):
    with pytest.raises(InputError, match="at: expected a number of seconds"):
        load(moving("points")).render(at=time)


def test_a_fit_moves_the_first_keyframe_and_keeps_the_others(cli, scene_file):
    block = first_values("gaussians3d") | {"keyframes": [{"time": 0}, {"time": 1, "means": MOVED}]}
    scene_file(json.dumps({"image": {"size": [32, 24]}, "camera": CAMERA, "objects": {"a": block}}))
    cli("render", "scene.yaml", "--at", 0.1, "-o", "target.png")
    fit = "fit scene.yaml --set fit.target=target.png --set fit.optimize=objects.a.means --steps 150 -o run"
    assert cli(*fit.split()).code == 0 == cli(*fit.split(), "--resume").code
    run = renderkit.load("run", device="cpu")
    assert run.objects["a"].means[:, :2].detach().numpy() == pytest.approx(
        np.array(lerp(POINTS, MOVED, 0.1))[:, :2], abs=0.03
    )
    assert_same(run.render(at=1), renderkit.load("scene.yaml", device="cpu").render(at=1))


def test_a_fit_sees_a_2d_transform(cwd, device):
    block = {
        "type": "gaussians2d",
        "means": [[8, 12]],
        "scales": 3,
        "opaque": True,
        "transform": {"translate": [9, 0]},
    }
    target = load(block | {"means": [[9, 11]]}).render().color.detach().clamp(0, 1)
    renderkit.render(load(block | {"means": [[9, 11]]}), "target.png")
    (cwd / "scene.yaml").write_text(json.dumps({"objects": {"a": block}, "fit": {"target": "target.png"}}))
    fitted = renderkit.fit("scene.yaml", steps=300, device=device).scene
    assert fitted.objects["a"].means[0].tolist() == pytest.approx([9, 11], abs=0.1)
    assert (fitted.render().color.cpu() - target).abs().max() < 0.05


@pytest.mark.parametrize(
    ("block", "options", "message"),
    [
        ({"means": POINTS, "keyframes": [{"time": 0}, {"time": 1, "means": MOVED}]}, {"count": 50}, "by row"),
        (moving("gaussians3d"), {}, "cannot follow it into a capture's coordinates"),
        ({"keyframes": [{"time": 0}, {"time": 1}]}, {}, "is for an object that has values"),
    ],
)
def test_a_fit_refuses_what_would_spoil_the_keyframes(scene_file, block, options, message):
    write_capture()
    scene_file(json.dumps({"objects": {"a": {"type": "gaussians3d", **block}}, "fit": {"target": "capture"}}))
    with pytest.raises(InputError, match=message):
        renderkit.fit("scene.yaml", steps=200, **options)
