"""The parts of a training step on views with cameras."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import renderkit
from renderkit.geometry.relocation import relocated_opacity_and_scale
from renderkit.ops.native import launch_context
from renderkit.primitives.gaussians3d.schema import Gaussians3DSpec
from renderkit.train import Dataset, MCMCStrategy, ParamGroup, Trainer, TrainView
from renderkit.train.strategies.capture import sample_relocation_sources
from tests import captures
from tests.agreement import assert_near


def backend_of(device, *, capacity=10**6, fused=True, opacity=0.6, floats=False, keys=None, **options):
    """A back end that raises the SH degree with each 30th of the progress, and does not densify."""
    generator = torch.Generator().manual_seed(0)
    arrays = dict(zip(Gaussians3DSpec.ARRAYS, captures.true_gaussians(), strict=False))
    count = len(arrays["means"])
    arrays |= {
        "quats": torch.randn(count, 4, generator=generator),
        "opacities": torch.full((count,), opacity),
        "harmonics": 0.1 * torch.randn(count, 15, 3, generator=generator),
    }
    block = {"type": "gaussians3d", **arrays, **(keys or {})}
    scene, views = renderkit.load({"camera": {"near": 0.02}, "objects": {"a": block}}, device=device), []
    for viewmat in captures.viewmats(3):
        image = torch.randint(256, (48, 64, 4), generator=generator, dtype=torch.uint8)
        mask = torch.randint(2, (48, 64), generator=generator).bool()
        views.append(TrainView(image / 255 if floats else image, mask, captures.camera(viewmat)))
    data, strategy = Dataset(views, scene_scale=1, device=device), MCMCStrategy(densifications=0)
    options.setdefault("losses", {"l2": 1, "ssim": 0.2})
    backend = Trainer(scene, data, strategy=strategy, steps=6000, **options).backend
    assert bool(backend.fused) != floats
    backend.capacity.capacity, backend._sh_interval = capacity, 1 / 30
    backend.fused = backend.fused if fused else None
    return backend


def exp_avgs(backend):
    """After one step from rest these are a tenth of the gradient, which a GPU writes only in part."""
    return {name.rpartition(".")[2]: state[1].cpu() for name, state in backend.optimizer.states.items()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"keys": {"transform": {"scale": 1.3, "rotate": [10, 20, 30], "translate": [0.1, 0, -0.2]}}},
        {"keys": {"antialiased": True, "blur": 2.0}},
        {"optimize": ["*.colors", "*.harmonics", "*.scales"]},
    ],
    ids=["plain", "transformed", "filtered", "frozen"],
)
@pytest.mark.parametrize("progress", [0, 0.04, 1])
def test_the_fused_gradient_is_autograds(device, progress, options):
    backends = [backend_of(device, fused=fused, **options) for fused in (True, False)]
    for backend in backends:
        backend.advance(np.full(1, progress))
    fused, plain = map(exp_avgs, backends)
    assert fused["harmonics"].any(2).any(0).sum() == {0: 0, 0.04: 3, 1: 15}[progress]
    assert len(fused) == len(options.get("optimize", Gaussians3DSpec.ARRAYS))
    for name in fused:
        assert_near(fused[name], plain[name], 2e-4 if "transform" in options.get("keys", ()) else 1e-4)
    assert_near(*(backend.metrics()[0].cpu() for backend in backends), 1e-5)


@pytest.mark.parametrize("progress", [0, 1])
def test_the_fused_gradient_of_exposure_is_autograds(device, progress):
    backends = [backend_of(device, fused=fused, refine="exposure") for fused in (True, False)]
    for backend in backends:
        backend.deltas["exposure"].data.copy_(0.2 * torch.sin(torch.arange(18.0)).view(3, 2, 3))
        backend.advance(np.full(1, progress))
    fused, plain = map(exp_avgs, backends)
    assert fused["exposure"].all()
    for name in fused:
        assert_near(fused[name], plain[name], 1e-4)


def test_float_views_have_the_gradient_of_uint8_ones(device):
    """Up to the factor by which the kernel's mean over all pixels differs from a mean over the mask."""
    backends = [backend_of(device, floats=floats, losses="l2") for floats in (False, True)]
    for backend in backends:
        backend.advance(np.ones(1))
    native, torchs = (exp_avgs(backend)["colors"] for backend in backends)
    assert_near(native / native.norm(), torchs / torchs.norm(), 1e-4)


