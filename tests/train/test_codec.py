"""`fit --bpp`, and `convert` to a .g2d file."""

import itertools
import signal
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

import renderkit
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.reader import read_image
from renderkit.io.images.writer import write_image
from renderkit.train import Dataset, Trainer, initialize
from renderkit.train.codec.strategy import CodecStrategy
from tests.captures import write_capture
from tests.icc_profiles import ADOBE_RGB
from tests.sample_images import logo, noise, photo, text
from tests.train.test_runs import fit_until

pytestmark = pytest.mark.usefixtures("cwd")

PIXELS = 96 * 64


def decoded_psnr(cli, file, original="photo.png"):
    assert cli("render", file, "-o", "decoded.png", "--device", "cpu").code == 0
    return peak_signal_noise_ratio(*(np.asarray(Image.open(name)) for name in (original, "decoded.png")))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_the_summary_is_that_of_the_file_which_keeps_the_channels(cli, cwd, device, channels):
    alpha = np.clip(3 - np.hypot(*np.mgrid[-32:32, -48:48]) / 12, 0, 1)[..., None]
    pixels = np.dstack([photo()[..., : 3 if channels > 2 else 1], *[alpha] * (channels % 2 == 0)])
    write_image(cwd / "photo.png", ImageBuffer(pixels.astype(np.float32)))
    summary = cli(
        "fit", "photo.png", "-o", "run", "--bpp", 1.5, "--steps", 300, "--device", device, "--json"
    ).json
    Path("run/image.g2d").rename("alone.g2d")
    size = Path("alone.g2d").stat().st_size
    assert summary["bytes"] == size and 0.98 * 1.5 <= summary["bpp"] == 8 * size / PIXELS <= 1.5
    assert summary["fit_psnr"] > 29
    assert decoded_psnr(cli, "alone.g2d") == pytest.approx(summary["psnr"], abs=0.01)
    assert read_image(cwd / "decoded.png").pixels.shape == pixels.shape
    file, run = (renderkit.load(path, device="cpu") for path in ("alone.g2d", "run"))
    assert all(map(torch.equal, file.render(), run.render()))


def test_a_colour_profile_survives_and_counts_towards_the_size(cli, cwd):
    write_image(cwd / "photo.png", ImageBuffer(photo(), profile=ADOBE_RGB))
    assert cli("convert", "photo.png", "a.g2d", "--bpp", 1, "--json").json["bytes"] <= PIXELS / 8
    assert decoded_psnr(cli, "a.g2d") > 28 and read_image(cwd / "decoded.png").profile == ADOBE_RGB
    outcome = cli("convert", "photo.png", "b.g2d", "--bpp", 0.1)
    assert (
        outcome.code == 2
        and "--bpp: leaves 76 bytes for an image of 96x64, and the file's header and col" in outcome.err
    )


def test_a_float_image_keeps_its_range(device):
    pixels = 300 * photo()
    result = renderkit.fit(pixels, bpp=2, steps=300, device=device)
    assert np.abs(result.scene.render().color.detach().cpu().numpy() - pixels).mean() < 0.05 * pixels.mean()


@pytest.mark.slow
@pytest.mark.parametrize("image", [photo(), text(), logo(), noise(), photo(300, 3)], ids=range(5))
@pytest.mark.parametrize(("bpp", "steps"), [(2, 12), (0.7, 300), (3, 300)])
def test_the_size_is_met_on_any_image(device, image, bpp, steps):
    result, pixels = renderkit.fit(image, bpp=bpp, steps=steps, device=device), image[..., 0].size
    assert min(0.98 * bpp * pixels / 8, bpp * pixels / 8 - 5) <= len(result.g2d) <= bpp * pixels / 8


def test_a_time_limit_plans_only_the_stages_that_it_has_steps_for(monkeypatch):
    """The clock moves by a second whenever it is read."""
    monkeypatch.setattr("time.perf_counter", itertools.count().__next__)
    planned = []
    renderkit.fit(
        photo(), bpp=1, time=100, callbacks=[lambda trainer, _: planned.append(trainer.backend.schedule)]
    )
    assert planned[0].starts == CodecStrategy().schedule(100, 1).starts


