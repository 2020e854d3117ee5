"""`fit.lr`, `fit.lr_final_factor` and `fit.strategy`."""

import pytest
import torch

import renderkit
from renderkit.primitives import TYPES, types_3d
from renderkit.train.strategies import preset_strategy, strategy_values
from tests.captures import write_capture
from tests.sample_images import photo
from tests.train.test_init_model import arrays_of
from tests.train.test_runs import same_parameters

pytestmark = pytest.mark.usefixtures("cwd", "one_thread")

each_preset = pytest.mark.parametrize(
    ("on_image", "kind"), [*((True, kind) for kind in TYPES), *((False, kind) for kind in types_3d())]
)


def fitter(on_image, kind, device="cpu", **options):
    target = photo(24, 16) if on_image else write_capture()
    count = (20 if kind == "mvp" else 150) * (1 if on_image or kind == "mvp" else 8)
    options = {"type": kind, "count": count, "device": device} | options
    return lambda **more: renderkit.fit(target, **options | more)


@pytest.mark.slow
@each_preset
def test_each_array_has_a_learning_rate_and_stays_without_one(device, on_image, kind):
    keys = strategy_values(preset_strategy(kind, on_image=on_image))
    strategy = {key: 0 for key in ("densifications", "noise_lr") if key in keys}
    fit = fitter(
        on_image,
        kind,
        device,
        steps=12,
        loss="l1",
        strategy=strategy,
        count=6 if on_image and kind == "mvp" else 60,
    )
    rates = fit().summary["settings"]["lr"]
    start = arrays_of(fit(lr=dict.fromkeys(rates, 0)).scene)
    for key in rates:
        arrays = arrays_of(fit(lr={other: 0 for other in rates if other != key}).scene)
        assert {name for name in arrays if not torch.allclose(arrays[name], start[name], 1e-5, 1e-7)} <= {key}
    assert not same_parameters(fit().scene, fit(lr={key: 2 * rate for key, rate in rates.items()}).scene)


@each_preset
def test_the_summarys_hyperparameters_repeat_the_fit(on_image, kind):
    fit = fitter(on_image, kind, steps=40)
    settings = (first := fit()).summary["settings"]
    assert same_parameters(
        first.scene, fit(**{key: settings[key] for key in ("lr", "lr_final_factor", "strategy")}).scene
    )


# Those that show only in another fit: longer, larger, or with alpha, solid spheres, `restarts` or no points.
NOT_SHOWN = {
    "image": {"long_run_min_scale", "short_run_max_scale"},
    "capture": {"long_run_min_scale", "stage_end", "init_min_count"},
    "gaussians2d": {"fused_long_run_power"},
    "gaussians3d": {
        "max_downscale",
        "full_resolution",
        "init_max_fraction",
        "init_min_sfm_points",
        "init_sky_fraction",
    },
    "mvp": {"density_lr_scale", "new_scale"},
    "spheres": {"silhouette_gradients", "min_opacity"},
}


@pytest.mark.slow
@each_preset
def test_each_key_of_a_preset_changes_the_fit(on_image, kind):
    fit = fitter(on_image, kind, steps=64, **({} if on_image else {"max_side": 24}))
    default, unchanged = fit(), set()
    for key, value in default.summary["settings"]["strategy"].items():
        if key == "name":
            assert not same_parameters(default.scene, fit(strategy={key: "MCMC"}).scene)
            continue
        others = (
            [not value] if isinstance(value, bool) else [1, 40] if isinstance(value, int) else [0.11, 0.61]
        )
        others = [1.0] if key == "max_downscale" else [0.11] if key == "init_sky_fraction" else others
        if all(same_parameters(default.scene, fit(strategy={key: other}).scene) for other in others):
            unchanged.add(key)
    assert unchanged <= NOT_SHOWN.get(kind, set()) | NOT_SHOWN["image" if on_image else "capture"]


def test_the_decay_lowers_only_the_later_steps():
    fit = fitter(False, "points", steps=20, optimize=["*.colors"])
    start, steady, decayed = (
        arrays_of(fit(**options).scene)["colors"]
        for options in ({"lr": {"colors": 0}}, *({"lr_final_factor": {"colors": f}} for f in (1, 0.01)))
    )
    assert 0.1 < (decayed - start).norm() / (steady - start).norm() < 0.5


def test_they_are_keys_of_a_scene_and_of_set(cli, scene_file):
    write_capture()
    block = "{target: capture, count: 100, steps: 2, lr: {means: 1e-3}, strategy: {init_opacity: 0.5}}"
    path = scene_file(f"{{objects: {{a: {{type: gaussians3d}}}}, fit: {block}}}")
    outcome = cli("fit", path, "--refine", "poses", "--set", "fit.lr.poses=0.3", "--json")
    settings = outcome.json["settings"]
    assert (settings["lr"]["means"], settings["lr"]["poses"]) == (1e-3, 0.3)
    assert settings["strategy"]["init_opacity"] == 0.5


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("fit.lr.mean=1", "fit.lr.mean: nothing of that name is optimised; did you mean 'means'?"),
        ("fit.lr.means=-1", "fit.lr.means: must be"),
        ("fit.lr=0.1", "fit.lr: "),
        ("fit.strategy.noise=1", "SplitStrategy has no such key"),
        ("fit.strategy.name=mcm", "unknown strategy 'mcm'; did you mean 'mcmc'?"),
        ("fit.strategy.min_opacity=2", "fit.strategy.min_opacity: must be"),
        ("fit.strategy.densifications=lots", "fit.strategy.densifications: "),
        ("fit.strategy.short_run_max_scale=0", "must be"),
        ("fit.strategy.densify_stop=0.01", "must not be before `densify_start`"),
    ],
)
def test_a_wrong_key_or_value_is_named_and_no_run_is_begun(cli, cwd, assignment, message):
    outcome = cli("fit", write_capture(), "--count", 100, "--set", assignment)
    assert outcome.code == 2 and message in outcome.err and not (cwd / "runs").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": {"beta1": 0.5}}, "no effect on the fused step"),
        ({"strategy": {"fused_beta1": 0.5}, "loss": "l1"}, "no effect on the general step"),
        ({"strategy": {"init_scale": 0.5}, "init": "run"}, "is for a fit from scratch"),
    ],
)
def test_a_key_that_the_fit_would_not_read_is_refused(options, message):
    renderkit.fit(photo(), "run", steps=1)
    with pytest.raises(ValueError, match=message):
        renderkit.fit(photo(), steps=1, **options)
