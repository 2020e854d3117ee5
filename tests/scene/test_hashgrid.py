"""Hash grids in a scene: rendering, inline values and fitting."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch

import renderkit
from renderkit.compare import mse_to_psnr
from renderkit.io.images.reader import read_image
from tests.agreement import assert_near
from tests.reference import hashgrid as reference
from tests.sample_images import photo

# One grid with a scale of 1, and so 3 vertices a side. It holds x + 0.5, which the decoder takes back to x.
RAMP = {
    "levels": 1,
    "base_resolution": 2,
    "table": [[0], [1], [2]] * 3,
    "hidden_weights": [[1]],
    "hidden_biases": [0],
    "output_weights": [[1]],
    "output_biases": [-0.5],
}


@pytest.fixture
def load_grid(scene_file, device):
    def load(*blocks, size=(40, 24), **image):
        objects = {name: {"type": "hashgrid", **block} for name, block in zip("ab", blocks, strict=False)}
        return renderkit.load(
            scene_file(json.dumps({"image": {"size": size, **image}, "objects": objects})), device=device
        )

    return load


@pytest.mark.parametrize("size", [(40, 24), (100, 30), (7, 3), (1, 1), (700, 90)])
def test_a_ramp_renders_at_any_size(load_grid, size):
    frame = load_grid(RAMP).render(size=size)
    assert_near(frame.color[..., 0], ((torch.arange(size[0]) + 0.5) / size[0]).expand(size[::-1]), 1e-5)
    assert (frame.alpha == 1).all()


def test_a_random_grid_matches_the_reference(load_grid):
    scene = load_grid({"random": {"count": 900, "seed": 3}, "levels": 4})
    model, coords = scene.objects["a"], torch.cartesian_prod(torch.arange(24.0), torch.arange(40.0)).flip(1)
    table, w1, b1, w2, b2 = (array.detach().cpu().double() for array in model.parameters())
    spec = model.spec
    features = reference.hashgrid(
        (coords[None].double() + 0.5) / 40, table[None], spec.offsets, spec.growth, 8
    )
    assert_near(scene.render().color, ((features @ w1.T + b1).relu() @ w2.T + b2).view(24, 40, 3), 1e-4)
    assert spec.offsets == [0, 81, 306, 603, 900] and 8 * spec.growth**3 == pytest.approx(41)


def test_downscaling_averages_the_pixels(load_grid):
    scene = load_grid({"random": {"count": 3000}})
    assert_near(
        scene.render(scale=0.25).color, scene.render().color.view(6, 4, 10, 4, 3).mean((1, 3)).cpu(), 1e-5
    )


def test_a_last_channel_of_two_or_four_is_alpha(load_grid):
    overlay = RAMP | {"output_weights": [[0], [1]], "output_biases": [0, -0.5]}
    assert_near(
        load_grid(overlay, background="white").render().color[0, :, 2],
        1 - (torch.arange(40) + 0.5) / 40,
        1e-5,
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hidden_weights": [[1, 2]]}, r"hidden_weights: expected shape \(1, 1\), got \(1, 2\)"),
        ({"output_weights": [[1], [1]]}, r"output_weights: expected shape \(1, 1\)"),
        ({"output_biases": [0] * 5}, "expected 1 to 4 channels"),
        ({"hidden_biases": None}, "needs the decoder's hidden_biases"),
        ({"table": [[1], [1, 2]]}, "expected lists of one length"),
        ({"levels": 10}, "the table has 9 row.*10 `levels`"),
        ({"offsets": [0, 8]}, "`offsets` must rise, and end at the table's 9 rows"),
        ({"offsets": [0, 4, 9]}, "1 `levels` need 2 `offsets`"),
        ({"levels": 4, "growth": 5000}, "`growth` takes the last of 4 levels past"),
    ],
)
def test_an_invalid_block_gives_a_precise_error(load_grid, keys, message):
    with pytest.raises(ValueError, match=message):
        load_grid(RAMP | keys)


def test_a_nan_in_a_file_is_an_error_as_no_row_can_be_left_out(load_grid, cwd):
    safetensors.numpy.save_file({"table": np.full((9, 1), np.nan, np.float32)}, cwd / "a.safetensors")
    with pytest.raises(ValueError, match="table: holds a NaN"):
        load_grid({key: value for key, value in RAMP.items() if key != "table"} | {"file": "a.safetensors"})


def test_a_fitted_photo_renders_at_any_size(cli, target, device):
    done = cli(
        "fit", target, "--type", "hashgrid", "--count", 4000, "--steps", 200, "--device", device, "--json"
    )
    assert (done.code, done.json["count"]) == (0, 4000) and done.json["psnr"] > 36
    assert cli("render", "runs/photo/model.safetensors", "--device", device).code == 0
    assert cli("diff", "out.png", "runs/photo/render.png").code == 0
    assert cli("render", "runs/photo", "--scale", 3, "-o", "large.png").code == 0
    large = read_image(target.with_name("large.png")).pixels.reshape(64, 3, 96, 3, 3)
    assert mse_to_psnr(np.square(large.mean((1, 3)) - photo()).mean()) > 33


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 2, 4])
@pytest.mark.parametrize("brightness", [1e-3, 1, 500])
def test_fits_gray_alpha_and_any_brightness(device, channels, brightness):
    pixels = photo(48, 32)[..., : 1 if channels < 3 else 3] * np.float32(brightness)
    alpha = np.broadcast_to(np.linspace(-0.5, 1.5, 48, dtype=np.float32).clip(0, 1), (32, 48))
    target = np.dstack([pixels, alpha]) if channels > 1 else pixels
    frame = renderkit.fit(target, type="hashgrid", steps=200, device=device).scene.render()
    expected = alpha if channels > 1 else np.ones_like(alpha)
    errors = frame.color.detach().cpu().numpy() / brightness - pixels / brightness * expected[..., None]
    assert mse_to_psnr(np.square(errors).mean()) > 35
    assert mse_to_psnr(np.square(frame.alpha.detach().cpu().numpy() - expected).mean() + 1e-12) > 35


@pytest.mark.parametrize(("size", "count"), [((1, 1), 1), ((1, 9), 2), ((5, 3), 4000)])
def test_tiny_fits(device, size, count):
    target = np.full((*size, 3), 0.3, np.float32)
    summary = renderkit.fit(target, type="hashgrid", count=count, steps=100, device=device).summary
    assert summary["count"] == count and summary["psnr"] > 30
