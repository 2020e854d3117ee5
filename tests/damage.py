"""Small whole files of every format that renderkit parses, and ways to damage them."""

import functools
import gzip
import io
import json
import math
import operator
import re
import struct
import zipfile

import numpy as np
from PIL import Image

from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.formats import WRITABLE_SUFFIXES
from renderkit.io.images.writer import write_image
from tests import splat_files
from tests.capture_files import look_at, write_colmap_binary, write_colmap_text, write_transforms
from tests.io import test_clouds as clouds
from tests.io import test_splats as splats

NUMBERS = [0, -1, 1, 2, 0.5, 255, 2**16, 2**31, 2**32, 2**63, 10**30, 1e-9, 1e-38, 1e-45, 1e-320, 1e9, 1e11]
NUMBERS += [1e18, -1e18, 1e19, 3e38, -3e38, 1e39, 1e200, 1.7e308, -1.7e308, math.inf, -math.inf, math.nan]
WORDS = ["", " ", "\0", "\ud800", "a" * 300, "/", "..", "~nobody/a", "*", "²", "9" * 5000]
VALUES = [*NUMBERS, *WORDS, None, True, [], {}, [[]], [None], {"a": {}}, [[1], [1, 2]], 10**400]

_JUNK = [bytes([byte]) for byte in b"\0\xff\x80 \t\n\r\x0c,;\"'#-.e:[]{}&*"]
_JUNK += [b"\xff" * 8, b"\xc2\xa0", "²".encode(), b"9" * 5000, b"[" * 2000, b"null", b"/../"]
_SIGNALLING_NANS = [b"\x01\0\x80\x7f", b"\x01\0\0\0\0\0\xf0\x7f"]
_NUMBER = re.compile(rb"-?\d[\d.]*(?:e-?\d+)?")
_WORD = re.compile(rb"[\w.]+")
_LINE = re.compile(rb".*\n")


def corrupt(whole, random):
    """Corrupts bytes in one to three ways. gzip is mostly recompressed, or its checksum would catch them."""
    if whole.startswith(b"\x1f\x8b") and random.random() < 0.8:
        return gzip.compress(corrupt(gzip.decompress(whole), random), mtime=0)
    data = whole
    for _ in range(random.choice([1, 1, 2, 3])):
        start, suffix, new = _random_corruption(data, random)
        data = data[:start] + new + data[suffix:]
    return data


def _random_corruption(data, random):
    """A random corruption: a range of bytes, and its replacement."""

    def span(pattern):
        return random.choice([match.span() for match in pattern.finditer(data)] or [(0, 0)])

    at, number = random.randint(0, len(data)), random.choice(NUMBERS)
    match random.choice(["cut", "bit", "junk", "number", "number", "binary", "binary", "word", "line"]):
        case "cut":
            return at, len(data), b""
        case "bit":
            return at, at + 1, bytes(byte ^ 1 << random.randrange(8) for byte in data[at : at + 1])
        case "junk":
            junk = random.choice(_JUNK)
            return at, at + random.choice([0, len(junk)]), junk
        case "number":
            return *span(_NUMBER), str(number).encode()
        case "binary":
            with np.errstate(all="ignore"):
                new = np.array(float(number)).astype(random.choice(["<f4", "<f8", "<u4", "<i8"])).tobytes()
            new = random.choice(_SIGNALLING_NANS) if random.random() < 0.1 else new
            at = len(data) - (len(data) - at) // 4 * 4 if random.random() < 0.5 else at
            return at, at + len(new), new
        case kind:
            pattern = _WORD if kind == "word" else _LINE
            return *span(pattern), data[slice(*span(pattern))] * random.randrange(3)


def key_paths(data, keys=()):
    """The keys of every value in nested lists and dicts."""
    inner = data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ()
    return [path for key, value in inner for path in [(*keys, key), *key_paths(value, (*keys, key))]]


def value_at(data, keys):
    return functools.reduce(operator.getitem, keys, data)


def replace_at(data, keys, value):
    data = json.loads(json.dumps(data))
    value_at(data, keys[:-1])[keys[-1]] = value
    return data


