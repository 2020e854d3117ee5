"""The parts of a capture's step, each against plain torch in float64."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit.fitting.capture.album import Album, Page
from renderkit.fitting.capture.lesson import Lesson
from renderkit.fitting.capture.rounds import Rounds
from renderkit.fitting.capture.stepper import CaptureStepper
from renderkit.fitting.capture.table import LAST_GAIN, Column, Table
from renderkit.ops.native import choose_device, launch_context
from renderkit.primitives.gaussians3d.model import Gaussians3D
from renderkit.primitives.gaussians3d.schema import Gaussians3DSpec
from renderkit.primitives.gaussians3d.training import Training, shared_out
from renderkit.primitives.parameter import Activation, ExpActivation, SigmoidActivation
from renderkit.primitives.training import Budget, Pace, draw_donors
from renderkit.scene.schema import LossSpec
from tests import captures
from tests.agreement import assert_near


@pytest.mark.parametrize("rows", [1, 255, 9001])
def test_adam_is_torchs_on_the_raw_values(device, rows):
    device, generator = choose_device(device), torch.Generator().manual_seed(0)
    columns = {
        "linear": Column(Activation(), Pace((0.01, 0.02, 0, 0.04), fall=0.1)),
        "log": Column(ExpActivation(), Pace(0.05, penalty=rows)),
        "logit": Column(SigmoidActivation(), Pace(0.1)),
    }
    shapes = {"linear": (rows, 4), "log": (rows, 3), "logit": (rows,)}
    table, raws = Table(columns, shapes, device, 1), {}
    for name, column in columns.items():
        table.states[name][0] = values = 0.1 + 0.8 * torch.rand(shapes[name], generator=generator)
        raws[name] = column.space.inverse(values.double()).requires_grad_()
    adam = torch.optim.Adam(raws.values(), lr=1, eps=1e-15)

    for number, position in enumerate(np.linspace(0, 1, 12), 1):
        adam.zero_grad()
        for name, column in columns.items():
            table.gradients[name].copy_(slope := torch.randn(shapes[name], generator=generator))
            plain = column.space.forward(raws[name])
            ((plain * slope).sum() + column.pace.penalty * plain.mean()).backward()
        before = {name: raw.detach().clone() for name, raw in raws.items()}
        adam.step()
        for name, column in columns.items():
            rate = torch.tensor(column.pace.rate, dtype=torch.float64) * column.pace.fall**position
            raws[name].data = before[name] + rate * (raws[name].detach() - before[name])
        table.plan(number, LAST_GAIN**position).apply(launch_context(device))

    assert table.steps_taken() == 12
    for name, column in columns.items():
        assert_near(table.states[name][0], column.space.forward(raws[name]), 2e-5)


def test_adam_keeps_limits_passes_over_nan_and_can_be_skipped(device):
    device = choose_device(device)
    table = Table({"x": Column(Activation(), Pace(0.3, limits=(0, 1)))}, {"x": (4,)}, device, 1)
    table.states["x"][0] = 0.5
    table.gradients["x"].copy_(torch.tensor([1, -1, math.nan, math.inf]))
    table.skip.fill_(1)
    table.plan(1, 1).apply(launch_context(device))
    assert (table.steps_taken(), table.states["x"][0].tolist()) == (0, [0.5] * 4)
    for number in (1, 2):
        table.plan(number, 1).apply(launch_context(device))
    assert (table.steps_taken(), table.states["x"][0].tolist()) == (2, [0, 1, 0.5, 0.5])


def stepper_of(device, *, capacity=None, fused=True, opacity=0.6):
    device, generator = choose_device(device), torch.Generator().manual_seed(0)
    arrays = dict(zip(Gaussians3DSpec.ARRAYS, captures.true_gaussians(), strict=False))
    count = len(arrays["means"])
    arrays |= {
        "quats": torch.randn(count, 4, generator=generator),
        "opacities": torch.full((count,), opacity),
        "harmonics": 0.1 * torch.randn(count, 15, 3, generator=generator),
    }
    model = Gaussians3D(spec := Gaussians3DSpec(type="gaussians3d"), arrays).to(device)
    training, pages = Training(spec, Budget(count, 0.01, 3, torch.zeros(0, 3))), []
    training.FUSED = fused
    for viewmat in captures.viewmats(3):
        camera = captures.camera(viewmat)
        levels = torch.randint(256, (48, 64, 4), generator=generator, dtype=torch.uint8).to(device)
        pages.append(
            Page(levels, None, camera._replace(viewmat=camera.viewmat.to(device), K=camera.K.to(device)))
        )
    lesson = Lesson(Album(pages, device), LossSpec(l2=1, ssim=0.2), [0.0])
    stepper = CaptureStepper(training, model, Rounds(6000, grows=False), lesson)
    training.room.capacity = capacity or 10**6
    return stepper


@pytest.mark.parametrize("position", [0, 0.04, 1])
def test_the_native_gradient_is_autograds(device, position):
    steppers = [stepper_of(device, fused=fused) for fused in (True, False)]
    for stepper in steppers:
        stepper.training.attach(stepper.model, stepper.table.gradients, stepper.table.skip, position)
        stepper.advance(np.zeros(1))
    # After one step from rest, Adam's means are a tenth of the gradient, which a GPU writes only in part.
    native, plain = ({name: state[1] for name, state in each.table.states.items()} for each in steppers)
    assert native["harmonics"].any(2).any(0).sum() == {0: 0, 0.04: 3, 1: 15}[position]
    for name in native:
        assert_near(native[name], plain[name].cpu(), 1e-4)
    assert_near(*(stepper.measure().errors.cpu() for stepper in steppers), 1e-5)


def test_steps_that_lack_the_room_are_taken_again(device, deterministic_mode):
    roomy, tight = stepper_of(device), stepper_of(device, capacity=100)
    for stepper in (roomy, tight):
        stepper.advance(np.full(3, 0.5))
        tight.training.room.capacity = 100
        stepper.advance(np.full(3, 0.5))
    assert tight.step == roomy.step == 6 and tight.training.room.capacity > 100
    assert torch.equal(tight.table.state, roomy.table.state)
    assert torch.equal(tight.measure().errors, roomy.measure().errors)


def test_a_view_that_no_room_could_hold_names_the_options_to_lower(device):
    training = stepper_of(device).training
    training.room.max_intersections.fill_(2**31)
    with pytest.raises(ValueError, match=r"overlap 2,147,483,648 tiles.*lower --count or --max-side"):
        training.make_room()


@pytest.mark.parametrize("position", [0.04, 1])
def test_the_harmonics_step_alike_within_the_backward_pass_and_after_it(device, position, deterministic_mode):
    within, after = stepper_of(device), stepper_of(device)
    differentiate = after.training.differentiate
    after.training.differentiate = lambda photo, camera, _: differentiate(photo, camera, None)
    start = within.model.harmonics.detach().cpu().clone()
    for stepper in (within, after):
        stepper.training.attach(stepper.model, stepper.table.gradients, stepper.table.skip, position)
        stepper.advance(np.zeros(2))
    assert not torch.equal(within.model.harmonics.cpu(), start)
    for got, want in zip(within.table.states["harmonics"], after.table.states["harmonics"], strict=True):
        assert_near(got, want.cpu(), 1e-4)


def test_faint_gaussians_wander_by_their_covariance(device):
    stepper = stepper_of(device, opacity=0.005)
    model = stepper.model.requires_grad_(False)
    model.opacities[::2], model.scales[:] = 0.2, torch.tensor([0.02, 0.01, 0.03])
    model.quats[:] = torch.tensor([2.0, 0, 0, 2])  # a right angle about z
    before = model.means.clone()
    stepper.training._native.inject_noise(launch_context(before.device), 7, 2000)
    moves = (model.means - before).cpu()
    assert not moves[::2].any()
    assert moves[1::2].std(0).tolist() == pytest.approx([0.1, 0.4, 0.9], rel=0.05)
    assert torch.corrcoef(moves[1::2].T).triu(1).abs().max() < 0.07


@pytest.mark.parametrize("heirs", [1, 2, 7, 51])
def test_heirs_draw_what_their_donor_did(heirs):
    opacities = torch.tensor([0.3, 0.6, 0.9999])
    each, shrinking = shared_out(opacities, torch.full((3,), heirs))
    x = torch.linspace(-8, 8, 4001, dtype=torch.float64)[:, None]
    before, after = (
        opacities * (-x * x / 2).exp(),
        1 - (1 - each * (-((x / shrinking) ** 2) / 2).exp()) ** heirs,
    )
    assert_near(after[2000], before[2000], 1e-5)
    assert_near(after.sum(0), before.sum(0), 1e-4)


@given(st.integers(1, 50), st.integers(0, 80), st.floats(0, 1), st.integers(0, 2**31))
def test_donors_are_alive_and_fill_the_count(device, count, more, dead, seed):
    generator = torch.Generator(device).manual_seed(seed)
    weights, chances = torch.rand(2, count, generator=generator, device=device)
    alive = chances >= dead
    kept, split, heirs = draw_donors(weights, alive, count + more, generator)
    assert len(kept) + len(split) == count + more
    assert torch.equal(heirs, split.bincount(minlength=count)[split])
    assert sorted([*kept.tolist(), *set(split.tolist())]) == (alive | ~alive.any()).nonzero()[:, 0].tolist()