def test_a_batch_names_the_image_that_is_too_small(cli, cwd, target):
    write_image(cwd / "dot.png", ImageBuffer(photo(1, 1)))
    outcome = cli("fit", "dot.png", target, "--bpp", 1, "--steps", 20)
    assert outcome.code == 2 and "dot.png: --bpp" in outcome.err and "convert --psnr" in outcome.err
    assert "is a .g2d file" in cli("diff", "runs/photo/image.g2d", target).err


def test_a_flat_image_is_exact_in_a_header(device):
    result = renderkit.fit(np.full((40, 50, 3), [255, 0, 255], np.uint8), bpp=2, steps=50, device=device)
    assert len(result.g2d) == 54 and result.summary["psnr"] == np.inf


def test_a_mask_spends_the_bits_where_it_is_white(device):
    mask = np.indices((64, 96))[1] < 30
    whole, masked = (
        renderkit.fit(photo(), bpp=0.6, steps=300, mask=one, device=device) for one in (None, mask)
    )
    errors = ((one.scene.render().color.detach().cpu().numpy() - photo())[mask] for one in (masked, whole))
    assert np.square(next(errors)).mean() < 0.6 * np.square(next(errors)).mean()


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 90, 180, 205, 235])
def test_an_interrupted_fit_has_a_file_and_resumes_to_the_same_bytes(device, target, step):
    whole = renderkit.fit(target, bpp=2, steps=240, device=device)
    stopped = fit_until(step, lambda: signal.raise_signal(signal.SIGINT), target, device, bpp=2.0, steps=240)
    assert stopped.summary["stopped"] == "interrupted" and stopped.summary["bpp"] <= 2
    assert Path("broken/image.g2d").read_bytes() == stopped.g2d
    for is_deleted in (False, False, True):
        if is_deleted:
            Path("broken/image.g2d").unlink()
        assert renderkit.fit(target, "broken", device=device, resume=True).g2d == whole.g2d
        assert Path("broken/image.g2d").read_bytes() == whole.g2d


def test_the_file_ignores_the_thread_count():
    before, files = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        files.append(renderkit.fit(photo(300, 200), bpp=1, steps=60, device="cpu").g2d)
    torch.set_num_threads(before)
    assert files[0] == files[1]


def test_the_file_is_the_runs_own(cli, cwd, target):
    fit = "fit", target, "-o", "run", "--steps", 20
    assert cli(*fit).code == 0
    (cwd / "run/image.g2d").write_text("mine")
    assert cli(*fit, "--bpp", 1, "--overwrite").code == 2 and (cwd / "run/image.g2d").read_text() == "mine"
    (cwd / "run/image.g2d").unlink()
    assert cli(*fit, "--bpp", 1, "--overwrite").code == 0
    assert "was begun with bpp 1.0, not 2.0" in cli(*fit, "--bpp", 2, "--resume").err
    assert (
        cli(*fit, "--init", "run/image.g2d", "--overwrite").code == 0 and not (cwd / "run/image.g2d").exists()
    )


@pytest.mark.slow
def test_each_hyperparameter_changes_the_file():
    def fit(**strategy):
        return renderkit.fit(photo(48, 32), bpp=3, steps=400, strategy=strategy, device="cpu")

    default, unchanged = fit(), set()
    for key, value in default.summary["settings"]["strategy"].items():
        others = [1, 40] if isinstance(value, int) else [0.11, 0.61]
        if all(fit(**{key: other}).g2d == default.g2d for other in others):
            unchanged.add(key)
    assert unchanged <= {"long_run_min_scale", "short_run_max_scale"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--bpp", 0], "--bpp: fit.bpp: must be"),
        (["--bpp", 25], "--bpp: fit.bpp: must be"),
        (["--bpp", "nan"], "--bpp: fit.bpp"),
        (
            ["--bpp", 0.05],
            "the file's header takes 54; the least is 0.0704 bpp",
        ),
        (["--bpp", 1, "-o", "a.g2d"], "a fit writes a folder"),
        (["--bpp", 1, "--count", 9], "--count: fit.count: does not go with bpp"),
        (["--bpp", 1, "--psnr", 30], "convert IMAGE OUT.g2d --psnr"),
        (["--bpp", 1, "--loss", "l1"], "which fits the l2 loss"),
        (["--bpp", 1, "--type", "points"], "holds gaussians2d, not points"),
        (["--bpp", 1, "--set", "objects.picture.cutoff=3"], "is fixed in a .g2d file"),
        (["--bpp", 1, "--set", "fit.lr.means=1"], "under `fit.strategy`"),
    ],
)
def test_what_does_not_go_with_bpp_is_refused(cli, cwd, target, words, message):
    outcome = cli("fit", target, *words)
    assert outcome.code == 2 and message in " ".join(outcome.err.split()) and not (cwd / "runs").exists()


