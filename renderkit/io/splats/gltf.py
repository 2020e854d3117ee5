"""glTF's KHR_gaussian_splatting: reading a .glb or a .gltf, and writing a .glb."""

import json
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError, join_truncated, quote_excerpt
from renderkit.geometry.quaternions import normalize_quats
from renderkit.geometry.sh_basis import PROBES, sh_basis
from renderkit.geometry.sim3 import Float64Array
from renderkit.io import DEFAULT_BLUR
from renderkit.io.images.profiles import SRGB_CURVE
from renderkit.io.splats.affine import apply_affine
from renderkit.io.splats.blocks import for_each_block
from renderkit.io.splats.data import MAX_SH_DEGREE, MIN_SCALE, SH_C0, Splats, sh_degree_of, sh_rest_count
from renderkit.io.splats.formats import GLB_MAGIC, ClipRange, Options
from renderkit.io.splats.gltf_document import (
    BIN_CHUNK,
    COMPONENT_TYPES,
    GLB_CHUNK,
    GLB_HEADER,
    JSON_CHUNK,
    TYPE_WIDTHS,
    Accessor,
    Gltf,
    Mesh,
    Primitive,
)
from renderkit.io.splats.manifest import stored_blur
from renderkit.io.splats.quantization import round_to_uint8
from renderkit.io.splats.spz_streams import flip_to_ply_axes
from renderkit.io.writing import OutputPolicy, atomic_write
from renderkit.limits import MAX_GLB_BYTES, MAX_GLTF_PRIMITIVES, check_count, check_splats_per_byte

CLIP_RANGES: dict[str, ClipRange] = {}

_EXTENSION = "KHR_gaussian_splatting"
_ROTATION, _SCALE, _OPACITY, _DC = (
    f"{_EXTENSION}:{name}" for name in ("ROTATION", "SCALE", "OPACITY", "SH_DEGREE_0_COEF_0")
)
_POSITION, _COLOR = "POSITION", "COLOR_0"
_SH_REST = [
    f"{_EXTENSION}:SH_DEGREE_{band}_COEF_{index}"
    for band in range(1, MAX_SH_DEGREE + 1)
    for index in range(2 * band + 1)
]
_DRAFT_NAMES = {"_ROTATION": _ROTATION, "_SCALE": _SCALE}
_WIDTHS = {_ROTATION: (4,), _OPACITY: (1,), _COLOR: (3, 4)}  # every other attribute has 3
_SRGB, _LINEAR = "srgb_rec709_display", "lin_rec709_display"
_SETTINGS = {
    "kernel": "ellipse",
    "colorSpace": _SRGB,
    "projection": "perspective",
    "sortingMethod": "cameraDistance",
}
# Extensions that a file may require, and that leave the splats as they are read here.
_HARMLESS_EXTENSIONS = (
    "KHR_mesh_quantization",
    "KHR_materials_",
    "KHR_texture_",
    "EXT_texture_",
    "KHR_lights_",
)
# glTF's axes are left, up, forward: half a turn about z from a PLY's. That turn also reverses the order of a
# quaternion's components.
_FLIP = replace(flip_to_ply_axes("luf"), quats=np.array([1, 1, -1, -1], np.float32))
_POINTS_MODE, _ARRAY_BUFFER = 0, 34962


class _SplatPrimitive(NamedTuple):
    """A mesh primitive that holds splats, with its accessors checked."""

    accessors: dict[str, Accessor]
    degree: int
    is_linear: bool

    @property
    def size(self) -> int:
        return self.accessors[_POSITION].count


