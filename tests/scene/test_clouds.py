"""Spheres and points in a scene: their keys, radii, colours and coordinates."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import renderkit
from renderkit import ops
from renderkit.io.clouds import Cloud, write_cloud
from renderkit.io.images.writer import write_image
from renderkit.scene import camera_paths
from renderkit.scene.module import get_camera, render_image
from renderkit.scene.serialization import save_scene
from tests.cloud_scenes import (
    FRONT,
    SIZE,
    TRANSFORM,
    VIEWMAT,
    all_camera_models,
    asymmetric_camera,
    both_types,
    grid_points,
    sphere_points,
    to_numpy,
    write_xyz,
)
from tests.splat_scenes import assert_fills, centroid

MAP = np.array([665171.25, 5648340.5, 233.0])
TWO = [[0, 0, 0], [1, 0, 0]]


def test_the_manuals_spheres_example(scene_file, device):
    text = """
    image: {size: [64, 32], background: white}
    objects:
      balls: {type: spheres, positions: [[0, 0, 0], [1, 0, 0]], radii: 0.3, colors: [tomato, "#3080ff"]}
    """
    scene = renderkit.load(scene_file(text), device=device)
    assert {name: value.tolist() for name, value in scene.objects["balls"].named_parameters()} == {
        "positions": TWO,
        "radii": pytest.approx([0.3, 0.3]),
        "colors": [pytest.approx([1, 99 / 255, 71 / 255]), pytest.approx([48 / 255, 128 / 255, 1])],
        "opacities": [1, 1],
    }
    frame = scene.render()
    assert_fills(frame.alpha)
    assert frame.color[16, [14, 50]].argmax(1).tolist() == [0, 2]
    assert frame.color[16, 32].tolist() == [1, 1, 1]


@both_types
@pytest.mark.parametrize(
    ("keys", "radius", "units"),
    [
        ({"radius": 0.25}, 0.25, "world"),
        ({"radius": "3px"}, 3, "pixels"),
        ({"radius": "3px", "radius_units": "world"}, 3, "pixels"),
        ({"radii": "2.5 PX"}, 2.5, "pixels"),
        ({"radii": [4, 4], "radius_units": "pixels"}, 4, "pixels"),
    ],
)
def test_spellings_of_a_radius(load_3d, kind, keys, radius, units):
    for source in ({"positions": TWO}, {"file": write_xyz("two.xyz", TWO)}, {"random": {"count": 2}}):
        model = load_3d({"type": kind, **source, **keys}).objects["a"]
        assert (model.radii.tolist(), model.spec.radius_units) == ([radius] * 2, units)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("radius: auto, radius_units: pixels", "needs `radius_units: world`"),
        ("radii: [3px, 4px]", "objects.a.radii: a list holds plain numbers; for pixels, add `radius_units"),
        ("colors: null", "objects.a.colors: expected a colour; a hex code needs quotes"),
        ("radius: 1, radii: 2", "objects.a: `radius` and `radii` exclude each other"),
        ("radius: [1, 2]", "objects.a.radius: is one value for all; a list goes under `radii`"),
        ("radius: big", "objects.a.radius: expected a number above 0, pixels such as 3px, or auto"),
        ("radius: 0px", "objects.a.radius: expected a number above 0"),
        ("radius: -1", "objects.a.radius: must be greater than 0, got -1"),
        ("radii: [1, 0]", "objects.a.radii.1: must be greater than 0, got 0"),
        ("radii: [1, 2, 3]", "objects.a: expected 2 rows to match positions, or 1 for all, but radii has 3"),
        ("radius_units: pixels", "objects.a: `radius_units: pixels` needs a `radius` or `radii`"),
        ("light: {direction: [0, 0, 0]}", "objects.a.light.direction: [0, 0, 0] is no direction"),
        ("light: {ambiant: 1}", "objects.a.light: unknown key 'ambiant'; did you mean 'ambient'?"),
        ("gamma: 0", "objects.a.gamma: must be greater than or equal to 0.00001"),
        ("normals: [0, 0, 1]", "objects.a: unknown key 'normals'"),
    ],
)
def test_invalid_keys_are_reported_with_their_location(scene_file, keys, message):
    with pytest.raises(ValueError, match=r"^scene\.yaml:2:\d+: ") as error:
        renderkit.load(scene_file(f"objects:\n  a: {{type: spheres, positions: {TWO}, {keys}}}"))
    assert message in str(error.value)


@both_types
def test_auto_radii_close_a_surface(load_3d, kind):
    file = write_xyz("globe.xyz", sphere_points(4000))
    scenes = [
        load_3d({"type": kind, "file": file, **keys}, camera=FRONT, size=(200, 200))
        for keys in ({}, {"radius": "auto"}, {"radii": "auto"})
    ]
    assert all(torch.equal(scene.objects["a"].radii, scenes[0].objects["a"].radii) for scene in scenes)
    frame = scenes[0].render()
    # The sphere is 62 pixels in radius. Through a hole, the depth would be that of its far side, near 5.
    assert (frame.depth[65:135, 65:135] < 3.6).float().mean() > 0.96
    assert frame.alpha[65:135, 65:135].mean() > 0.98
    # A cap that holds 8 of the 4,000 points has a radius of 0.09.
    assert frame.alpha.sum() < np.pi * (62.3 * 1.09) ** 2


@both_types
@pytest.mark.parametrize("positions", [[[1, 2, 3]], [[1, 2, 3]] * 20, TWO])
def test_one_or_two_points_are_visible(load_3d, kind, positions):
    assert_fills(load_3d({"type": kind, "file": write_xyz("a.xyz", positions)}).render().alpha, 0.6)


@both_types
def test_a_files_radii_hold_unless_the_scene_gives_others(load_3d, cwd, kind):
    write_cloud(cwd / "a.ply", Cloud(np.float64(TWO), radii=np.float32([0.25, 0.5])))
    assert load_3d({"type": kind, "file": "a.ply"}).objects["a"].radii.tolist() == [0.25, 0.5]
    auto = load_3d({"type": kind, "file": "a.ply", "radius": "auto"}).objects["a"].radii
    assert torch.equal(auto, load_3d({"type": kind, "positions": TWO}).objects["a"].radii)


def covered_radius(frame, kind):
    """A point's alpha falls as 1 - (d / r)², which sums to half of its disc."""
    return float(frame.alpha.detach().sum() * (2 if kind == "points" else 1) / np.pi) ** 0.5