def test_bpp_is_for_an_image_from_scratch(cli, target):
    assert "is for an image" in cli("fit", write_capture(), "--bpp", 1).err
    renderkit.fit(target, "run", steps=1)
    assert "encodes a model" in cli("fit", target, "--init", "run", "--bpp", 1).err
    assert "encodes a model" in cli("fit", "run", "--bpp", 1).err
    with pytest.raises(ValueError, match="has its own loss and strategy"):
        renderkit.fit(target, bpp=1, loss=lambda out, view: out.color.sum())
    with pytest.raises(ValueError, match="a callback changed the scene"):
        renderkit.fit(
            target, bpp=1, callbacks=[lambda trainer, _: next(trainer.scene.parameters()).data.add_(1)]
        )
    with pytest.raises(TypeError, match="not of Trainer"):
        Trainer(initialize(data := Dataset.from_image(target)), data, bpp=1)
    with pytest.raises(ValueError, match=r"renderkit\.convert"):
        renderkit.load("run").save("a.g2d")


@pytest.mark.slow
def test_convert_encodes_a_runs_target_from_any_working_folder(cli, cwd, device, target, monkeypatch):
    renderkit.fit("photo.png", "run", steps=60, device=device)
    (cwd / "other").mkdir()
    monkeypatch.chdir("other")
    summary = renderkit.convert("../run", "a.g2d", bpp=1, device=device)
    assert Path(summary["reference"]).samefile(target) and 0.98 <= summary["bpp"] <= 1
    assert Path("a.g2d").read_bytes() == renderkit.fit(target, bpp=1, device=device).g2d
    assert decoded_psnr(cli, "a.g2d", target) == pytest.approx(summary["psnr"], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["moved", "replaced", "edited"])
def test_convert_encodes_the_render_if_the_target_or_the_model_has_changed(cli, cwd, target, change):
    renderkit.fit(target, "run", steps=60, device="cpu")
    words = ["--set", "objects.picture.colors=[[0.02, 0.01, 0]]"] * (change == "edited")
    if change == "moved":
        target.unlink()
    elif change == "replaced":
        write_image(target, ImageBuffer(photo(seed=1)))
    outcome = cli("convert", "run", "a.g2d", "--bpp", 1, "--json", *words)
    assert outcome.json["reference"] is None and "own render is encoded" in " ".join(outcome.err.split())
    cli("render", "run", "-o", "fit.exr", *words)
    cli("render", "a.g2d", "-o", "a.png")
    images = read_image(cwd / "fit.exr").clip().pixels, read_image(cwd / "a.png").pixels
    assert peak_signal_noise_ratio(*images) == pytest.approx(outcome.json["psnr"], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0.004, 1.9, -1])
@pytest.mark.parametrize("model", ["run", "copy.g2d"])
def test_a_float_render_is_neither_clipped_nor_rounded(cwd, scale, model):
    write_image(cwd / "photo.exr", ImageBuffer(pixels := scale * photo(48, 32), is_float=True))
    (cwd / "copy.g2d").write_bytes(renderkit.fit("photo.exr", "run", bpp=8, steps=200).g2d)
    (cwd / "photo.exr").unlink()
    with warnings.catch_warnings(action="ignore"):
        renderkit.convert(model, "a.g2d", bpp=6)
    error = renderkit.load("a.g2d", device="cpu").render().color.detach().numpy() - pixels
    assert np.abs(error).mean() < 0.03 * np.abs(pixels).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("image", "psnr"), [(photo(), 30), (photo(), 41), (text(), 25), (logo(), 45)], ids=range(4)
)
def test_convert_finds_the_smallest_file_for_a_psnr(cli, cwd, device, image, psnr):
    write_image(cwd / "photo.png", ImageBuffer(image))
    summary = cli("convert", "photo.png", "a.g2d", "--psnr", psnr, "--device", device, "--json").json
    assert summary["psnr"] >= psnr and decoded_psnr(cli, "a.g2d") > psnr - 0.01
    assert renderkit.fit(image, bpp=0.85 * summary["bpp"], device=device).summary["psnr"] < psnr


