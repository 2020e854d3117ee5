"""The contract of every primitive type. A new line in `TYPES` is held to all of it."""

import inspect
import json

import numpy as np
import pytest
import torch

import renderkit
from renderkit import ops
from renderkit.primitives import TYPES, model_class, spec_class, types_3d
from renderkit.primitives.base2d import Primitive2D
from renderkit.primitives.base3d import Primitive3D
from renderkit.primitives.schema2d import Object2DSpec
from renderkit.scene.serialization import save_scene
from renderkit.scene.source import read_source
from renderkit.train.strategies import preset_strategy
from tests.cloud_scenes import FRONT, TRANSFORM, to_numpy

every_type = pytest.mark.parametrize("kind", TYPES)
every_3d_type = pytest.mark.parametrize("kind", types_3d())
with_primitive_rows = pytest.mark.parametrize(
    "kind", [kind for kind in TYPES if spec_class(kind).ROWS_ARE_PRIMITIVES]
)

RANDOM = {"random": {"count": 20}}


@pytest.fixture
def load(scene_file, device, kind):
    def load(*blocks, camera=None, **image):
        objects = {name: {"type": kind, **block} for name, block in zip("ab", blocks, strict=False)}
        scene = {"image": {"size": [40, 30], **image}, "camera": camera, "objects": objects}
        return renderkit.load(scene_file(json.dumps(scene, default=np.ndarray.tolist)), device=device)

    return load


@every_type
def test_its_classes_agree(kind):
    spec, model = spec_class(kind), model_class(kind)
    assert tuple(model.PARAMETERS) == spec.ARRAYS
    assert {*spec.ARRAYS, *spec.SOURCE_KEYS, *preset_strategy(kind, on_image=True).OWN_KEYS} <= set(
        spec.model_fields
    )
    if kind in types_3d():
        assert issubclass(model, Primitive3D)
        assert set(preset_strategy(kind, on_image=False).OWN_KEYS) <= set(spec.model_fields)
        assert set(preset_strategy(kind, on_image=False).MODIFIES) <= set(spec.ARRAYS)
    else:
        assert issubclass(spec, Object2DSpec) and issubclass(model, Primitive2D)


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("gaussians2d", "cutoff"),
        ("gaussians3d", "antialiased"),
        ("mvp", "fade_scale"),
        ("mvp", "fade_exponent"),
        ("points", "points_per_pixel"),
        ("spheres", "gamma"),
    ],
)
def test_a_schema_default_matches_the_ops(kind, key):
    """A schema cannot take its default from the op, which imports torch."""
    op_default = inspect.signature(getattr(ops, kind)).parameters[key].default
    assert spec_class(kind).model_fields[key].default == op_default


@every_type
def test_printing_a_scene_names_the_type_and_its_settings(load, kind):
    expected = {
        "gaussians2d": "Gaussians2D(count=20, size=(40, 30))",
        "gaussians3d": "Gaussians3D(count=20, sh_degree=0)",
        "hashgrid": "HashGrid(count=20, size=(40, 30), levels=12, features=2, hidden_units=32)",
        "mvp": "VolumetricPrimitives(count=20, template=(48, 48, 48, 2))",
        "points": "Points(count=20, radius_units='world', shading='flat', points_per_pixel=8)",
        "spheres": "Spheres(count=20, radius_units='world', shading='lambert', gamma=0.0001)",
    }
    assert f"(a): {expected[kind]}" in str(load(RANDOM))


@pytest.mark.parametrize("kind", ["gaussians3d"])
@pytest.mark.parametrize(("n_coeffs", "degree"), [(3, 1), (8, 2), (15, 3)])
def test_printing_gaussians_shows_the_sh_degree(load, n_coeffs, degree):
    scene = load(RANDOM | {"harmonics": np.zeros((1, n_coeffs, 3))})
    assert str(scene.objects["a"]) == f"Gaussians3D(count=20, sh_degree={degree})"


def test_each_has_an_example(root):
    """`renderkit test` compares the examples with their golden images."""
    scenes = [read_source(path).spec for path in (root / "configs").glob("*.yaml")]
    assert {spec.type for scene in scenes for spec in scene.objects.values()} == set(TYPES)


@every_type
def test_a_seed_gives_the_same_object(load, kind):
    first, again, other = (load({"random": {"count": 20, "seed": seed}}) for seed in (1, 1, 2))
    assert first.objects["a"].count == 20
    assert all(map(torch.equal, first.parameters(), again.parameters()))
    assert not torch.equal(first.render().color, other.render().color)


@every_type
def test_a_saved_scene_and_its_model_file_render_the_same(load, cwd, device, kind):
    scene = load(RANDOM)
    with torch.no_grad():
        next(scene.parameters()).mul_(1.2)  # nothing must be derived or framed anew
    save_scene(scene, cwd / "run")
    assert ("camera" in (cwd / "run/scene.yaml").read_text()) == (kind in types_3d())
    for path in ("run", "run/model.safetensors"):
        assert all(map(torch.equal, renderkit.load(path, device=device).render(), scene.render()))


@every_type
def test_gradients_reach_its_arrays(load, kind):
    scene = load(RANDOM)
    with torch.inference_mode():  # what a scene caches must serve autograd later
        scene.render()
    sum(output.square().sum() for output in scene.render()).backward()
    model = scene.objects["a"]
    for key, array in model.arrays().items():
        assert array.grad.isfinite().all() and (array.grad.any() or model.explain_zero_grad(key)), key


@every_type
def test_autocast_changes_nothing(load, device, kind):
    scene = load(RANDOM, RANDOM | ({"transform": TRANSFORM} if kind in types_3d() else {}))
    with torch.autocast(device, torch.bfloat16):
        frame = scene.render()
    assert all(map(torch.equal, frame, scene.render()))


@with_primitive_rows
def test_no_primitives_renders_the_background(load, kind):
    frame = load({spec_class(kind).ARRAYS[0]: []}, background="blue").render()
    assert frame.color.tolist() == [[[0, 0, 1]] * 40] * 30
    assert not frame.alpha.any() and not frame.depth.any()


@every_3d_type
def test_transforming_its_arrays_matches_transforming_the_camera(load, kind):
    """Alone, it is rendered in its own coordinates. Batched with a twin, its arrays are transformed.

    The twin is behind the camera.
    """
    transformed = RANDOM | {"transform": TRANSFORM}
    twin = RANDOM | {"transform": {"scale": TRANSFORM["scale"], "translate": [0, 0, 7]}}
    camera = {**FRONT, "near": 0.1, "far": 9}
    alone, beside = load(transformed, camera=camera).render(), load(twin, transformed, camera=camera).render()
    assert alone.alpha.mean() > 0.02
    assert to_numpy(beside.color) == pytest.approx(to_numpy(alone.color), abs=1e-3)
