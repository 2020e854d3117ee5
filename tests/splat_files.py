"""SOG and glTF files, built from the formats' specifications without renderkit's writers."""

import base64
import io
import json
import math
import struct
import zipfile

import numpy as np
from PIL import Image

from renderkit.io.splats import sog_decode

KHR = "KHR_gaussian_splatting"
COMPONENT_TYPES = {
    "int8": 5120,
    "uint8": 5121,
    "int16": 5122,
    "uint16": 5123,
    "uint32": 5125,
    "float32": 5126,
}


def webp(pixels):
    Image.fromarray(np.uint8(pixels)).save(file := io.BytesIO(), "WEBP", lossless=True, exact=True, method=0)
    return file.getvalue()


def sog_parts(version=2, bands=1):
    """The meta.json, as a dict, and the images of one splat. Its label is 65, and padding follows."""
    per_entry = bands * (bands + 2)
    palette = np.zeros((128, per_entry, 3))
    palette[65] = np.arange(3 * per_entry).reshape(-1, 3)
    pixels = {
        "means_l": (0, 255, 0, 255),
        "means_u": (0, 255, 128, 255),
        "scales": (0, 51, 255, 255),
        "quats": (128, 128 + 127, 128, 255) if version == 3 else (255, 0, 127, 254),
        "sh0": (255, 0, 51, 102),
        "labels": (65, 0, 0, 255),
    }
    images = {f"{name}.webp": webp([[pixel, (9, 9, 9, 9)]]) for name, pixel in pixels.items()}
    images["palette.webp"] = webp(palette.reshape(2, -1, 3))
    meta = {
        "means": {"mins": [-1, 0, 0], "maxs": [0, 2, 1], "files": ["means_l.webp", "means_u.webp"]},
        "scales": {"files": ["scales.webp"]},
        "quats": {"files": ["quats.webp"]},
        "sh0": {"files": ["sh0.webp"]},
        "shN": {"files": ["palette.webp", "labels.webp"]},
    }
    if version == 1:
        meta["means"]["shape"] = [1, 3]
        meta["scales"] |= {"mins": [-5] * 3, "maxs": [0] * 3}
        meta["sh0"] |= {"mins": [-1, -1, -1, -2], "maxs": [4, 4, 4, 3]}
        meta["shN"] |= {"mins": 0, "maxs": 2.55}
        return meta, images
    for key, ends in {"scales": (-5, 0), "sh0": (-1, 4), "shN": (0, 2.55)}.items():
        meta[key]["codebook"] = np.linspace(*ends, 256).round(6).tolist()
    meta["shN"] |= {"count": 66, "bands": bands}
    return {"version": version, "count": 1, **meta}, images


def sog_files(meta, images):
    return {"meta.json": json.dumps(meta).encode(), **images}


def zip_bytes(files, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return file.getvalue()


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def lod_meta(*leaves, filenames=("a/meta.json",), **keys):
    """A lod-meta.json, as a dict. A leaf maps each level to its file, offset and count."""
    children = [
        {
            "lods": {
                str(level): dict(zip(("file", "offset", "count"), run, strict=True))
                for level, run in leaf.items()
            }
        }
        for leaf in leaves
    ]
    return {"lodLevels": 2, "filenames": list(filenames), "tree": {"children": children}, **keys}


def attributes(count=1, degree=0):
    """Splats at (1, 2, 3) in glTF's axes, rotated about x. SH coefficient k is 0.01 k in red."""
    values = {
        "POSITION": [1, 2, 3],
        f"{KHR}:ROTATION": [0.6, 0, 0, 0.8],
        f"{KHR}:SCALE": [0.2, 0.4, 1],
        f"{KHR}:OPACITY": [0.4],
        f"{KHR}:SH_DEGREE_0_COEF_0": [1, 0, -1],
    }
    for k in range(1, (degree + 1) ** 2):
        band = math.isqrt(k)
        values[f"{KHR}:SH_DEGREE_{band}_COEF_{k - band * band}"] = [0.01 * k, 0.02, -0.03]
    return {name: np.tile(np.float32(row), (count, 1)) for name, row in values.items()}


def gltf_parts(*primitives, nodes=({"mesh": 0},), roots=(0,), **settings):
    """The JSON, as a dict, and the buffer of a mesh. A primitive's attributes are interleaved in one view."""
    views, accessors, described, data = [], [], [], b""
    for arrays in primitives or [attributes()]:
        columns, indices, offset = [], {}, 0
        for name, array in arrays.items():
            indices[name], width = len(accessors), array.shape[1]
            accessors.append(
                {
                    "bufferView": len(views),
                    "byteOffset": offset,
                    "componentType": COMPONENT_TYPES[array.dtype.name],
                    "normalized": array.dtype.kind != "f",
                    "count": len(array),
                    "type": f"VEC{width}" if width > 1 else "SCALAR",
                }
            )
            raw = np.ascontiguousarray(array).view(np.uint8)
            columns.append(np.pad(raw, [(0, 0), (0, -raw.shape[1] % 4)]))
            offset += columns[-1].shape[1]
        rows = np.hstack(columns).tobytes()
        views.append({"buffer": 0, "byteOffset": len(data), "byteLength": len(rows), "byteStride": offset})
        extension = {"kernel": "ellipse", "colorSpace": "srgb_rec709_display", **settings}
        described.append({"mode": 0, "attributes": indices, "extensions": {KHR: extension}})
        data += rows
    document = {
        "asset": {"version": "2.0"},
        "extensionsUsed": [KHR],
        "scenes": [{"nodes": list(roots)}],
        "nodes": list(nodes),
        "meshes": [{"primitives": described}],
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{"byteLength": len(data)}],
    }
    return document, data


def glb_bytes(document, data):
    text = json.dumps(document).encode()
    text += b" " * (-len(text) % 4)
    chunks = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(data), b"BIN\0") + data
    return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks


def gltf_bytes(document, data, uri=None):
    """A .gltf whose buffer is at `uri`, or else embedded."""
    uri = uri or f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
    return json.dumps(document | {"buffers": [{"byteLength": len(data), "uri": uri}]}).encode()


def elaborate_gltf_parts():
    """Two primitives with integer and sparse attributes, under nested nodes with each kind of transform."""
    small = attributes(2) | {f"{KHR}:OPACITY": np.uint8([[1], [0]])}
    nodes = [
        {"children": [1], "mesh": 0, "rotation": [0, 0.6, 0, 0.8], "scale": [1, -2, 3]},
        {"mesh": 0, "matrix": np.eye(4).ravel().tolist()},
    ]
    document, data = gltf_parts(attributes(2, 1), small, nodes=nodes)
    indices = {"bufferView": 1, "byteOffset": 40, "componentType": 5121}
    document["accessors"][0]["sparse"] = {"count": 1, "indices": indices, "values": {"bufferView": 1}}
    return document, data


def decode_sog(files):
    """Decodes a SOG from its files by name."""
    return sog_decode.decode(lambda name, _: files[name], "SOG", "meta.json")