@both_types
@all_camera_models
def test_a_world_radius_shrinks_with_distance_and_one_in_pixels_does_not(load_3d, kind, camera_model):
    focal = 40 if camera_model == "ortho" else 400
    camera = {**FRONT, "model": camera_model, "K": [[focal, 0, 24.2], [0, focal, 16.1], [0, 0, 1]]}
    for z in (-6, -12):
        block = {"type": kind, "positions": [0, 0, z / 2], "transform": {"scale": 2}}
        world = load_3d({**block, "radius": 0.15}, camera=camera).render()
        expected = 0.3 * focal / (1 if camera_model == "ortho" else 4 - z)
        assert covered_radius(world, kind) == pytest.approx(expected, rel=0.02)
        pixels = load_3d({**block, "radius": "9px"}, camera=camera)
        assert covered_radius(pixels.render(), kind) == pytest.approx(9, rel=0.02)
        assert covered_radius(pixels.render(scale=2), kind) == pytest.approx(18, rel=0.02)


@both_types
def test_a_subpixel_primitive_is_visible_between_pixel_centers(load_3d, kind):
    frame = load_3d({"type": kind, "positions": [0, 0, 0], "radius": 1e-7}, camera=FRONT).render()
    assert frame.alpha[15:17, 23:25].min() > 0.49 and frame.color[15:17, 23:25].min() > 0.1


def test_a_points_rim_blends_with_the_background(load_3d):
    block = {"type": "points", "positions": [0, 0, 0], "radius": "10px", "colors": "red", "opacities": 0.8}
    color = load_3d(block, camera=FRONT, background="blue").render().color[16, 31]
    alpha = 0.8 * (1 - (7.5**2 + 0.5**2) / 100)
    assert color.tolist() == pytest.approx([alpha, 0, 1 - alpha], abs=1e-5)


