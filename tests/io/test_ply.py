import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from renderkit.errors import InputError
from renderkit.io.ply import open_ply, write_ply

ENCODINGS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
TYPES = {"char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I", "float": "f"}
TYPES |= {"int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I", "float32": "f"}
TYPES |= {"double": "d", "float64": "d", "int64": "q", "uint64": "Q", "float16": "e"}

FACES = (
    "element face 2\nproperty list uchar int corners\nproperty short group\n",
    [("B3ih", 3, 0, 1, 2, -7), ("B4ih", 4, 3, 2, 1, 0, 8)],
)
VERTICES = (
    "element vertex 2\nproperty double z\nproperty list ushort float uv\n"
    "property uchar red\nproperty float x\n",
    [("dH2fBf", 0.1, 2, 0.5, 0.5, 200, -1.5), ("dHBf", -2e9, 0, 7, 3.25)],
)
VERTEX_VALUES = [(0.1, 200, -1.5), (-2e9, 7, 3.25)]
TEXT = "ply\nformat ascii 1.0\nelement vertex 2\nproperty float x\nproperty uchar red\nend_header\n"


def ply_bytes(encoding, *elements, newline="\n"):
    """An element is its header lines and its rows; a row is a `struct` format and its values."""
    text = f"ply\nformat {encoding} 1.0\ncomment before end_header, café\nobj_info none\n"
    text += "".join(lines for lines, _ in elements) + "end_header\n"
    rows = [row for _, rows in elements for row in rows]
    if encoding == "ascii":
        text += "".join(" ".join(map(str, values)) + "\n" for _, *values in rows)
        rows = []
    body = b"".join(struct.pack(ENCODINGS[encoding] + layout, *values) for layout, *values in rows)
    return text.replace("\n", newline).encode() + body


def read(folder, data, element="vertex"):
    path = folder / "a.ply"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return open_ply(path).read(element)[element].copy()


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_type_name_reads(tmp_path, encoding):
    lines = "element vertex 1\n" + "".join(f"property {name} a_{name}\n" for name in TYPES)
    values = tuple(-100 if code.islower() else 200 for code in TYPES.values())
    rows = read(tmp_path, ply_bytes(encoding, (lines, [("".join(TYPES.values()), *values)])))
    assert rows.tolist() == [values]
    assert [rows.dtype[f"a_{name}"].newbyteorder("=") for name in TYPES] == list(
        map(np.dtype, TYPES.values())
    )


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("elements", [(FACES, VERTICES), (VERTICES, FACES)])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_lists_other_elements_and_trailing_bytes_are_skipped(tmp_path, encoding, elements, newline):
    data = ply_bytes(encoding, ("element nothing 3\n", []), *elements, newline=newline) + b"spare\xff"
    assert read(tmp_path, data).dtype.names == ("z", "red", "x")
    assert read(tmp_path, data).tolist() == VERTEX_VALUES
    assert read(tmp_path, data, "face").tolist() == [(-7,), (8,)]


def test_ascii_allows_any_whitespace_and_number_format(tmp_path):
    rows = read(tmp_path, "\ufeff" + TEXT.replace("\n", " \n") + "\n  +1.5E1\t117.0 \n\n-inf 0")
    assert rows.tolist() == [(15, 117), (-np.inf, 0)]