@pytest.mark.slow
def test_a_psnr_that_a_header_reaches_or_that_nothing_does(cli, cwd):
    write_image(cwd / "photo.png", ImageBuffer(noise(12, 12)))
    assert cli("convert", "photo.png", "a.g2d", "--psnr", 3, "--json").json["bytes"] == 54
    outcome = cli("convert", "photo.png", "b.g2d", "--psnr", 90)
    assert (
        outcome.code == 2 and "--psnr: 90 dB is out of reach" in outcome.err and not (cwd / "b.g2d").exists()
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["photo.png", "a.g2d"], "needs either --bpp"),
        (["photo.png", "a.g2d", "--bpp", 1, "--psnr", 30], "needs either --bpp"),
        (["photo.png", "a.g2d", "--bpp", -1], "--bpp: expected greater than 0"),
        (["photo.png", "a.g2d", "--bpp", 1, "--clean"], "--clean: is for splats"),
        (["photo.png", "a.g2d", "--bpp", 1, "--set", "image.size=[3,3]"], "is for a scene"),
        (["photo.png", "lily.yaml", "a.g2d", "--bpp", 1], "takes one input"),
        (["missing.png", "a.g2d", "--bpp", 1], "no such file"),
        (["lily.yaml", "a.g2d", "--bpp", 1], "is 3D"),
        (["lily.yaml", "a.ply", "--bpp", 1], "--bpp: is for a .g2d file"),
        (["mine.g2d", "a.png"], "`renderkit render` decodes it"),
        (["photo.png", "mine.g2d", "--bpp", 1], "give --overwrite"),
    ],
)
def test_a_wrong_conversion_is_refused(cli, cwd, root, target, words, message):
    (cwd / "lily.yaml").write_text((root / "configs/lily.yaml").read_text())
    (cwd / "mine.g2d").write_text("mine")
    outcome = cli("convert", *words)
    assert outcome.code == 2 and message in " ".join(outcome.err.split())
    assert not [*cwd.glob("a.*")] and (cwd / "mine.g2d").read_text() == "mine"


@pytest.mark.slow
def test_real_photos_beat_avif(shared, device):
    """AVIF's mean on these four, tuned for PSNR, is 29.3 dB at this rate."""
    paths = sorted((shared / "data/photos").glob("*.png"))
    summaries = [renderkit.fit(path, bpp=0.25, steps=500, device=device).summary for path in paths]
    assert all(0.245 <= summary["bpp"] <= 0.25 for summary in summaries)
    assert np.mean([summary["psnr"] for summary in summaries]) > 29.3 + 0.5


@pytest.mark.slow
@pytest.mark.parametrize("model", ["a.g2d", "a.safetensors"])
def test_a_small_highlight_over_1_survives_a_conversion(cwd, model):
    pixels = 0.6 * photo(192, 128)
    pixels[30:32, 40:42] = 1.3
    result = renderkit.fit(pixels, bpp=3, steps=300)
    (cwd / "a.g2d").write_bytes(result.g2d)
    result.scene.save("a.safetensors")
    renderkit.convert(model, "b.g2d", bpp=3)
    assert renderkit.load("b.g2d").render().color[30:32, 40:42].min() > 1.2


@pytest.mark.slow
def test_a_files_overshoot_does_not_lower_the_psnr_that_is_reached(cli, cwd):
    (cwd / "a.g2d").write_bytes(renderkit.fit(text(), bpp=1, steps=300).g2d)
    assert renderkit.load("a.g2d").render().color.max() > 1.05
    assert renderkit.convert("a.g2d", "b.g2d", psnr=28)["psnr"] >= 28
