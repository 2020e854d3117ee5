"""The public names of `renderkit.train`, and what `renderkit.fit` takes of them."""

import itertools
import json
import signal
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import renderkit
from renderkit.primitives import TYPES, types_3d
from renderkit.train import (
    L1,
    L2,
    SSIM,
    Callback,
    Dataset,
    DensifyResult,
    MCMCStrategy,
    ParamGroup,
    Strategy,
    Trainer,
    TrainView,
    initialize,
)
from renderkit.train.run.checkpoint import read_checkpoint
from tests import captures
from tests.agreement import assert_near
from tests.captures import write_capture
from tests.sample_images import photo
from tests.train.test_init_model import arrays_of, true_scene
from tests.train.test_runs import same_parameters

pytestmark = pytest.mark.usefixtures("cwd", "one_thread")


def dataset(kind, device="cpu"):
    if kind == "image":
        return Dataset.from_image(photo(), device=device)
    return Dataset.from_capture("capture" if Path("capture").exists() else write_capture(), device=device)


def trainer_of(kind, device="cpu", **options):
    data = dataset(kind, device)
    return Trainer(initialize(data, count=300, steps=70), data, count=300, steps=70, **options)


def own_views(**fields):
    cameras = [*map(captures.camera, captures.viewmats(6))]
    return [TrainView(torch.from_numpy(captures.render_view(one)), camera=one, **fields) for one in cameras]


each_dataset = pytest.mark.parametrize("kind", ["image", "capture"])


class Recorder(Callback):
    every = 25

    def __init__(self):
        self.calls, self.lines = [], []

    def on_start(self, trainer):
        self.calls.append("start")

    def on_step(self, trainer, progress):
        assert progress.count == len(arrays_of(trainer.scene)["means"])
        self.calls.append(progress.step)
        trainer.record(mine=2 * progress.step)

    def on_log(self, trainer, record):
        self.lines.append(dict(record))

    def on_end(self, trainer):
        self.calls.append(trainer.stopped)


@each_dataset
def test_a_trainer_ends_as_fit_does(kind):
    trainer = trainer_of(kind)
    result = renderkit.fit(photo() if kind == "image" else "capture", count=300, steps=70, device="cpu")
    assert same_parameters(trainer.run(), result.scene)
    assert trainer.evaluate()["psnr"] == result.summary["psnr"]
    assert (trainer.steps_taken, trainer.stopped) == (70, "steps")


@pytest.mark.slow
@each_dataset
@settings(max_examples=5)
@example(cuts=[70])
@given(cuts=st.lists(st.integers(1, 40), min_size=1, max_size=4))
def test_single_steps_and_a_state_dict_change_no_bit(kind, cuts):
    trainer = trainer_of(kind)
    for steps in cuts:
        trainer.step(steps)
        torch.save(trainer.state_dict(), "state.pt")
        (trainer := trainer_of(kind)).load_state_dict(torch.load("state.pt", weights_only=True))
    assert trainer.steps_taken == min(sum(cuts), 70)
    trainer.run()
    assert same_parameters(trainer.scene, trainer_of(kind).run())


def test_a_captures_dataset_is_sequences_of_views(device):
    data = dataset("capture", device)
    assert (len(data.train), [view.name for view in data.test]) == (14, ["000.png", "008.png", "016.png"])
    view = data.test[0]
    assert view.image.shape == (48, 64, 3) and view.image.device.type == torch.device(device).type
    assert_near(view.image, captures.render_view(captures.camera(captures.viewmats()[0])).clip(0, 1), 3e-3)
    in_scene = captures.viewmats()[0] @ data.scene_to_capture
    assert_near(
        view.camera.viewmat[:3], in_scene[:3] / abs(torch.tensor(in_scene).det()).item() ** (1 / 3), 1e-5
    )


@each_dataset
def test_callbacks_run_at_their_steps_and_change_no_bit(kind):
    trainer = trainer_of(kind, callbacks=[recorder := Recorder()])
    assert same_parameters(trainer.run(), trainer_of(kind).run())
    assert recorder.calls == ["start", 25, 50, 70, "steps"] and recorder.lines == trainer.log
    assert {line["step"]: line["mine"] for line in trainer.log if "mine" in line} == {
        25: 50,
        50: 100,
        70: 140,
    }


@each_dataset
def test_the_steps_go_on_from_what_a_callback_changes(device, kind):
    def shift(trainer, progress):
        if progress.step == 60:
            next(trainer.scene.parameters()).data += 1000  # out of view

    assert arrays_of(trainer_of(kind, device, callbacks=[shift]).run())["means"].median() > 20