def read(path: Path, options: Options) -> Splats:
    """Joins the splats of the default scene, and converts to a PLY's axes."""
    gltf, ignored = Gltf(path), Counter[str]()
    instances = _find_instances(gltf, ignored)
    count = sum(primitive.size for primitive, _ in instances)
    check_count(count, path)
    files = {file.resolve() for file in (path, *gltf.buffer_files())}
    check_splats_per_byte(count, sum(file.stat().st_size for file in files), path)
    splats, start = Splats.empty(count, max(primitive.degree for primitive, _ in instances)), 0
    for primitive, world in instances:
        part, start = splats.select(slice(start, start + primitive.size)), start + primitive.size
        with np.errstate(all="ignore"):
            _decode(gltf, primitive, part)
        if not np.array_equal(world, np.eye(4)):
            apply_affine(part, world)
    for_each_block(count, lambda block: _to_ply_axes(splats.select(block)))
    if clamped := int(((splats.opacities < 0) | (splats.opacities > 1)).sum()):
        warnings.warn(f"{path}: clamped the opacity of {clamped:,} splat(s) to [0, 1]", stacklevel=2)
        splats.opacities.clip(0, 1, out=splats.opacities)
    if converted := sum(primitive.size for primitive, _ in instances if primitive.is_linear):
        warnings.warn(
            f"{path}: converted {converted:,} splat(s) from linear colour to sRGB, in which overlapping "
            "colours blend a little darker",
            stacklevel=2,
        )
    ignored += Counter({"animation(s)": gltf.length("animations")})
    if ignored:
        listed = join_truncated(f"{number:,} {what}" for what, number in ignored.items())
        warnings.warn(f"{path}: ignored {listed}", stacklevel=2)
    extras = gltf.json.get("extras")
    antialiased = isinstance(extras, dict) and extras.get("antialiased") is True
    return replace(splats, antialiased=antialiased, blur=stored_blur(extras))


def _to_ply_axes(splats: Splats) -> None:
    splats.quats[:] = splats.quats[:, ::-1]
    _FLIP.apply(splats)


def referenced_files(path: Path) -> list[Path]:
    return Gltf(path).buffer_files()


def _find_instances(gltf: Gltf, ignored: Counter[str]) -> list[tuple[_SplatPrimitive, Float64Array]]:
    """Each primitive of splats in the scene, with its world matrix. The rest is counted in `ignored`."""
    for name in gltf.root.extensions_required:
        _reject_spz(gltf, name)
        if name != _EXTENSION and not name.startswith(_HARMLESS_EXTENSIONS):
            raise InputError(
                f"{gltf.path}: needs the glTF extension {quote_excerpt(name)}, which renderkit does not "
                "read; export splats without it"
            )
    meshes: dict[int, list[_SplatPrimitive]] = {}
    instances = []
    for node, world in gltf.scene_nodes():
        if node.mesh is None:
            continue
        if node.mesh not in meshes:
            primitives = gltf.item(Mesh, "meshes", node.mesh).primitives
            check_count(len(primitives), gltf.path, MAX_GLTF_PRIMITIVES, "mesh primitives")
            parsed = (_parse_primitive(gltf, primitive, ignored) for primitive in primitives)
            meshes[node.mesh] = [primitive for primitive in parsed if primitive]
        instances += [(primitive, world) for primitive in meshes[node.mesh]]
        check_count(len(instances), gltf.path, MAX_GLTF_PRIMITIVES, "or more mesh primitives")
        if meshes[node.mesh]:
            ignored.update(f"node(s)' extension {quote_excerpt(name)}" for name in node.extensions)
    if not instances:
        what = "only meshes or points" if meshes else "no mesh in its scene"
        raise InputError(f"{gltf.path}: holds no 3D Gaussian splats ({_EXTENSION}); it has {what}")
    return instances


def _reject_spz(gltf: Gltf, extension: str) -> None:
    if "spz" in extension.lower():
        raise InputError(
            f"{gltf.path}: its splats are compressed with SPZ ({quote_excerpt(extension)}), which renderkit "
            "does not read inside a glTF; export them uncompressed, or as a .spz or a .ply"
        )


