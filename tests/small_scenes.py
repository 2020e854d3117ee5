"""Small scenes that between them use every key."""

_IMAGE = {"size": [12, 8], "background": [0.1, 0.2, 0.3]}
_POSITIONS = [[0, 0, 0], [0.5, 0.25, -0.5], [-0.5, 0.5, 0.25]]
_TRANSFORMED = {"up": "z", "transform": {"scale": 1.5, "rotate": [10, 20, 30], "translate": [0.1, 0, 0]}}
_LIGHT = {"shading": "lambert", "light": {"direction": [1, 1, 1], "ambient": 0.2}}
_LOOK_AT = {"position": [0, 1, 4], "look_at": [0, 0, 0], "up": [0, 1, 0]}
_MATRICES = {
    "viewmat": [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 4], [0, 0, 0, 1]],
    "K": [[10, 0, 6], [0, 10, 4], [0, 0, 1]],
}
_KEYFRAMES = [{"time": 0, "fov": 40}, {"time": 0.1, "position": [1, 1, 4], "look_at": [0, 0.1, 0]}]
_FIT = {"target": "photo.png", "steps": 2}

_GAUSSIANS2D = {"type": "gaussians2d", "size": [6, 4], "means": [[1, 2], [4, 3]], "scales": [[1, 2]]}
_GAUSSIANS2D |= {"angles": 30, "colors": [[1, 0.5, 0]], "alphas": 0.5, "opaque": False}
_GAUSSIANS2D |= {"cutoff": 3, "min_sigma": 0.5}
_HASHGRID = {"type": "hashgrid", "size": [6, 4], "levels": 1, "base_resolution": 2, "growth": 2}
_HASHGRID |= {"offsets": [0, 8], "table": [[0.5]] * 8, "hidden_weights": [[1]], "hidden_biases": [0.1]}
_HASHGRID |= {"output_weights": [[1]], "output_biases": [0.1]}
_GAUSSIANS3D = {
    "type": "gaussians3d",
    "means": _POSITIONS,
    "quats": [1, 0, 0.5, 0],
    "scales": [[0.2, 0.3, 0.4]],
}
_GAUSSIANS3D |= {"opacities": 0.8, "colors": "red", "harmonics": [[[0.1, 0, 0]] * 3], "antialiased": True}
_SPHERES = {"type": "spheres", "positions": _POSITIONS, "origin": [1, 0, 0], "radii": [0.2, 0.3, 0.4]}
_SPHERES |= {"radius_units": "world", "colors": [[1, 0.5, 0]], "opacities": 0.9, "gamma": 0.01, **_LIGHT}
_POINTS = {"type": "points", "positions": _POSITIONS, "radius": 0.3, "colors": "height", "max_count": 2}
_POINTS |= {"normals": [0, 0, 1], "points_per_pixel": 4, **_LIGHT}
_MVP = {"type": "mvp", "positions": _POSITIONS[:2], "quats": [1, 0, 0.5, 0], "scales": [[0.4, 0.5, 0.6]]}
_MVP |= {"colors": [[1, 0.5, 0]], "densities": 2, "template": [[[[1, 0.5], [0.5, 2]]] * 2] * 2}
_MVP |= {"warp": [[[[0, 0, 0], [1, 0, 0]]] * 2] * 2, "step": 0.1, "fade_scale": 8, "fade_exponent": 8}
_GAUSSIANS2D |= {"transform": {"scale": 0.9, "rotate": 10, "translate": [0.5, 0]}}
_GAUSSIANS2D |= {"keyframes": [{"time": 0, "angles": 20}, {"time": 0.1, "transform": {"rotate": 30}}]}
_GAUSSIANS3D |= {"keyframes": [{"time": 0}, {"time": 0.1, "quats": [1, 1, 0, 0], "opacities": [1, 0.5, 0]}]}
_SPHERES |= {"keyframes": [{"time": 0, "radius": 0.3}, {"time": 0.1, "light": {"direction": [0, 1, 0]}}]}
_MVP |= {"keyframes": [{"time": 0}, {"time": 0.1, "transform": {"scale": 2}, "scales": 0.3, "fade_scale": 1}]}
_SMOKE = {"type": "mvp", "random": {"count": 2, "seed": 1}, "template": "noise", "resolution": 4, "seed": 1}
_VOLUME = {"type": "mvp", "file": "single.npy", "spacing": [1, 1, 2], "window": [0.1, 0.9], "shadow": 0.5}


def _scene(camera, *blocks, **fit):
    objects = dict(zip("abc", blocks, strict=False))
    return {"version": 1, "image": _IMAGE, "camera": camera, "objects": objects, "fit": _FIT | fit}


SCENES = {
    "gaussians2d": _scene(None, _GAUSSIANS2D, mask="photo.png", loss={"l2": 1, "l1": 0.5}, psnr=50, seed=1),
    "hashgrid": _scene(None, _HASHGRID, deterministic=True) | {"test": {"max_error": 1, "max_changed": 0.1}},
    "gaussians3d": _scene(None, _GAUSSIANS3D | _TRANSFORMED),
    "spheres": _scene(
        _LOOK_AT | {"fov": 40, "near": 0.1, "far": 10}, _SPHERES | _TRANSFORMED, optimize=["*", "camera.pose"]
    ),
    "points": _scene(_LOOK_AT | {"model": "ortho", "height": 3}, _POINTS | _TRANSFORMED),
    "mvp": _scene(_MATRICES, _MVP | _TRANSFORMED),
    "volume": _scene(None, _VOLUME | _TRANSFORMED),
    "mixed": _scene(
        _LOOK_AT | {"model": "fisheye", "blend_range": 10, "keyframes": _KEYFRAMES},
        _SMOKE,
        {"type": "spheres", "positions": _POSITIONS},
        {"type": "gaussians3d", "file": "version2.spz", "spz_axes": "rdf"},
    ),
}