@pytest.mark.parametrize("type", TYPES)
def test_one_step_needs_no_densification(device, type):
    assert renderkit.fit(photo(), type=type, count=60, steps=1, device=device).summary["count"] <= 60


def test_a_callback_stops_a_fit_which_can_be_resumed(target):
    def stop(trainer, progress):
        if progress.step == 30:
            trainer.stop()

    stopped = renderkit.fit(target, "run", steps=70, callbacks=[stop, Recorder()], device="cpu").summary
    assert (stopped["steps"], stopped["stopped"]) == (30, "callback")
    assert json.loads(Path("run/log.jsonl").read_text().splitlines()[-1])["mine"] == 60
    resumed = renderkit.fit(target, "run", resume=True, device="cpu")
    assert same_parameters(resumed.scene, renderkit.fit(target, steps=70, device="cpu").scene)


def raising_once(function, call):
    calls = itertools.count(1)

    def wrapped(*arguments):
        if next(calls) == call:
            raise ZeroDivisionError
        return function(*arguments)

    return wrapped


@pytest.mark.parametrize("where", ["loss", "densify", "callback"])
def test_an_exception_in_a_callers_code_loses_no_step(where):
    def options(call):
        @dataclass(kw_only=True)
        class Mine(MCMCStrategy):
            densify = raising_once(MCMCStrategy.densify, call and 2 * (where == "densify"))

        loss = raising_once(L1(), call * (where == "loss"))
        callback = raising_once(lambda *_: None, call // 10 * (where == "callback"))
        return {
            "loss": loss,
            "strategy": Mine(),
            "callbacks": [callback],
            "count": 900,
            "steps": 70,
            "device": "cpu",
        }

    whole = renderkit.fit(write_capture(), **options(0))
    with pytest.raises(ZeroDivisionError):
        renderkit.fit("capture", "run", **options(45))
    assert read_checkpoint(Path("run/checkpoint.safetensors")).step > 10
    assert same_parameters(whole.scene, renderkit.fit("capture", "run", resume=True, **options(0)).scene)


@each_dataset
def test_a_state_has_what_a_callback_changed_last(kind):
    def darken(trainer, progress):
        if progress.step == 30:
            next(iter(trainer.scene.objects.items()))[1].colors.data *= 0.5

    (first := trainer_of(kind, callbacks=[darken])).step(30)
    (second := trainer_of(kind)).load_state_dict(first.state_dict())
    assert same_parameters(first.run(), second.run())


@each_dataset
def test_a_callback_may_replace_a_parameter_but_not_change_its_count(device, kind):
    def replacing(rows):
        def callback(trainer, progress):
            ((_, model),) = trainer.scene.objects.items()
            model.means = torch.nn.Parameter(model.means.detach()[rows].clone())

        return trainer_of(kind, device, callbacks=[callback])

    plain = trainer_of(kind, device)
    for trainer in (plain, replaced := replacing(slice(None))):
        trainer.run()
    assert replaced.evaluate()["psnr"] == pytest.approx(plain.evaluate()["psnr"], abs=1)
    with pytest.raises(ValueError, match="only a Strategy's `densify`"):
        replacing(slice(5)).run()


def test_a_trainer_leaves_frozen_only_what_was():
    (scene := true_scene()).objects["a"].quats.requires_grad_(False)
    Trainer(scene, Dataset(own_views()), optimize=["*.colors"], steps=1).run()
    assert [name for name, array in scene.named_parameters() if not array.requires_grad] == [
        "objects.a.quats"
    ]


def test_a_trained_scene_is_not_shaken_as_an_initial_one_is():
    (first := trainer_of("capture")).run()
    before = first.evaluate()["psnr"]
    (second := Trainer(first.scene, first.data, count=300, steps=5)).run()
    assert second.evaluate()["psnr"] > before - 0.1


def test_a_subset_keeps_the_coordinates_and_the_held_out_views():
    few = (data := dataset("capture")).subset([0, 5, 9])
    assert [view.name for view in few.train] == [data.train[index].name for index in (0, 5, 9)]
    assert torch.equal(few.test[1].camera.viewmat, data.test[1].camera.viewmat)
    few.train[1].targets["mine"], seen = torch.ones(()), set()
    loss = {"l1": 1, lambda out, view: seen.update(view.targets) or out.alpha.mean(): 0.1}
    Trainer(initialize(few, count=600), few, losses=loss, steps=3).run()
    assert seen == {"mine"}


def test_a_loss_may_be_a_dataclass_and_a_nan_from_it_gets_a_warning(device):
    @dataclass
    class Root:
        factor: float

        def __call__(self, out, view):
            return (self.factor * out.color).sqrt().mean()

    with pytest.warns(UserWarning, match="the loss with Root has a NaN"):
        renderkit.fit(write_capture(), loss=Root(0), count=600, steps=2, device=device)
    with pytest.raises(ValueError, match="the loss does not depend on"):
        renderkit.fit("capture", loss=lambda out, view: out.color.detach().mean(), count=600, device=device)


def test_what_does_not_suit_the_data_is_named():
    flat, data = (
        renderkit.load({"objects": {"a": {"type": "gaussians2d", "means": [4, 4]}}}),
        dataset("capture"),
    )
    with pytest.raises(ValueError, match="is 2D"):
        Trainer(flat, data)
    with pytest.raises(ValueError, match="another number of views"):
        Trainer(initialize(data, count=300), data.subset([0, 1])).load_state_dict(
            trainer_of("capture").state_dict()
        )
    with pytest.raises(ValueError, match="MCMCStrategy is for one object of another type"):
        renderkit.fit("capture", type="points", strategy=MCMCStrategy())


def test_ctrl_c_leaves_a_trainer_that_goes_on():
    pending = [signal.SIGINT]
    trainer = trainer_of("capture", callbacks=[lambda *_: pending and signal.raise_signal(pending.pop())])
    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    assert trainer.steps_taken == 10 and same_parameters(trainer.run(), trainer_of("capture").run())


@each_dataset
@pytest.mark.parametrize(("name", "term"), [("l1", L1()), ("l2", L2()), ("ssim", SSIM())])
def test_a_function_has_the_gradient_of_the_built_in_term_that_it_calls(device, kind, name, term):
    def exp_avg(losses):
        data = dataset(kind, device)
        trainer = Trainer(initialize(data, "points", count=300), data, losses=losses, steps=70)
        return trainer.step().loss, trainer.state_dict()["tensors"]

    (loss, own), (wanted_loss, wanted) = (
        exp_avg({lambda out, view: term(out, view): 0.5}),
        exp_avg({name: 0.5}),
    )
    assert loss == pytest.approx(wanted_loss, rel=1e-3)
    for key in (key for key in wanted if key.startswith("adam.")):
        assert_near(own[key][0], wanted[key][0].cpu(), 1e-3)


@pytest.mark.parametrize(
    ("kind", "type"), [*(("image", type) for type in TYPES), *(("capture", type) for type in types_3d())]
)
def test_fit_takes_a_callable_loss(device, kind, type):
    def red(out, view):
        return (out.color - out.color.new_tensor([0.8, 0.1, 0.1])).square().mean()

    target = photo() if kind == "image" else write_capture()
    summary = renderkit.fit(target, "run", type=type, loss=red, count=60, steps=100, device=device).summary
    first, *_, last = map(json.loads, Path("run/log.jsonl").read_text().splitlines())
    assert last["loss"] < first["loss"] / 2 and summary["settings"]["loss"]["custom 1: red"] == 1


def test_a_resumed_fit_needs_its_own_loss_again(target):
    options = {"steps": 40, "loss": {"l2": 1, lambda out, view: out.color.mean(): 0.01}, "device": "cpu"}
    renderkit.fit(target, "run", callbacks=[lambda trainer, _: trainer.stop()], **options)
    with pytest.raises(ValueError, match="a loss of your own"):
        renderkit.fit(target, "run", resume=True)
    assert same_parameters(
        renderkit.fit(target, "run", resume=True, **options).scene, renderkit.fit(target, **options).scene
    )


def test_views_of_ones_own_bring_their_targets_to_a_loss(device):
    views = [
        replace(
            view, targets={"depth": renderkit.ops.gaussians3d(*captures.true_gaussians(), view.camera).depth}
        )
        for view in own_views()
    ]
    scene = true_scene(transform={"translate": [0, 0, 0.1]})
    trainer = Trainer(
        scene,
        Dataset(views[1:], views[:1], device=device),
        losses=lambda out, view: (out.depth - view.targets["depth"]).abs().mean(),
        optimize=["objects.a.transform.translate"],
        steps=150,
    )
    before = trainer.evaluate()["psnr"]
    assert trainer.run() is scene and trainer.evaluate()["psnr"] > before + 10


@dataclass(kw_only=True)
class Cloning(Strategy):
    """Drops the first primitive, and copies the last ones."""

    densifications: int = 2
    max_opacity: float = 0.4

    def param_groups(self, model, data, count):
        return {"colors": ParamGroup(0.01), "opacities": ParamGroup(0.1)}

    def densify(self, model, state, count):
        added = {key: array[model.count - 1 - count :] for key, array in model.arrays().items()}
        return DensifyResult(torch.arange(model.count, device=state.data.device) > 0, added)

    def post_step(self, model, state):
        model.opacities.clamp_(max=self.max_opacity)


def test_a_strategy_chooses_the_groups_and_the_rows_and_acts_after_each_step(device):
    scene, data = true_scene(), Dataset(own_views(), device=device)
    means = arrays_of(scene)["means"]
    Trainer(scene, data, strategy=Cloning(), count=4000, steps=100).run()
    arrays = arrays_of(scene)
    assert len(arrays["means"]) == 4000 and torch.equal(arrays["means"][: len(means) - 2], means[2:])
    assert arrays["opacities"].max() == pytest.approx(0.4)


def test_the_kept_rows_keep_their_moments():
    trainer = Trainer(
        true_scene(), Dataset(own_views(), device="cpu"), strategy=Cloning(), count=4000, steps=100
    )
    trainer.step()
    before = trainer.state_dict()["tensors"]["adam.objects.a.colors"]
    trainer.backend.densify(4000, 0.5)
    after = trainer.state_dict()["tensors"]["adam.objects.a.colors"]
    assert (
        torch.equal(after[:, : before.shape[1] - 1], before[:, 1:])
        and not after[:, before.shape[1] - 1 :].any()
    )


def test_fit_takes_a_strategy_whose_fields_are_keys():
    overrides = {"fit.strategy.max_opacity": 0.2}
    result = renderkit.fit(write_capture(), strategy=Cloning(), count=900, steps=100, overrides=overrides)
    assert arrays_of(result.scene)["opacities"].max() == pytest.approx(0.2) and result.summary["count"] == 900


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (DensifyResult(torch.ones(3, dtype=torch.bool)), "`kept` must have the shape"),
        (DensifyResult(torch.tensor([0, 10**6])), "`kept` must be"),
        (DensifyResult(torch.tensor([0.0])), "`kept` must be"),
        (DensifyResult(added={"means": torch.zeros(1, 3)}), "`added` lacks quats"),
        (DensifyResult(added={"means": torch.zeros(1, 2)}), r"the added means must have the shape \(1, 3\)"),
        (DensifyResult(torch.zeros(0, dtype=torch.long)), "leaves no primitive"),
    ],
)
def test_a_wrong_densification_is_named(monkeypatch, device, result, message):
    monkeypatch.setattr(Cloning, "densify", lambda *_: result)
    with pytest.raises(ValueError, match=message):
        Trainer(true_scene(), Dataset(own_views(), device=device), strategy=Cloning(), steps=100).run()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stpes": 5}, TypeError, "did you mean 'steps'"),
        ({"holdout": 5}, TypeError, "an option of Dataset"),
        ({"steps": -1}, ValueError, "steps"),
        ({"losses": "l3"}, ValueError, "l3"),
        ({"losses": {L1: 1}}, ValueError, r"write L1\(\)"),
        ({"losses": {L1(): -1}}, ValueError, "0 or more"),
        ({"losses": lambda out, view: out.color}, TypeError, "must return a scalar tensor"),
        ({"losses": lambda out, view: view.image.mean()}, ValueError, "does not depend on"),
        ({"strategy": MCMCStrategy}, TypeError, r"write MCMCStrategy\(\)"),
        ({"callbacks": [Recorder]}, TypeError, "a Callback instance"),
        ({"callbacks": Recorder()}, TypeError, "expected a list"),
        ({"callbacks": [lambda trainer, _: trainer.record(step=1.5)]}, ValueError, "the log's own keys"),
        ({"loss": "l1"}, TypeError, "takes `losses`"),
        (
            {"strategy": MCMCStrategy(min_steps_per_densification=0)},
            ValueError,
            "min_steps_per_densification",
        ),
        ({"strategy": type("Mine", (MCMCStrategy,), {"min_opacity": 0.2})()}, TypeError, "@dataclass"),
        ({"count": 10}, ValueError, "less than"),
        ({"count": 5000, "strategy": Strategy()}, ValueError, "cannot densify"),
    ],
)
def test_a_wrong_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        Trainer(true_scene(), Dataset(own_views(), device="cpu"), **{"steps": 1} | options).run()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"camera": None}, r"train\[0\]: expected a TrainView with an ops.Camera"),
        ({"image": torch.zeros(3, 48, 64)}, r"train\[0\].image: expected"),
        ({"image": torch.full((48, 64, 3), torch.nan)}, "NaN"),
        ({"mask": torch.zeros(48, 64)}, r"train\[0\].mask"),
    ],
)
def test_a_wrong_view_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        Dataset([replace(own_views()[0], **changes)])
