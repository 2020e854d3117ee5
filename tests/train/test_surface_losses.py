"""The surface terms against their references, in the fused step, and as a caller uses them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import renderkit
from renderkit import ops
from renderkit.train import (
    Dataset,
    DepthLoss,
    Flatness,
    NormalConsistency,
    NormalLoss,
    PatchConsistency,
    RenderOutput,
    Trainer,
    TrainView,
)
from renderkit.train.surface_losses import _OFFSET_STEP, _PATCH_STRIDE, SurfaceLoss
from tests import captures
from tests.agreement import GRADIENT_TOLERANCE, assert_near, assert_thread_count_invariant
from tests.capture_files import look_at
from tests.reference import surfaces
from tests.train.test_step import exp_avgs

SIZE = 45, 34
TERMS = (
    NormalConsistency(),
    PatchConsistency(),
    NormalLoss(),
    DepthLoss(),
)


def floor_view(eye, device, model="pinhole", size=SIZE):
    """A uint8 view of a textured floor at z = 0, with a mask, and its true depth and normals as targets."""
    focal = 20 if model == "ortho" else 1.2 * size[0]
    camera = captures.camera(look_at(eye), (focal, 0.9 * focal, 0.52 * size[0], 0.45 * size[1]), size, model)
    rotation, translation = camera.viewmat[:3, :3].double(), camera.viewmat[:3, 3].double()
    origins, directions = surfaces.rays(camera.K.double(), *size, model)
    depth = ((translation - origins) @ rotation[:, 2]) / (directions @ rotation[:, 2])
    points = (origins + depth[..., None] * directions - translation) @ rotation
    waves = torch.randn(3, 6, generator=torch.Generator().manual_seed(0)).double() * 9
    image = (128 + 40 * (points @ waves).sin().view(*depth.shape, 3, 2).sum(3)).round().to(torch.uint8)
    mask = torch.full(depth.shape, 255, dtype=torch.uint8)
    mask[10:14, 20:23] = 0
    targets = {"depth": depth.float(), "normal": rotation[:, 2].float().expand(*depth.shape, 3).clone()}
    camera = camera._replace(viewmat=camera.viewmat.to(device), K=camera.K.to(device))
    return TrainView(
        image.to(device), mask.to(device), camera, {key: value.to(device) for key, value in targets.items()}
    )


def stereo_view(device, model="pinhole"):
    others = floor_view((0.9, 0.3, 1.6), device, model), floor_view((0.1, 0.9, 1.7), device, size=(50, 41))
    return replace(floor_view((0.5, 0.6, 1.6), device, model), neighbors=others)


def rough_surface(view, seed=0, noise=1.0):
    """Normals, depth and alpha near the truth, with holes."""
    generator = torch.Generator().manual_seed(seed)
    normal, depth = view.targets["normal"].cpu(), view.targets["depth"].cpu()
    normal = torch.nn.functional.normalize(
        normal + 0.15 * noise * torch.randn(normal.shape, generator=generator), dim=2
    )
    depth = depth + 0.02 * noise * torch.randn(depth.shape, generator=generator)
    alpha = (torch.rand(depth.shape, generator=generator) > 0.03).float()
    return normal * alpha[..., None], depth * alpha, alpha


def evaluate(term, view, normal, depth, alpha, step=0):
    """The term's value, and its gradients of the normals and the depth."""
    leaves = [array.to(view.image.device).clone().requires_grad_() for array in (normal, depth)]
    value = term(RenderOutput(None, alpha.to(view.image.device), None, None, *leaves, step), view)
    return [value.detach(), *torch.autograd.grad(value, leaves)]


def reference(term, view, normal, depth, alpha, step):
    normal, depth = leaves = [array.double().requires_grad_() for array in (normal, depth)]
    stride = _PATCH_STRIDE[view.image.device.type]
    if isinstance(term, NormalConsistency):
        value = surfaces.normal_consistency(normal, depth, alpha, view)
    elif isinstance(term, PatchConsistency):
        value = surfaces.patch_consistency(
            normal, depth, alpha, view, stride, step * _OFFSET_STEP % stride**2
        )
    elif isinstance(term, DepthLoss):
        value = surfaces.depth_loss(depth, alpha, view, view.depth_kind)
    else:
        value = surfaces.normal_loss(normal, depth, alpha, view)
    return [value, *torch.autograd.grad(value, leaves, materialize_grads=True)]


