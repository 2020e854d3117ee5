import json

import numpy as np
import pytest

import renderkit


@pytest.fixture
def load_3d(scene_file, device):
    """Loads a scene of 3D Gaussians from its objects' blocks, which may hold arrays."""

    def load(*blocks, camera=None, size=(48, 32), **image):
        objects = {
            name: {"type": "gaussians3d", **block} for name, block in zip("abcd", blocks, strict=False)
        }
        scene = {"image": {"size": size, **image}, "camera": camera, "objects": objects}
        return renderkit.load(scene_file(json.dumps(scene, default=np.ndarray.tolist)), device=device)

    return load
