"""A fit brings back an alpha that has left 0 to 1, and `Scene.render` keeps a plain clamp."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import renderkit


def strokes():
    """White bars on a transparent ground, as sparse as text."""
    image = np.zeros((30, 80, 4), np.uint8)
    image[10:20, 8:72:8] = 255
    return image


@pytest.mark.parametrize("loss", ["l2", "l1"])
def test_sparse_strokes_keep_their_alpha(device, loss):
    image = strokes()
    scene = renderkit.fit(image, type="hashgrid", steps=200, loss=loss, device=device).scene
    np.testing.assert_allclose(scene.render().alpha.numpy(force=True), image[..., 3] / 255, atol=0.1)


def flat_scene(path, kind, alpha):
    """One object, whose alpha before clamping is about this everywhere."""
    blocks = {
        "gaussians2d": {"means": [[4, 4]], "scales": [[100, 100]], "colors": [[0.5]], "alphas": [alpha]},
        "hashgrid": {
            "levels": 1,
            "table": [[0, 0]] * 8,
            "hidden_weights": [[0, 0]],
            "hidden_biases": [0],
            "output_weights": [[0], [0]],
            "output_biases": [0.5, alpha],
        },
    }
    Image.new("LA", (8, 8), (255, 128)).save(path.with_suffix(".png"))
    image = {"size": [8, 8], "background": "transparent"}
    objects = {"a": {"type": kind, **blocks[kind]}}
    path.write_text(json.dumps({"image": image, "objects": objects, "fit": {"target": f"{path.stem}.png"}}))
    return path


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gaussians2d", "hashgrid"])
def test_an_alpha_above_one_comes_back_only_in_a_fit(tmp_path, device, kind):
    path = flat_scene(tmp_path / "a.yaml", kind, 1.2)
    scene = renderkit.load(path, device=device)
    gradients = torch.autograd.grad(scene.render().alpha.sum(), [*scene.parameters()], materialize_grads=True)
    assert not any(gradient.any() for gradient in gradients)
    alpha = renderkit.fit(path, steps=400, device=device).scene.render().alpha
    np.testing.assert_allclose(alpha.numpy(force=True), 0.5, atol=0.02)