@pytest.mark.parametrize("per_pixel", [1, 3])
def test_points_per_pixel(load_3d, per_pixel):
    positions = [[0, 0, z / 10] for z in range(5)]
    block = {"type": "points", "positions": positions, "radius": "1000px", "opacities": 0.5}
    alpha = load_3d({**block, "points_per_pixel": per_pixel}, camera=FRONT).render().alpha
    assert alpha[16, 24].item() == pytest.approx(1 - 0.5**per_pixel, abs=1e-5)


def test_a_scan_far_denser_than_the_pixels_is_opaque(load_3d, cwd):
    write_cloud(cwd / "dense.ply", Cloud(sphere_points(30_000)))
    assert (
        load_3d({"type": "points", "file": "dense.ply"}, camera=FRONT).render().alpha[10:22, 18:30].mean()
        > 0.97
    )


@both_types
def test_max_count_downsamples_evenly_before_the_radii_are_derived(load_3d, kind):
    positions = np.concatenate([0.01 * grid_points(40), grid_points(40)])
    block = {"type": kind, "positions": positions, "colors": (positions + 1) / 2}
    model = load_3d({**block, "max_count": 400}).objects["a"]
    assert model.count == 400 and (model.positions.abs().amax(1) < 0.02).sum() <= 1
    assert torch.allclose(model.colors, (model.positions + 1) / 2, atol=1e-6)
    assert torch.equal(
        model.radii, load_3d({"type": kind, "positions": to_numpy(model.positions)}).objects["a"].radii
    )
    assert load_3d({**block, "max_count": "1M"}).objects["a"].count == 3200


def test_colors_and_shading_follow_what_the_file_has(load_3d):
    def model(*colors, **keys):
        return load_3d(
            {"type": "points", "file": write_xyz("a.xyz", grid_points(), *colors), **keys}
        ).objects["a"]

    varied, gray = 100 + np.round(50 * grid_points()), np.full((441, 3), 51)
    assert model(varied).spec.shading == "flat"
    assert to_numpy(model(varied).colors) == pytest.approx(varied / 255)
    assert model(gray).spec.shading == "lambert" and to_numpy(model(gray).colors) == pytest.approx(0.2)
    for by_height in (model(), model(varied, colors="Height"), model(0 * gray)):
        assert by_height.spec.shading == "lambert"
        assert by_height.colors[[0, 20, -1]].argmax(1).tolist() == [2, 2, 0]
    assert model(up="-x").colors[[0, 20]].argmax(1).tolist() == [0, 2]
    assert model(colors="-x").colors[[0, 20]].argmax(1).tolist() == [0, 2]
    assert model(varied, colors="tan").spec.shading == "lambert"
    assert model(varied, light={"ambient": 0.1}).spec.shading == "lambert"
    assert model(shading="flat").spec.shading == "flat"
    inline = load_3d({"type": "points", "positions": TWO}).objects["a"]
    assert inline.spec.shading == "flat" and inline.colors.tolist() == [[1, 1, 1]] * 2


def test_an_unrotated_survey_is_still_colored_by_its_height(load_3d, cwd):
    (cwd / "a.csv").write_text("east,north,elev\n0,5,0\n1,0,9\n", encoding="utf-8")
    for keys in ({}, {"up": "y"}):
        model = load_3d({"type": "points", "file": "a.csv", **keys}).objects["a"]
        assert model.spec.up == keys.get("up", "z") and model.colors.argmax(1).tolist() == [2, 0]


@pytest.mark.filterwarnings("error")
def test_a_survey_with_y_up_is_warned_of(load_3d):
    block = {"type": "points", "file": write_xyz("map.xyz", MAP + grid_points(3))}
    with pytest.warns(UserWarning, match="looks like a survey.*up: z"):
        load_3d(block)
    for up in "yz":
        assert load_3d({**block, "up": up}).objects["a"].spec.up == up


@pytest.mark.filterwarnings("error")
def test_an_opacity_of_solid_spheres_is_warned_of(load_3d):
    block = {"type": "spheres", "positions": TWO, "opacities": 0.5}
    with pytest.warns(UserWarning, match="give a `gamma`"):
        load_3d(block)
    assert load_3d({**block, "gamma": 0.3}).objects["a"].count == 2