def replace_random_values(data, values, random):
    """A copy of nested data with one to three of its values, at any depth, replaced by some of `values`."""
    for _ in range(random.choice([1, 1, 2, 3])):
        data = replace_at(data, random.choice(key_paths(data)), random.choice(values))
    return data


def corrupt_json(data, random):
    """Nested data as JSON, with some of its values replaced or else with its text corrupted."""
    if random.random() < 0.7:
        return json.dumps(replace_random_values(data, VALUES, random)).encode()
    return corrupt(json.dumps(data).encode(), random)


def npy_bytes(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def safetensors_bytes(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def _text_splats(_):
    properties = "".join(f"property double {name}\n" for name in splats.COLUMNS)
    rows = clouds.format_rows([list(splats.COLUMNS.values()), [0.5] * len(splats.COLUMNS)])
    return f"ply\nformat ascii 1.0\nelement vertex 2\n{properties}end_header\n{rows}".encode()


SPLATS = {
    **{
        f"splats{suffix}": lambda folder, suffix=suffix: splats.small_file_bytes(folder, suffix)
        for suffix in splats.SUFFIXES
    },
    **{f"version{n}.spz": lambda _, n=n: splats.spz_bytes(n) for n in (1, 2, 4)},
    "text_splats.ply": _text_splats,
    **{
        f"version{n}.sog": lambda _, n=n: splat_files.zip_bytes(
            splat_files.sog_files(*splat_files.sog_parts(n)), zipfile.ZIP_DEFLATED
        )
        for n in (1, 3)
    },
    "nodes.glb": lambda _: splat_files.glb_bytes(*splat_files.elaborate_gltf_parts()),
    "nodes.gltf": lambda _: splat_files.gltf_bytes(*splat_files.elaborate_gltf_parts()),
}
CLOUDS = clouds.SAMPLES | {
    "text.ply": lambda _: clouds.vertex_ply("ascii"),
    "text.pcd": lambda _: clouds.pcd_bytes("ascii"),
    "a.xyz": lambda _: clouds.format_rows(clouds.XYZ, clouds.RGB, clouds.NORMALS).encode(),
    "a.tsv": lambda _: b"x\ty\tz\tradius\tnx\tny\tnz\n1,5\t2\t3\t0,5\t0\t0\t1\n4\t5\t7\t1\t0\t1\t0\n",
    "a.pts": lambda _: clouds.DIALECTS["blocks"].encode(),
    "a.csv": lambda _: clouds.DIALECTS["labels"].encode(),
}
VOLUMES = {
    "single.npy": lambda _: npy_bytes(np.linspace(0, 1, 20).reshape(2, 2, 5)),
    "rgba.npy": lambda _: npy_bytes(np.linspace(0, 1, 32, dtype=np.float32).reshape(2, 2, 2, 4)),
}


def _image_bytes(folder, name):
    write_image(folder / name, ImageBuffer(np.linspace(0, 1, 90, dtype=np.float32).reshape(5, 6, 3)))
    return (folder / name).read_bytes()


IMAGES = {f"a{suffix}": functools.partial(_image_bytes, name=f"a{suffix}") for suffix in WRITABLE_SUFFIXES}
FILES = SPLATS | CLOUDS | VOLUMES
"""A function for each file's name, which takes a scratch folder and returns the file's bytes."""

CAPTURES = {"binary": write_colmap_binary, "text": write_colmap_text, "transforms": write_transforms}


def write_capture(folder, kind):
    names, random = ["a.png", "b.jpg", "c.png"], np.random.default_rng(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8)).save(folder / "images" / name)
    viewmats = [look_at(eye) for eye in ([3, 0, 1], [0, 3, 1], [-2, -2, 1])]
    intrinsics = "OPENCV", (16, 12), [15, 16, 8, 6, -0.1, 0.03, 0.004, -0.007]
    return CAPTURES[kind](folder, names, viewmats, *intrinsics, random.normal(0, 0.5, (5, 3)))
