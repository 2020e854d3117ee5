"""Input that is past a limit, or that claims more than it holds, is refused under a cap on memory."""

import gzip
import json
import os
import struct
import subprocess
import sys
import zipfile
import zlib

import pytest

from renderkit.io.splats.spz import zstd
from renderkit.limits import MAX_COUNT
from tests import splat_files
from tests.damage import npy_bytes, safetensors_bytes
from tests.io.test_splats import COLUMNS

CAP = 2**30
TOO_MANY = MAX_COUNT + 1
HUGE = 2**33

PROGRAM = f"""
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, ({CAP}, {CAP}))
from renderkit.cli import main
outcomes = {{}}
for name in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        outcomes[name] = main(["info", name]), stderr.getvalue()
print(json.dumps(outcomes))
"""


def ply(encoding, count, columns="xyz"):
    properties = "".join(f"property float {name}\n" for name in columns)
    return f"ply\nformat {encoding} 1.0\nelement vertex {count}\n{properties}end_header\n"


def compressed_ply(count):
    packed = "".join(f"property uint packed_{name}\n" for name in ("position", "rotation", "scale", "color"))
    return (
        f"ply\nformat binary_little_endian 1.0\nelement chunk 0\nelement vertex {count}\n{packed}end_header\n"
    )


def spz(version, count, degree=0):
    return struct.pack("<4sIIBBB", b"NGSP", version, count, degree, 12, 0)


def zstd_spz(count):
    frame = zstd.compress(bytes(2**16))
    table = b"".join(struct.pack("<QQ", len(frame), count * width) for width in (9, 1, 3, 3, 4))
    return spz(4, count) + struct.pack("<BI12x", 5, 32) + table + frame * 5


def sog(count, side=0, **replaced):
    """A SOG of this count. With a `side`, its images are squares of one colour."""
    meta, images = splat_files.sog_parts()
    if side:
        images |= dict.fromkeys(images.keys() - {"palette.webp"}, plain_webp(side))
    files = splat_files.sog_files(meta | {"count": count}, images)
    return splat_files.zip_bytes(files | replaced, zipfile.ZIP_DEFLATED)


def plain_webp(side):
    """A WebP of one colour takes no bits for its pixels, so only its header needs to change."""
    data = bytearray(splat_files.webp([[(0, 0, 0)]]))
    data[21:25] = struct.pack("<I", side - 1 | side - 1 << 14)
    return bytes(data)


def zip_bomb():
    """A SOG whose first entry, meta.json, claims to unpack to 3 GiB."""
    data = bytearray(sog(1))
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 24, 3 * 2**30)
    return bytes(data)


def glb(count=1, instances=1, claimed=None, **keys):
    nodes = [{"mesh": 0}] * instances
    document, data = splat_files.gltf_parts(
        splat_files.attributes(count), nodes=nodes, roots=range(instances)
    )
    for accessor in document["accessors"]:
        accessor["count"] = claimed or count
    return splat_files.glb_bytes(document | keys, data)


def pcd(points, encoding, more=""):
    return f"FIELDS x y z\n{more}POINTS {points}\nDATA {encoding}\n".encode()


def npy(shape):
    return npy_bytes([[[True]]])[:-1].replace(b"(1, 1, 1), }".ljust(40), f"{shape}, }}".encode().ljust(40))


def png(width, height):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(b"\0")) + chunk(b"IEND")


def tiff(side, channels):
    tags = {256: side, 257: side, 258: 8, 259: 8, 262: 2, 273: 8, 277: channels, 279: 1}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


def model(scene="{}", rows=0):
    means = {"dtype": "U8", "shape": [rows], "data_offsets": [0, rows]}
    header = f'{{"kind": "model", "version": 1, "scene": {{"objects": {{"a": {scene}}}}}}}'
    return safetensors_bytes({"__metadata__": {"renderkit": header}, "objects.a.means": means})


def doubling(first, again):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {again.replace('*', f'*a{n}')}\n" for n in range(30)
    )


def scene(block, kind="gaussians2d"):
    return f"objects: {{a: {{type: {kind}, {block}}}}}"


def count(number):
    return struct.pack("<Q", number)


BINARY = "binary_little_endian"
COUNTED, TRUNCATED = "the limit is 100,000,000", "truncated"
VALUES, NESTED = "over 2,000,000 values", "nested more than 32"
LINE = "a line has fewer than 67,108,864 characters"