def room_scan(count=20_000):
    """What a scanner sees from a corner of a hall, so that most points are near it."""
    directions = sphere_points(count)
    walls = np.where(directions > 0, [14, 1.5, 9], [-1, -1.5, -1])
    return directions * (walls / directions).min(1, keepdims=True)


def test_a_scan_is_framed_with_its_sparse_far_walls_but_not_its_outliers(load_3d):
    positions = np.concatenate([room_scan(), 500 * sphere_points(40)])
    subject = get_camera(load_3d({"type": "points", "file": write_xyz("room.xyz", positions)})).bounds
    assert np.ptp(subject.centers, axis=0) == pytest.approx([15, 3, 10], rel=0.05)


@pytest.mark.slow
def test_a_scans_sparse_far_walls_are_closed(load_3d):
    camera = {"position": [6, 0, 3], "look_at": [6, 1.5, 3], "up": "z", "fov": 60}
    scene = load_3d({"type": "points", "positions": room_scan(40_000)}, camera=camera)
    assert scene.render().alpha.mean() > 0.9


def test_only_scales_get_the_hint_of_a_nested_row(load_3d):
    with pytest.raises(ValueError, match=r"but radii has 3$"):
        load_3d({"type": "spheres", "positions": TWO, "radii": [1, 2, 3]})


def test_inline_spheres_are_all_framed(load_3d):
    block = {"type": "spheres", "positions": [*sphere_points(300), [9, 0, 0]], "radius": 0.1}
    assert get_camera(load_3d(block)).bounds.center == pytest.approx([4, 0, 0], abs=0.02)


@both_types
@pytest.mark.parametrize("image", [{}, {"size": [24, 16]}])
def test_a_fit_rescales_pixel_radii_to_the_targets_size(cwd, scene_file, device, kind, image):
    radius = "2px" if image else "60px"
    block = {"type": kind, "positions": TWO, "radius": radius}
    path = scene_file(json.dumps({"image": image, "camera": FRONT, "objects": {"a": block}}))
    write_image(cwd / "target.exr", render_image(renderkit.load(path, device=device), size=SIZE))
    overrides = {"fit.target": "target.exr", "fit.optimize": ["*.colors"]}
    assert renderkit.fit(path, "run", device=device, steps=1, overrides=overrides).summary["psnr"] > 40
    assert renderkit.load("run").objects["a"].radii.tolist() == [4 if image else 3.75] * 2


@both_types
def test_objects_interleave_as_one_would(load_3d, kind):
    first = {"type": kind, "positions": sphere_points(60)[:40], "radius": 0.3, "colors": [0.5]}
    second = {"type": kind, "positions": sphere_points(60)[40:] / 2, "radius": 0.15, "colors": "red"}
    whole = {**first, "positions": sphere_points(60), "colors": [[0.5] * 3] * 40 + ["red"] * 20}
    apart = load_3d(first, {**second, "transform": {"scale": 2}}, camera={**FRONT, "far": 9}).render()
    assert torch.allclose(apart.color, load_3d(whole, camera={**FRONT, "far": 9}).render().color, atol=1e-5)


@both_types
@pytest.mark.filterwarnings("ignore:.*looks like a survey")
def test_map_coordinates_render_as_small_ones_do(load_3d, kind):
    positions = np.round(sphere_points(200), 3)
    block = {"type": kind, "radius": 0.15, "colors": (positions + 1) / 2, "shading": "flat"}
    expected = load_3d({**block, "positions": positions}, camera=FRONT)
    assert expected.objects["a"].spec.origin == [0, 0, 0]
    map_camera = {key: MAP + value for key, value in FRONT.items()}
    file = write_xyz("map.xyz", MAP + positions)
    for keys, camera in [
        ({"positions": MAP + positions}, map_camera),
        ({"file": file}, map_camera),
        ({"file": file, "origin": [665170, 5648340, 230]}, map_camera),
        ({"positions": positions, "origin": MAP}, map_camera),
        ({"file": file, "transform": {"translate": -MAP}}, FRONT),
    ]:
        scene = load_3d({**block, **keys}, camera=camera)
        assert (scene.render().color - expected.render().color).abs().mean() < 1e-4
        assert np.array(scene.objects["a"].aabb()) - MAP == pytest.approx(
            np.array([positions.min(0), positions.max(0)]), abs=1e-5
        )