def test_a_long_text_keeps_its_order_and_its_line_numbers(tmp_path):
    text = TEXT.replace("vertex 2", "vertex 9000") + "".join(f"{row} 1\n" for row in range(8999))
    assert read(tmp_path, text + "8999 1\n")["x"].tolist() == list(range(9000))
    with pytest.raises(InputError, match=r"a\.ply:9006: "):
        read(tmp_path, text + "oops 1\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a PLY file.* is empty"),
        ("version https://git-lfs.github.com/spec/v1\n", "is not a PLY file.*git-lfs"),
        (TEXT[:40], "has no 'end_header' line"),
        (TEXT.replace("element", "comment " + "x" * 2**20 + "\nelement"), "header is over 1 MiB"),
        ("ply\nend_header\n", "has no 'format' line"),
        (TEXT.replace("ascii", "text"), ":2: unknown format 'text'"),
        (TEXT.replace("float", "flaot"), ":4: unknown type 'flaot'; did you mean 'float'"),
        (TEXT.replace("vertex 2", "vertex -2"), ":3: this header line is wrong"),
        (TEXT.replace("element vertex 2\n", ""), ":3: this header line is wrong or out of place"),
        (TEXT.replace("red", "x"), ":5: 'x' is declared twice"),
        (TEXT.replace("vertex", "point"), "has no element 'vertex'; its elements are: point"),
        (TEXT.replace("vertex 2", "vertex 100000001"), "the limit is 100,000,000"),
        (TEXT + "1.5 2\n", "is truncated"),
        (TEXT + "1 2\n3\n", ":8: has 1 values, and a 'vertex' row has 2"),
        (TEXT + "1 2 3\n4 5 6\n", ":7: has 3 values"),
        (TEXT + "1 2\n\n1,5 2\n", ":9: expected numbers.*'1,5'"),
        (TEXT + "1 2\n1 256\n", ":8: red is 256, which is no uchar"),
        (TEXT.replace("uchar", "list uchar int") + "1 0\n1 x\n", ":8: .*length for red"),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_file_is_reported(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("claim", [("vertex 2", "vertex 99999999"), ("face 2", "face " + "9" * 19)])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_counts_are_checked_against_the_file_size(tmp_path, encoding, claim):
    with pytest.raises(InputError, match="is truncated"):
        read(tmp_path, ply_bytes(encoding, FACES, VERTICES).replace(*map(str.encode, claim)))


@pytest.mark.parametrize("encoding", ["binary_little_endian", "binary_big_endian"])
def test_every_truncation_is_detected(tmp_path, encoding):
    data = ply_bytes(encoding, FACES, VERTICES)
    for length in range(len("ply"), len(data)):
        with pytest.raises(InputError, match="truncated"):
            read(tmp_path, data[:length])


@given(data=st.data(), types=st.lists(st.sampled_from(["i1", "u1", ">i2", "<u4", ">f4", "<f8"]), min_size=1))
def test_write_and_read_round_trip(tmp_path, data, types):
    dtype = np.dtype([(f"p{index}", kind) for index, kind in enumerate(types)], align=True)
    elements = {name: data.draw(arrays(dtype, st.integers(0, 4)))[::-1] for name in ("first", "second")}
    write_ply(tmp_path / "a.ply", elements)
    for name, rows in open_ply(tmp_path / "a.ply").read("second", "first").items():
        assert rows.dtype.names == dtype.names
        for column in dtype.names:
            np.testing.assert_array_equal(rows[column], elements[name][column])


SHELF = 50, (-6.524, -1.158, -1.158), (6.963, 1.158, 1.158), None
FUZE = 502, (-0.0364, -0.0367, 0.0040), (0.0362, 0.0368, 0.2191), (192, 192, 192)
CLOUDS = {
    "bottle_points3D": (6885, (-34.346, -12.591, -0.834), (85.677, 35.237, 64.081), (103.78, 95.42, 92.03)),
    "livingroom_double": (3053, (-1.436, -1.094, 0.797), (0.850, 0.353, 2.840), (204.05, 187.85, 178.90)),
    "fuze": FUZE,
    "fuze_ascii": FUZE,
    "platonic_shelf_big_endian": SHELF,
    "platonic_shelf_ascii": SHELF,
}


@pytest.mark.parametrize("name", CLOUDS)
def test_real_clouds_and_meshes(shared, name):
    count, lowest, highest, color = CLOUDS[name]
    rows = open_ply(shared / f"data/clouds/{name}.ply").read("vertex")["vertex"]
    assert len(rows) == count
    assert [rows[axis].min() for axis in "xyz"] == pytest.approx(lowest, abs=6e-4)
    assert [rows[axis].max() for axis in "xyz"] == pytest.approx(highest, abs=6e-4)
    if color:
        assert [rows[channel].mean() for channel in ("red", "green", "blue")] == pytest.approx(
            color, abs=6e-3
        )