@pytest.mark.parametrize(("model", "step"), [("pinhole", 0), ("pinhole", 5), ("fisheye", 2), ("ortho", 0)])
@pytest.mark.parametrize(
    ("term", "kind"),
    [*((term, "metric") for term in TERMS), (DepthLoss(), "relative"), (DepthLoss(), "inverse")],
    ids=repr,
)
def test_each_term_and_its_gradient_match_the_reference(device, term, kind, model, step):
    view = replace(stereo_view(device, model), depth_kind=kind)
    surface = rough_surface(view)
    view.targets["depth"][:5], view.targets["normal"][:, :4] = 0, 0
    if kind != "metric":
        depth = view.targets["depth"]
        depth.copy_((0.4 * (1 / depth if kind == "inverse" else depth) + 0.5).where(depth > 0, 0))
    got = evaluate(term, view, *surface, step)
    if isinstance(term, PatchConsistency) and model == "ortho":
        assert not any(result.any() for result in got)
        return
    want = reference(term, view, *surface, step)
    assert (want[1].any(2) | (want[2] != 0)).sum() > 30
    for result, expected in zip(got, want, strict=True):
        assert_near(result, expected, GRADIENT_TOLERANCE)


@given(st.integers(0, 2**16), st.sampled_from(TERMS[:4]))
def test_the_true_surface_costs_less_than_a_rough_one(seed, term):
    view = stereo_view("cpu")
    true, rough = (evaluate(term, view, *rough_surface(view, seed, noise), seed)[0] for noise in (0, 3))
    assert true < rough and (isinstance(term, PatchConsistency) or true < 1e-4)


@given(st.floats(0.2, 5), st.floats(0, 3), st.sampled_from(["relative", "inverse"]))
def test_a_relative_depth_is_free_of_its_scale_and_shift(scale, shift, kind):
    view = stereo_view("cpu")
    surface, depth = rough_surface(view), view.targets["depth"]
    values = 1 / depth if kind == "inverse" else depth
    plain, changed = (
        evaluate(DepthLoss(), replace(view, targets={"depth": prior}, depth_kind=kind), *surface)[0]
        for prior in (values, scale * values + shift)
    )
    assert changed.item() == pytest.approx(plain.item(), rel=1e-3)


@pytest.mark.parametrize("size", [(1, 1), (2, 9), (7, 7), (9, 2)])
def test_images_smaller_than_a_patch(device, size):
    view = replace(
        floor_view((0.5, 0.6, 1.6), device, size=size),
        neighbors=(floor_view((0.6, 0.5, 1.6), device, size=size),),
        depth_kind="relative",
    )
    results = evaluate(SurfaceLoss(dict.fromkeys(TERMS, 1.0)), view, *rough_surface(view))
    assert all(result.isfinite().all() for result in results)


def test_the_sums_do_not_depend_on_the_threads():
    view = floor_view((0.5, 0.6, 1.6), "cpu", size=(200, 150))
    view = replace(
        view, neighbors=(floor_view((0.9, 0.3, 1.6), "cpu", size=(200, 150)),), depth_kind="relative"
    )
    loss, surface = SurfaceLoss(dict.fromkeys(TERMS, 1.0)), rough_surface(view, noise=0.3)
    assert_thread_count_invariant(lambda: evaluate(loss, view, *surface))


def trainer_of(device, *, model="pinhole", keys=None, **options):
    """A trainer of rough Gaussians on the floor, with three views of it."""
    rng = np.random.RandomState(0)
    block = {
        "type": "gaussians3d",
        "means": rng.uniform(-1, 1, (600, 3)) * [1.3, 1.3, 0.02],
        "quats": rng.normal(0, 0.1, (600, 4)) + np.array([1, 0, 0, 0]),
        "scales": rng.uniform(0.5, 1, (600, 3)) * [0.15, 0.15, 0.04],
        "opacities": 0.7,
        "colors": rng.uniform(0, 1, (600, 3)),
        **(keys or {}),
    }
    scene = renderkit.load(
        {"image": {"background": [0.2, 0.4, 0.6]}, "camera": {"near": 0.02}, "objects": {"a": block}},
        device=device,
    )
    views = [floor_view(eye, device, model) for eye in ((0.5, 0.6, 1.6), (0.9, 0.3, 1.6), (0.1, 0.9, 1.7))]
    return Trainer(scene, Dataset(views, scene_scale=1.8, device=device), **{"steps": 100, **options})