@both_types
def test_adjacent_tiles_of_a_survey_meet(load_3d, kind):
    positions = np.round(sphere_points(300) * [30, 10, 3], 2)
    block = {"type": kind, "radius": 1.5, "up": "z", "colors": "tan", "shading": "flat"}
    west, east = (MAP + positions[side] for side in (positions[:, 0] < 0, positions[:, 0] >= 0))
    center = np.array([MAP[0], MAP[2], -MAP[1]])  # in the scene's axes
    camera = {"look_at": center, "position": center + np.array([3, 40, 50])}
    tiles = load_3d({**block, "positions": west}, {**block, "positions": east}, camera=camera)
    assert tiles.objects["a"].spec.origin != tiles.objects["b"].spec.origin
    expected = load_3d(
        {**block, "positions": positions}, camera={"look_at": [0, 0, 0], "position": [3, 40, 50]}
    )
    assert expected.render().alpha.mean() > 0.1
    assert (tiles.render().alpha - expected.render().alpha).abs().mean() < 1e-4


def test_an_outlier_at_zero_does_not_cost_a_map_its_precision(load_3d):
    model = load_3d({"type": "points", "positions": [[0, 0, 0], *(MAP + 0.01 * grid_points(3))]}).objects["a"]
    assert to_numpy(model.positions)[1:] + np.array(model.spec.origin) - MAP == pytest.approx(
        0.01 * grid_points(3), abs=1e-6
    )


@pytest.mark.parametrize("positions", [[[100, 2000, 3]], [[0, 0, 0], [1e6, 0, 0], [0, 2e6, 1e6]]])
def test_ordinary_coordinates_are_stored_unchanged(load_3d, positions):
    assert load_3d({"type": "spheres", "positions": positions}).objects["a"].positions.tolist() == positions


@both_types
@pytest.mark.parametrize("radius", ["auto", "2px"])
@pytest.mark.filterwarnings("ignore:.*looks like a survey")
def test_a_saved_scene_renders_the_same(load_3d, cwd, device, kind, radius):
    block = {"file": write_xyz("map.xyz", MAP + sphere_points(300)), "max_count": 200, "transform": TRANSFORM}
    scene = load_3d(
        {"type": kind, **block, "radius": radius, **({"gamma": 0.1} if kind == "spheres" else {})}
    )
    with torch.no_grad():
        scene.objects["a"].positions *= 1.2  # nothing must be derived anew
    save_scene(scene, cwd / "run")
    assert scene.render().alpha.mean() > 0.2
    for path in ("run", "run/model.safetensors"):
        assert torch.equal(renderkit.load(path, device=device).render().color, scene.render().color)


@both_types
@pytest.mark.parametrize("shading", ["flat", "lambert"])
@pytest.mark.parametrize("positions", [[], [[0, 0, 9], [0, 0, 4], [50, 0, 0]]])
def test_none_in_view_gives_the_background_and_zero_gradients(load_3d, kind, shading, positions):
    block = {"type": kind, "positions": positions, "radius": 0.1, "colors": "height", "shading": shading}
    scene = load_3d(block, camera=FRONT, background="blue")
    frame = scene.render()
    assert (frame.color == frame.color.new_tensor([0, 0, 1])).all()
    assert not frame.alpha.any() and not frame.depth.any()
    sum(output.sum() for output in frame).backward()
    assert all(value.grad.shape == value.shape and not value.grad.any() for value in scene.parameters())


@both_types
def test_nans_among_good_values_are_skipped(load_3d, kind):
    broken = MAP + np.concatenate([sphere_points(200), [[np.nan, 0, 0], [0, np.inf, 0]]])
    save_file({"positions": broken}, "broken.safetensors")
    save_file({"positions": broken[:200]}, "good.safetensors")
    with pytest.warns(UserWarning, match="skipped 2 primitive"):
        frame = load_3d({"type": kind, "file": "broken.safetensors"}).render()
    assert_fills(frame.alpha)
    assert torch.equal(frame.color, load_3d({"type": kind, "file": "good.safetensors"}).render().color)