def _parse_primitive(gltf: Gltf, primitive: Primitive, ignored: Counter[str]) -> _SplatPrimitive | None:
    """Checks a primitive's attributes against each other and their buffers. None if it holds no splats."""
    settings = primitive.extensions.get(_EXTENSION)
    inner = settings.get("extensions") if isinstance(settings, dict) else None
    for name in [*primitive.extensions, *(inner if isinstance(inner, dict) else ())]:
        _reject_spz(gltf, name)
    if not isinstance(settings, dict):
        ignored["mesh primitive(s) without splats"] += 1
        return None
    if (color_space := settings.get("colorSpace", _SRGB)) not in (_SRGB, _LINEAR):
        found = quote_excerpt(str(color_space))
        raise InputError(f"{gltf.path}: has the colorSpace {found}; expected {_SRGB} or {_LINEAR}")
    for key, usual in _SETTINGS.items():
        if key != "colorSpace" and settings.get(key, usual) != usual:
            ignored[f"primitive(s)' {key} {quote_excerpt(str(settings[key]))}"] += 1
    if primitive.indices is not None:
        ignored["primitive(s)' indices"] += 1
    indices = {_DRAFT_NAMES.get(name, name): index for name, index in primitive.attributes.items()}
    # The drafts state no colour space, and have the base colour and the opacity in COLOR_0.
    is_draft = "colorSpace" not in settings and _COLOR in indices
    names = [_POSITION, _ROTATION, _SCALE]
    names += dict.fromkeys(_COLOR if is_draft and name not in indices else name for name in (_DC, _OPACITY))
    last = max((index for index, name in enumerate(_SH_REST) if name in indices), default=-1)
    degree = sh_degree_of(last) + 1 if last >= 0 else 0
    names += _SH_REST[: sh_rest_count(degree)]
    if missing := [name for name in names if name not in indices]:
        raise InputError(f"{gltf.path}: its splats lack the attribute(s) {join_truncated(missing)}")
    ignored.update(f"attribute(s) {quote_excerpt(name)}" for name in indices if name not in (*names, _COLOR))
    accessors = {name: gltf.item(Accessor, "accessors", indices[name]) for name in names}
    _check_accessors(gltf, accessors)
    return _SplatPrimitive(accessors, degree, color_space == _LINEAR)


def _check_accessors(gltf: Gltf, accessors: dict[str, Accessor]) -> None:
    position = accessors[_POSITION]
    check_count(position.count, gltf.path)
    if position.buffer_view is None and not position.sparse:
        raise InputError(f"{gltf.path}: its {_POSITION} has no data; is it compressed by an extension?")
    for name, accessor in accessors.items():
        if TYPE_WIDTHS[accessor.type] not in _WIDTHS.get(name, (3,)):
            raise InputError(f"{gltf.path}: {name} cannot be a {accessor.type}")
        if accessor.count != position.count:
            raise InputError(
                f"{gltf.path}: {name} has {accessor.count:,} values, and {_POSITION} has {position.count:,}"
            )
        gltf.stored(accessor)


def _decode(gltf: Gltf, primitive: _SplatPrimitive, splats: Splats) -> None:
    """Fills `splats` with a primitive's, in its own coordinates and in sRGB."""
    values = {name: gltf.read(accessor) for name, accessor in primitive.accessors.items()}
    if negative := int((values[_SCALE] < 0).any(1).sum()):
        raise InputError(
            f"{gltf.path}: {negative:,} splat(s) have a negative scale; glTF stores standard deviations, "
            "not their logarithms"
        )

    def decode(block: slice) -> None:
        part, rows = splats.select(block), {name: array[block] for name, array in values.items()}
        part.means[:] = rows[_POSITION]
        part.quats[:] = np.roll(rows[_ROTATION], 1, 1)
        part.scales[:] = np.maximum(rows[_SCALE], MIN_SCALE)
        part.colors[:] = 0.5 + SH_C0 * rows[_DC] if _DC in rows else rows[_COLOR][:, :3]
        alpha = rows[_OPACITY] if _OPACITY in rows else rows[_COLOR][:, 3:]
        part.opacities[:] = alpha[:, 0] if alpha.size else 1
        for index in range(part.harmonics.shape[1]):
            part.harmonics[:, index] = rows.get(_SH_REST[index], 0)
        if primitive.is_linear:
            _linear_to_srgb(part)

    for_each_block(splats.count, decode)


def _linear_to_srgb(splats: Splats) -> None:
    """Refits each splat's SH by least squares to its sRGB-encoded colour over the sphere, in place."""
    basis = np.hstack([np.ones((len(PROBES), 1)), sh_basis(PROBES)[:, : splats.harmonics.shape[1]]])
    linear = basis.astype(np.float32) @ np.hstack([splats.colors[:, None], splats.harmonics])
    fitted = np.linalg.pinv(basis) @ SRGB_CURVE.inverse(np.maximum(linear, 0))
    splats.colors[:], splats.harmonics[:] = fitted[:, 0], fitted[:, 1:]