# By name: what the file begins with, how many zeros follow, and what the message says.
CASES = {
    "many.ply": (ply(BINARY, TOO_MANY), 12 * TOO_MANY, COUNTED),
    "lying.ply": (ply(BINARY, MAX_COUNT, COLUMNS), 56, TRUNCATED),
    "lying_text.ply": (ply("ascii", MAX_COUNT) + "1 2 3\n", 0, TRUNCATED),
    "header.ply": ("ply\ncomment ", HUGE, "its header is over 1 MiB"),
    "line.ply": (ply("ascii", 1), HUGE, LINE),
    "many.compressed.ply": (compressed_ply(TOO_MANY), 16 * TOO_MANY, COUNTED),
    "lying.compressed.ply": (compressed_ply(MAX_COUNT), 16, TRUNCATED),
    "many.splat": (b"", 32 * TOO_MANY, COUNTED),
    "many.spz": (gzip.compress(spz(3, TOO_MANY) + b"\0"), 0, COUNTED),
    "unpacked.spz": (gzip.compress(spz(3, MAX_COUNT, 3) + bytes(2**20)), 0, "the limit for SPZ is 2 GiB"),
    "lying.spz": (gzip.compress(spz(3, MAX_COUNT) + bytes(2**20)), 0, TRUNCATED),
    "lying_plain.spz": (spz(3, MAX_COUNT), 2**22, TRUNCATED),
    "lying_zstd.spz": (zstd_spz(MAX_COUNT), 0, TRUNCATED),
    "many.sog": (sog(TOO_MANY), 0, COUNTED),
    "lying.sog": (sog(MAX_COUNT), 0, "calls for 100,000,000 to"),
    "plain.sog": (sog(3000**2, 3000), 0, "the limit is 4 a byte"),
    "padded.sog": (sog(1, 3000), 0, "calls for 1 to 65,540 pixels"),
    "palette.sog": (sog(1, **{"palette.webp": plain_webp(3000)}), 0, "calls for 0 to 851,968 pixels"),
    "image.sog": (sog(1, **{"quats.webp": bytes(2**20)}), 0, "the limit is 327,700"),
    "unpacked.sog": (zip_bomb(), 0, "the limit is 67,108,864"),
    "loose/meta.json": ('{"means": {"files": [', HUGE, "the limit is 67,108,864"),
    "streamed/lod-meta.json": ('{"filenames": [' + "0," * 4_000_000, 0, "over 4,000,000 values"),
    "many.glb": (glb(claimed=TOO_MANY), 0, COUNTED),
    "lying.glb": (glb(claimed=MAX_COUNT), 0, TRUNCATED),
    "instanced.glb": (glb(5000, 5000), 0, "the limit is 4 a byte"),
    "instances.glb": (glb(1, 10_001), 0, "the limit is 10,000"),
    "nodes.glb": (glb(nodes=[{}] * 100_001), 0, "the limit is 100,000"),
    "doubling.glb": (glb(nodes=[*({"children": [n, n]} for n in range(1, 60)), {}]), 0, "has two parents"),
    "long.gltf": ("{", HUGE, "the limit is 1,073,741,824"),
    "nested.gltf": ("[" * 100_000, 0, "is not valid JSON"),
    "many.pcd": (pcd(TOO_MANY, "binary"), 12 * TOO_MANY, COUNTED),
    "lying.pcd": (pcd(MAX_COUNT, "binary"), 12, TRUNCATED),
    "lying_text.pcd": (pcd(MAX_COUNT, "ascii") + b"1 2 3\n", 0, TRUNCATED),
    "unpacked.pcd": (
        pcd(MAX_COUNT, "binary_compressed") + struct.pack("<II", 9, 12 * MAX_COUNT),
        9,
        "do not unpack",
    ),
    "point.pcd": (pcd(1, "binary", f"COUNT 1 1 {HUGE}\n"), 0, "the limit is 65,536"),
    "header.pcd": ("FIELDS x y z\n", HUGE, "has no DATA line"),
    "line.xyz": ("1 2 3\n" + "4 " * 2**18, HUGE, "a line has fewer than 65,536 characters"),
    "lying.pts": (f"{HUGE}\n1 2 3\n", 0, TRUNCATED),
    "many.npy": (npy((1024, 1024, 513)), 2**20 * 513, "the limit is 536,870,912"),
    "lying.npy": (npy((800, 800, 800)), 1, "is not a whole .npy"),
    "overflowing.npy": (npy((2**32, 2**32, 1)), 1, "is not a whole .npy"),
    "side.png": (png(65_536, 1), 0, "65,535 pixels a side"),
    "pixels.png": (png(60_000, 60_000), 2**24, "268,435,456 in all"),
    "channels.tif": (tiff(8192, 40), 2**24, "2,147,483,648 values in all"),
    "views/images.bin": (count(100_001), 2**23, "the limit is 100,000"),
    "lying_views/images.bin": (count(2**63), 99, TRUNCATED),
    "cameras/cameras.bin": (count(100_001), 2**23, "the limit is 100,000"),
    "views_text/images.txt": ("1 1 0 0 0 0 0 0 1 a.png\n" * 100_001, 0, "the limit is 100,000"),
    "line_text/images.txt": (b"", HUGE, LINE),
    "points/points3D.bin": (count(TOO_MANY), 51 * TOO_MANY, COUNTED),
    "lying_points/points3D.bin": (count(MAX_COUNT), 51, TRUNCATED),
    "long/transforms.json": ("{", HUGE, "at most 256 MiB"),
    "views_json/transforms.json": (json.dumps({"frames": [{}] * 100_001}), 0, "the limit is 100,000"),
    "values/transforms.json": ("[" + "{}," * 5_000_000, 0, "over 10,000,000 values"),
    "nested/transforms.json": ("[" * 100_000, 0, "nested too deeply"),
    "long.yaml": ("#" * 99, HUGE, "at most 16 MiB"),
    "nested.yaml": ("- " * 100_000, 0, NESTED),
    "nested_aliases.yaml": (doubling("[[[[1]]]]", "[*]"), 0, NESTED),
    "aliases.yaml": (doubling("[1]", "[*, *]"), 0, VALUES),
    "merges.yaml": (doubling("{a: 1}", "{<<: [*, *, *, *]}"), 0, VALUES),
    "texts.yaml": (scene(f"colors: [&a {'a' * 2**20}{', *a' * 9999}]"), 0, VALUES),
    "keys.yaml": (scene(f"colors: [&a {{? {'a' * 2**20}}}{', *a' * 9999}]"), 0, VALUES),
    "faults.yaml": (scene(f"table: [&a [{'a, ' * 999}]{', *a' * 99}]", "hashgrid"), 0, "and many more"),
    "documents.yaml": ("&a {a: 1}\n" + "--- {<<: *a}\n" * 99_999, 0, "a second document"),
    "directives.yaml": ("".join(f"%TAG !{n}! a\n" for n in range(99_999)), 0, "takes no %TAG"),
    "size.yaml": ("image: {size: 60000x60000}\nobjects: {}", 0, "268,435,456 in all"),
    "count.yaml": (scene(f"random: {{count: {TOO_MANY}}}"), 0, "less than or equal to 100000000"),
    "boxes.yaml": (scene("random: {count: 5M}", "mvp"), 0, "at most 4,000,000"),
    "steps.yaml": ("fit: {steps: 1001M}\nobjects: {}", 0, "less than or equal to 1000000000"),
    "many.safetensors": (model(rows=2**28 + 1), 2**28 + 1, "the limit is 268,435,456"),
    "lying.safetensors": (model(rows=MAX_COUNT), 8, "is not a whole safetensors"),
    "header.safetensors": (count(2**26) + b"{", 2**26, "at most 16 MiB"),
    "values.safetensors": (model("[" + "[]," * 10**6 + "1]"), 0, VALUES),
    "nested.safetensors": (model("[" * 500 + "]" * 500), 0, NESTED),
    "deeper.safetensors": (model("[" * 100_000), 0, "is not a whole safetensors"),
}


def write_case(folder, name):
    """Writes a case as a sparse file, and returns its name for the command line."""
    start, zeros, _ = CASES[name]
    (path := folder / name).parent.mkdir(exist_ok=True)
    path.write_bytes(start.encode() if isinstance(start, str) else start)
    os.truncate(path, path.stat().st_size + zeros)
    if path.suffix in (".bin", ".txt"):
        rest = {"cameras": "1 PINHOLE 1 1 1 1 0 0", "images": "1 1 0 0 0 0 0 0 1 a.png"}
        for other in rest.keys() - {path.stem}:
            path.with_name(f"{other}.txt").write_text(rest[other])
        path.with_name("a.png").touch()
    return name.partition("/")[0]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("limits")
    names = [write_case(folder, name) for name in CASES]
    # Each of OpenBLAS's threads would reserve memory.
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath), "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, *names], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not hold a process to the cap")
@pytest.mark.parametrize("name", CASES)
def test_it_is_refused_by_name(outcomes, name):
    code, stderr = outcomes[name.partition("/")[0]]
    assert code == 2 and stderr.startswith(f"error: {name}") and CASES[name][2] in stderr, stderr
    assert len(stderr) < 10_000
