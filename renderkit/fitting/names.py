"""What the patterns of `fit.optimize` stand for."""

import re
from collections.abc import Iterable

from renderkit.errors import join_truncated, suggestion
from renderkit.fitting.knobs import knob_names
from renderkit.scene.module import Scene, get_background, get_camera
from renderkit.scene.source import SceneSource


def optimised(source: SceneSource, scene: Scene, *, from_target: bool) -> list[str]:
    """Arrays, then knobs. A name stands for all that lies under it, but a knob has to be spelled out."""
    arrays = [name for name, _ in scene.named_parameters()]
    knobs = [] if from_target else knob_names(scene)
    chosen: set[str] = set()
    for index, pattern in enumerate(source.spec.fit.optimize):
        matches = _matches(pattern, arrays)
        if not matches and pattern.startswith(("camera", "image")):
            matches = _matches(pattern, knobs)
        elif not matches and "transform" in pattern:
            matches = _matches(pattern, (name for name in knobs if name.startswith("objects.")))
        if not matches:
            advice = _advice(pattern, scene, arrays, knobs, from_target)
            raise source.error(("fit", "optimize", index), f"{pattern!r} names no parameter{advice}")
        chosen |= matches
    if not chosen:
        raise source.error(("fit", "optimize"), "names no parameter")
    return [name for name in arrays + knobs if name in chosen]


def _matches(pattern: str, names: Iterable[str]) -> set[str]:
    expression = re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern))) + r"(\..*)?")
    return set(filter(expression.fullmatch, names))


def _advice(pattern: str, scene: Scene, arrays: list[str], knobs: list[str], from_target: bool) -> str:
    """The likeliest reason, and the names that lie nearest."""
    rig, names, reason = get_camera(scene), arrays + knobs, ""
    of_camera, of_image = pattern.startswith("camera"), pattern.startswith("image")
    if from_target and (of_camera or of_image or "transform" in pattern):
        reason = ", as the object has no values and is initialised from the target"
    elif not rig and (of_camera or "transform" in pattern):
        reason = ", as the objects are 2D"
    elif rig and of_camera and rig.spec.keyframes:
        reason = ", as the camera has `keyframes`"
    elif of_image and get_background(scene) is None:
        reason = ", as the background is transparent"
    parent = pattern.rpartition(".")[0]
    siblings = [name for name in names if name.startswith(f"{parent}.")]
    # A key that cannot be fitted, such as `camera.near`, resembles its siblings without being a slip for one.
    slip = suggestion(
        pattern.removeprefix(f"{parent}."), (name.removeprefix(f"{parent}.") for name in siblings)
    )
    if not reason and ("did you mean" in slip or not siblings):
        return suggestion(pattern, siblings or names)
    return f"{reason}; these can be fitted: {join_truncated(siblings or names) or 'none'}"