@both_types
@all_camera_models
def test_a_nan_parameter_leaves_every_pixel_finite(load_3d, kind, camera_model):
    block = {"type": kind, "radius": 0.3, "shading": "lambert"}
    scene = load_3d({**block, "positions": sphere_points(20)}, camera=asymmetric_camera(camera_model))
    with torch.no_grad():
        scene.objects["a"].positions[3, 1] = torch.nan
    assert all(output.isfinite().all() and output.any() for output in scene.render())


@pytest.mark.parametrize("scale", [1e-3, 1, 1e6])
def test_solid_spheres_occlude_each_other_at_any_scale_and_distance(load_3d, device, scale):
    positions = scale * np.array([[0, 0, -0.2], [0, 0, 0.2]])
    block = {"type": "spheres", "positions": positions, "radius": 0.5 * scale, "colors": ["red", "blue"]}
    scene = load_3d({**block, "shading": "flat"})
    assert scene.render().color[16, 24].tolist() == pytest.approx([0, 0, 1], abs=1e-5)
    for distance in (2, 100):
        viewmat = torch.eye(4, dtype=torch.float64)
        viewmat[2, 3] = distance * scale
        K = torch.tensor([[20.0 * distance, 0, 24.5], [0, 20 * distance, 16.5], [0, 0, 1]])
        frame = scene.render(camera=ops.Camera(viewmat, K, *SIZE))
        assert frame.color[16, 24].tolist() == pytest.approx([1, 0, 0], abs=1e-5)
        assert frame.depth[16, 24].item() == pytest.approx((distance - 0.7) * scale, rel=1e-4)


def test_a_far_outlier_is_not_culled_unless_the_camera_says_so(load_3d):
    block = {
        "type": "spheres",
        "positions": [[0, 0, -900], *(grid_points(11) + np.array([3, 0, 0]))],
        "radius": 0.1,
    }
    assert load_3d(block, camera=FRONT).render().alpha[16, 24] > 0.999
    assert load_3d(block, camera={**FRONT, "far": 100}).render().alpha[16, 24] == 0


@pytest.mark.parametrize("distance", [5e3, 5e6])
def test_a_far_outlier_is_rendered_and_leaves_the_rest_solid(load_3d, device, distance):
    block = {"type": "spheres", "positions": [[0, 0, 0], [0.3, 0, -0.6]], "radii": [0.5, 0.5]}
    block["colors"] = ["red", "blue"]
    outlier = {"positions": [-0.4 * distance, 0, -distance], "radii": 0.05 * distance, "colors": "lime"}
    alone = load_3d(block, camera=FRONT).render()
    scene = load_3d(block | {key: [*block[key], row] for key, row in outlier.items()}, camera=FRONT)
    frame, covered = scene.render(), alone.alpha > 0.5
    assert torch.allclose(frame.color[covered], alone.color[covered], atol=2e-3)
    assert torch.allclose(frame.depth[covered], alone.depth[covered], atol=2e-3)
    green = frame.color[..., 1] > 0.2
    assert green.any() and (frame.depth[green] > 0.9 * distance).all()
    frame.color.sum().backward()
    model = scene.objects["a"]
    assert model.positions.grad.isfinite().all() and (model.colors.grad > 0).all()


def test_an_outliers_extra_passes_clip_no_sphere_at_any_depth(load_3d):
    for depth in np.geomspace(1, 400, 30):
        block = {"type": "spheres", "positions": [[0, 0, -depth], [0, 0, 1e6]], "radii": [0.4 * depth, 1]}
        camera = {"position": [0, 0, 0], "look_at": [0, 0, -1], "near": 0.01}
        alone = load_3d(block, camera={**camera, "far": 2 * depth}).render()
        assert torch.allclose(load_3d(block, camera=camera).render().color, alone.color, atol=2e-3)


