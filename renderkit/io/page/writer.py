"""Writes splats and a view as a page: `template.html`, filled with the renderer and a SOG's files."""

import base64
import hashlib
import html
import json
import math
import re
from dataclasses import replace
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Any

import numpy as np

from renderkit.errors import InputError
from renderkit.io.page.view import PageView
from renderkit.io.splats.data import DEFAULT_UP, MIN_SCALE, Splats
from renderkit.io.splats.sog import encode_sog
from renderkit.io.writing import OutputPolicy, atomic_write

if TYPE_CHECKING:
    import torch

MAX_PAGE_SPLATS = 4096**2
"""A splat is a texel, and many phones have no larger textures."""

_FOLDER = Path(__file__).parent
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\S+)";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export ", re.MULTILINE)
# SOG quantises log(1 + |x|), which is finest at the origin. So the splats are stored with the pivot there,
# and with the camera this far away, whatever their own units.
_STORED_DISTANCE = 8.0
_DEFAULT_NEAR_FRACTION = 0.01


def write_page(
    path: Path,
    splats: Splats,
    view: PageView,
    policy: OutputPolicy,
    *,
    title: str,
    device: "str | torch.device" = "auto",
) -> None:
    """Writes one HTML file that shows the splats from `view`. `device` is where they are compressed."""
    _check_splats(path, splats)
    policy.check(path)
    scale = _STORED_DISTANCE / math.dist(view.position, view.look_at)
    files = encode_sog(_normalized(splats.with_culled_transparent(), view, scale), device, path)
    settings = _settings(splats, view, scale) | {"sog": json.loads(files.pop("meta.json"))}
    blocks = {
        "sort_worker.js": _bundle("sort_worker.js"),
        **{file.name: file.read_text("utf-8") for file in sorted((_FOLDER / "shaders").iterdir())},
        **{name: base64.b64encode(data).decode() for name, data in files.items()},
        "settings": json.dumps(settings, allow_nan=False),  # last: the page tells by it that it is whole
    }
    script, style = _bundle("main.js"), (_FOLDER / "style.css").read_text("utf-8")
    page = Template((_FOLDER / "template.html").read_text("utf-8")).substitute(
        mark=policy.mark or "renderkit",
        title=html.escape(title),
        style=style,
        style_hash=_csp_hash(style),
        script=script,
        script_hash=_csp_hash(script),
        blocks="\n".join(
            f'<script type="text/plain" id="{id}">{text}</script>' for id, text in blocks.items()
        ),
    )
    with atomic_write(path, policy) as temporary:
        temporary.write_text(page, "utf-8", errors="replace")  # a file's name may not be Unicode


def _check_splats(path: Path, splats: Splats) -> None:
    if not splats.count:
        raise InputError(f"{path}: there are no splats to show")
    if splats.count > MAX_PAGE_SPLATS:
        raise InputError(
            f"{path}: a page holds at most {MAX_PAGE_SPLATS:,} splats, and these are {splats.count:,}; "
            "keep the most important with `renderkit convert --count`"
        )
    if not_finite := int((~splats.finite()).sum()):
        raise InputError(f"{path}: {not_finite:,} of the splats to write have a NaN or an infinity")


def _normalized(splats: Splats, view: PageView, scale: float) -> Splats:
    """The splats, scaled about the pivot and moved with it to the origin. The view holds their up."""
    means = scale * (splats.means - np.array(view.look_at, np.float64))
    scales = scale * splats.scales.astype(np.float64)
    largest = np.finfo(np.float32).max
    return replace(
        splats,
        means=means.clip(-largest, largest).astype(np.float32),
        scales=scales.clip(MIN_SCALE, largest).astype(np.float32),
        up=DEFAULT_UP,
    )


def _settings(splats: Splats, view: PageView, scale: float) -> dict[str, Any]:
    """The `Settings` of scripts/embedded.js, but for `sog`."""
    return {
        "home": {"position": view.position, "lookAt": view.look_at, "up": view.up, "fov": view.fov_y},
        "aspect": view.aspect,
        "near": view.near or _DEFAULT_NEAR_FRACTION * math.dist(view.position, view.look_at),
        "far": view.far,
        "background": view.background,
        "scale": scale,
        "antialiased": splats.antialiased,
        "blur": splats.blur,
    }


def _bundle(entry: str) -> str:
    """A module of scripts/ after all that it imports, as one script: a page from a file can load no other.

    The modules then share one scope, so their top-level names must differ.
    """
    sources: dict[str, str] = {}

    def add(name: str) -> None:
        source = (_FOLDER / "scripts" / name).read_text("utf-8")
        for imported in _IMPORT.findall(source):
            add(imported)
        sources.setdefault(name, _EXPORT.sub("", _IMPORT.sub("", source)))

    add(entry)
    return "\n".join(sources.values())


def _csp_hash(text: str) -> str:
    """The source expression by which a Content-Security-Policy allows an inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