@pytest.mark.parametrize(
    ("terms", "options"),
    [
        *(({term: 1.0}, {}) for term in (Flatness(), *TERMS[:5])),
        ({}, {"geometry": {"start": 0}, "model": "fisheye"}),
        ({}, {"geometry": {"start": 0}, "model": "ortho"}),
        ({}, {"geometry": {"start": 0}, "keys": {"transform": {"scale": 1.3, "rotate": [0, 0, 30]}}}),
        ({}, {"geometry": {"start": 0}, "refine": "exposure"}),
    ],
    ids=repr,
)
def test_the_fused_gradient_is_autograds(device, terms, options):
    fused, plain = (trainer_of(device, losses={"l2": 0.1, **terms}, **options).backend for _ in range(2))
    without = trainer_of(device, losses={"l2": 0.1}, **options | {"geometry": False}).backend
    assert fused.fused
    plain.fused = None
    for backend in (fused, plain, without):
        backend.advance(np.full(1, 0.5))
    for name, expected in exp_avgs(plain).items():
        assert_near(exp_avgs(fused)[name], expected, 5e-4)
    assert not torch.allclose(exp_avgs(fused)["scales"], exp_avgs(without)["scales"], rtol=0.05, atol=0)


def test_terms_count_from_their_start(device):
    early, plain = (
        trainer_of(device, losses={"l1": 1, **terms}, deterministic=True)
        for terms in ({NormalConsistency(start=0.1): 1}, {})
    )
    for steps, is_same in ((10, True), (1, False)):
        early.step(steps), plain.step(steps)
        assert torch.equal(early.backend.optimizer.state, plain.backend.optimizer.state) == is_same


def test_a_callers_loss_gets_what_it_needs(device):
    seen = []

    def smooth(out, view):
        seen.append((out.normal.shape, out.surface_depth.requires_grad, len(view.neighbors), out.step))
        return PatchConsistency()(out, view) + out.normal.diff(dim=0).abs().mean()

    def plain(out, view):
        assert out.normal is None and not view.neighbors
        return NormalConsistency()(out, view)

    smooth.needs = {"normal", "neighbors"}
    trainer_of(device, losses=smooth, steps=2).run()
    assert seen == [((34, 45, 3), True, 2, step) for step in (0, 1)]
    with pytest.raises(ValueError, match="must have its `needs`"):
        trainer_of(device, losses=plain).step()
    smooth.needs = {"normals"}
    with pytest.raises(ValueError, match=r"smooth needs the unknown 'normals'.*'normal'"):
        trainer_of(device, losses=smooth)


def test_geometry_with_refined_poses_matches_patches_through_the_refined_cameras(device):
    trainer = trainer_of(device, geometry={"start": 0}, refine="poses")
    trainer.step(6)
    backend, stored = trainer.backend, trainer.data.train.stored
    view = backend._with_neighbors(stored[0], 0, 0, 1)
    for refined, index in zip((view, *view.neighbors), (0, *backend.neighbors.sample(0, 0)), strict=True):
        assert 0 < (refined.camera.viewmat - stored[index].camera.viewmat).abs().max() < 0.1


def test_depth_alone_flattens_a_rough_floor(device):
    trainer = trainer_of(device, losses={DepthLoss(): 1}, steps=150)
    view = trainer.data.train[0]

    def error():
        return (
            (trainer.scene.render(camera=view.camera, geometry=True).surface_depth - view.targets["depth"])
            .abs()
            .median()
        )

    before = error()
    trainer.run()
    assert error() < before / 4


def test_wrong_uses_are_named():
    image, scene = (
        Dataset.from_image(np.zeros((8, 8, 3), np.uint8)),
        {"objects": {"a": {"type": "gaussians3d", "random": {"count": 5}}}},
    )
    with pytest.raises(ValueError, match="NormalConsistency is for views with cameras"):
        Trainer(renderkit.load(scene), image, losses=NormalConsistency())
    with pytest.raises(ValueError, match="geometry: is for 3D Gaussians on a capture"):
        Trainer(renderkit.load(scene), image, geometry=True)
    view = TrainView(
        torch.zeros(6, 8, 3),
        camera=ops.Camera.look_at([0, 0, 3], [0, 0, 0], width=8, height=6),
        targets={"depth": torch.ones(3, 4)},
    )
    with pytest.raises(ValueError, match=r"unknown kind 'invers'.*'inverse'"):
        Dataset([replace(view, depth_kind="invers")])
    with pytest.raises(ValueError, match=r"targets\['depth'\]: expected shape \(6, 8\), got \(3, 4\)"):
        Trainer(renderkit.load(scene), Dataset([view]), losses=DepthLoss()).step()