def test_soft_spheres_match_the_op_with_the_cameras_depth_range(load_3d, device):
    block = {"type": "spheres", "random": {"count": 30}, "gamma": 0.3, "opacities": 0.7, "shading": "flat"}
    for keys in ({"far": 12}, {"blend_range": 12}):
        scene = load_3d(block, camera={**asymmetric_camera("pinhole"), "near": 0.5, **keys})
        model, matrices = scene.objects["a"], (VIEWMAT, asymmetric_camera("pinhole")["K"])
        camera = ops.Camera(*(torch.tensor(m, dtype=torch.float32, device=device) for m in matrices), *SIZE)
        expected = ops.spheres(
            model.positions, model.radii, model.colors, camera, model.opacities, gamma=0.3, near=0.5, far=12
        )
        assert all(
            torch.allclose(*outputs, atol=1e-5) for outputs in zip(scene.render(), expected, strict=True)
        )


def test_a_soft_sphere_looks_the_same_around_an_orbit(load_3d, device):
    scene = load_3d({"type": "spheres", "positions": [1, 2, 3], "radius": 1, "gamma": 0.5})
    orbit = camera_paths.orbit_path(get_camera(scene), SIZE, torch.device(device), 1)
    for time in (0, 0.1, 0.37):
        assert torch.allclose(scene.render(camera=orbit(time)).color, scene.render().color, atol=2e-3)


@all_camera_models
@pytest.mark.parametrize("block", [
    {"type": "gaussians3d", "scales": 0.05},
    {"type": "points", "radius": "3px"},
    {"type": "points", "radius": 0.25},
    {"type": "spheres", "radius": 0.15},
    {"type": "mvp", "scales": 0.1},
])  # fmt: skip
def test_a_position_projects_to_the_same_pixel_for_every_type(load_3d, camera_model, block):
    camera = asymmetric_camera(camera_model)
    (fx, _, cx), (_, fy, cy), _ = camera["K"]
    x, y, z = 1.2, -0.7, 3.7  # in camera space
    factor = {"pinhole": 1 / z, "ortho": 1, "fisheye": np.arctan2(np.hypot(x, y), z) / np.hypot(x, y)}[
        camera_model
    ]
    key = "means" if block["type"] == "gaussians3d" else "positions"
    frame = load_3d({**block, key: [1.1, 0.5, 0.3]}, camera=camera).render(scale=8)
    expected = [8 * (fx * factor * x + cx), 8 * (fy * factor * y + cy)]
    # In perspective, a sphere's silhouette is centred a quarter of a pixel further out than its centre.
    bulge = 0.25 * (block["type"] == "spheres" and camera_model == "pinhole")
    assert centroid(frame.alpha) == pytest.approx(expected, abs=0.1 + bulge)


@pytest.mark.parametrize("keys", [
    {"type": "points", "radius": 0.4},
    {"type": "points", "radius": "5px"},
    {"type": "spheres", "radius": 0.4, "gamma": 0.3},
])  # fmt: skip
def test_a_fit_recovers_what_it_is_told_to_optimize(load_3d, cwd, device, keys):
    positions = np.array([[-1, 0.3, 0], [0.1, -0.4, 0.2], [1.1, 0.5, -0.3]])
    camera = {**FRONT, "model": "ortho", "height": 2.5}
    block = {**keys, "positions": positions, "colors": ["tomato", "gold", "teal"]}
    write_image(cwd / "target.png", render_image(load_3d(block, camera=camera)))
    start = load_3d(
        {**block, "positions": positions + np.array([0.1, -0.1, 0]), "colors": "grey"}, camera=camera
    )
    overrides = {"fit.target": "target.png", "fit.optimize": ["objects.a.positions", "*.colors"]}
    result = renderkit.fit("scene.yaml", "run", device=device, steps=150, overrides=overrides)
    fitted = result.scene.objects["a"]
    assert result.summary["psnr"] > 40
    assert to_numpy(fitted.positions)[:, :2] == pytest.approx(positions[:, :2], abs=0.01)
    assert torch.equal(fitted.radii, start.objects["a"].radii)
    assert torch.equal(renderkit.load("run", device=device).render().color, result.scene.render().color)