def write(path: Path, splats: Splats, policy: OutputPolicy, options: Options) -> None:
    """Writes one primitive in one buffer, in sRGB and with no node transform, which every reader takes."""
    if not splats.count:
        raise InputError(f"{path}: there are no splats to write, and a GLB needs at least one")
    names = [_POSITION, _COLOR, _ROTATION, _SCALE, _OPACITY, _DC, *_SH_REST[: splats.harmonics.shape[1]]]
    arrays = {
        name: np.empty((splats.count, _WIDTHS.get(name, (3,))[-1]), "u1" if name == _COLOR else "<f4")
        for name in names
    }
    size = sum(array.nbytes for array in arrays.values())
    if size > MAX_GLB_BYTES:
        raise InputError(f"{path}: would take {size:,} bytes, and a GLB holds 4 GiB; write a .sog or a .ply")
    for_each_block(splats.count, lambda block: _encode(splats.select(block), arrays, block))
    document = _describe(arrays, policy.mark or "renderkit")
    if splats.antialiased or splats.blur != DEFAULT_BLUR:
        document["extras"] = {"antialiased": splats.antialiased, "blur": splats.blur}
    text = json.dumps(document, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 4)
    with atomic_write(path, policy) as temporary, temporary.open("wb") as file:
        file.write(GLB_HEADER.pack(GLB_MAGIC, 2, GLB_HEADER.size + 2 * GLB_CHUNK.size + len(text) + size))
        file.write(GLB_CHUNK.pack(len(text), JSON_CHUNK) + text + GLB_CHUNK.pack(size, BIN_CHUNK))
        file.writelines(array.data for array in arrays.values())


def _encode(part: Splats, arrays: dict[str, NDArray[Any]], block: slice) -> None:
    """Fills a block of each attribute's rows."""
    arrays[_POSITION][block] = part.means * _FLIP.means
    linear = SRGB_CURVE(part.colors.clip(0, 1))  # for viewers that draw points
    arrays[_COLOR][block] = round_to_uint8(255 * np.column_stack([linear, part.opacities]))
    arrays[_ROTATION][block] = np.roll((normalize_quats(part.quats) * _FLIP.quats)[:, ::-1], -1, 1)
    arrays[_SCALE][block] = part.scales
    arrays[_OPACITY][block, 0] = part.opacities
    arrays[_DC][block] = (part.colors - 0.5) / SH_C0
    for index in range(part.harmonics.shape[1]):
        arrays[_SH_REST[index]][block] = part.harmonics[:, index] * _FLIP.sh[3 * index]


def _describe(arrays: dict[str, NDArray[Any]], generator: str) -> dict[str, Any]:
    """The JSON of a GLB whose binary chunk is these attributes, one after another."""
    component_types = {np.dtype(dtype): code for code, dtype in COMPONENT_TYPES.items()}
    types = {width: name for name, width in TYPE_WIDTHS.items()}
    views, accessors, offset = [], list[dict[str, Any]](), 0
    for index, (name, array) in enumerate(arrays.items()):
        views.append({"buffer": 0, "byteOffset": offset, "byteLength": array.nbytes, "target": _ARRAY_BUFFER})
        accessor = {"bufferView": index, "componentType": component_types[array.dtype], "count": len(array)}
        accessors.append({**accessor, "type": types[array.shape[1]]})
        if name == _POSITION:
            accessors[-1] |= {"min": array.min(0).tolist(), "max": array.max(0).tolist()}
        elif name == _COLOR:
            accessors[-1]["normalized"] = True
        offset += array.nbytes
    attributes = {name: index for index, name in enumerate(arrays)}
    primitive = {"attributes": attributes, "mode": _POINTS_MODE, "extensions": {_EXTENSION: _SETTINGS}}
    return {
        "asset": {"version": "2.0", "generator": generator},
        "extensionsUsed": [_EXTENSION],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [primitive]}],
        "buffers": [{"byteLength": offset}],
        "bufferViews": views,
        "accessors": accessors,
    }