def test_steps_that_overflow_the_tile_lists_are_taken_again(device, deterministic_mode):
    ample, tight = backend_of(device), backend_of(device, capacity=100)
    for backend in (ample, tight):
        backend.advance(np.full(3, 0.5))
        tight.capacity.capacity = 100
        backend.advance(np.full(3, 0.5))
    assert tight.step == ample.step == 6 and tight.capacity.capacity > 100
    assert torch.equal(tight.optimizer.state, ample.optimizer.state)
    assert torch.equal(tight.metrics()[0], ample.metrics()[0])


def test_a_view_that_no_capacity_could_hold_names_the_options_to_lower(device):
    capacity = backend_of(device).capacity
    capacity.max_intersections.fill_(2**31)
    with pytest.raises(ValueError, match=r"overlap 2,147,483,648 tiles.*lower --count or --max-side"):
        capacity.check_and_grow()


@pytest.mark.parametrize("progress", [0.04, 1])
def test_the_sh_step_alike_within_the_backward_pass_and_after_it(device, progress, deterministic_mode):
    within, after = backend_of(device), backend_of(device)
    forward_backward = after.fused.forward_backward
    after.fused.forward_backward = lambda *arguments: forward_backward(*arguments[:-1], None)
    start = within.optimizer.states["objects.a.harmonics"][0].clone()
    for backend in (within, after):
        backend.advance(np.full(2, progress))
    got, want = (backend.optimizer.states["objects.a.harmonics"] for backend in (within, after))
    assert not torch.equal(got[0], start)
    for plane in range(3):
        assert_near(got[plane], want[plane].cpu(), 1e-4)


def test_faint_gaussians_get_noise_by_their_covariance(device):
    backend = backend_of(device, opacity=0.005)
    model = backend.scene.objects["a"].requires_grad_(False)
    model.opacities[::2], model.scales[:] = 0.2, torch.tensor([0.02, 0.01, 0.03])
    model.quats[:] = torch.tensor([2.0, 0, 0, 2])  # a right angle about z
    before, groups = model.means.clone(), {"means": ParamGroup(1.0)}
    inject = MCMCStrategy(noise_lr=2000).noise_injector(model, backend.data, groups, backend.optimizer.skip)
    inject(launch_context(before.device), 7, 0, 1)
    offsets = (model.means - before).cpu()
    assert not offsets[::2].any()
    assert offsets[1::2].std(0).tolist() == pytest.approx([0.1, 0.4, 0.9], rel=0.05)
    assert torch.corrcoef(offsets[1::2].T).triu(1).abs().max() < 0.07


@pytest.mark.parametrize("n_copies", [1, 2, 7, 51])
def test_relocated_copies_render_what_their_source_did(n_copies):
    opacities = torch.tensor([0.3, 0.6, 0.9999])
    each, scale = relocated_opacity_and_scale(opacities, torch.full((3,), n_copies))
    x = torch.linspace(-8, 8, 4001, dtype=torch.float64)[:, None]
    before = opacities * (-x * x / 2).exp()
    after = 1 - (1 - each * (-((x / scale) ** 2) / 2).exp()) ** n_copies
    assert_near(after[2000], before[2000], 1e-5)
    assert_near(after.sum(0), before.sum(0), 1e-4)


@given(st.integers(1, 50), st.integers(0, 80), st.floats(0, 1), st.integers(0, 2**31))
def test_relocation_sources_are_alive_and_fill_the_count(device, count, more, dead, seed):
    generator = torch.Generator(device).manual_seed(seed)
    weights, chances = torch.rand(2, count, generator=generator, device=device)
    alive = chances >= dead
    kept, sources, n_copies = sample_relocation_sources(weights, alive, count + more, generator)
    assert len(kept) + len(sources) == count + more
    assert torch.equal(n_copies, sources.bincount(minlength=count)[sources])
    assert sorted([*kept.tolist(), *set(sources.tolist())]) == (alive | ~alive.any()).nonzero()[:, 0].tolist()
