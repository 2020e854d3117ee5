import struct
import subprocess
import sys
from contextlib import nullcontext, suppress
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from renderkit.errors import InputError, MachineError
from renderkit.io.clouds import CLOUD_SUFFIXES, Cloud, is_cloud, read_cloud, warn_not_rendered, write_cloud
from renderkit.io.splats import write_splats
from renderkit.limits import check_count
from tests.io.test_ply import CLOUDS, ENCODINGS, FACES, ply_bytes
from tests.io.test_splats import SUFFIXES, random_splats

pytestmark = pytest.mark.filterwarnings("error")

XYZ = [[665187.522, 5648349.895, 241.5], [-1.25, 0.5, 3.0], [4.0, -5.5, 6.125]]
RGB = [[255, 0, 51], [10, 20, 30], [0, 128, 200]]
NORMALS = [[0.6, 0.8, 0.0], [0.0, 0.0, 1.0], [-0.8, 0.0, 0.6]]
UNIT_RGB = np.divide(RGB, 255).tolist()
UINT16_RGB = np.multiply(RGB, 257).tolist()


def format_rows(*groups, separator=" ", format_value=str):
    rows = [[value for part in parts for value in part] for parts in zip(*groups, strict=True)]
    return "".join(separator.join(map(format_value, row)) + "\n" for row in rows)


def column(*values):
    return [[value] for value in values]


def with_comma(value):
    return str(value).replace(".", ",")


def read(folder, name, data):
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return read_cloud(folder / name)


def assert_cloud_equals(cloud, positions=XYZ, colors=UNIT_RGB, normals=None, radii=None):
    assert cloud.positions.dtype == np.float64
    assert_array_equal(cloud.positions, positions)
    for got, want in ((cloud.colors, colors), (cloud.normals, normals), (cloud.radii, radii)):
        assert (got is None) == (want is None)
        if want is not None:
            assert got.dtype == np.float32 and got.flags.c_contiguous and got.flags.writeable
            assert_allclose(got, want, atol=1e-6)


AGISOFT_TOP = (665187.871, 5648381.899, 245.903)
REAL = {f"{name}.ply": expected for name, expected in CLOUDS.items()} | {
    "points_agisoft.xyz": (100, (665171.375, 5648340.499, 233.514), AGISOFT_TOP, (86.99, 66.46, 56.96)),
    "points_cloudcompare.xyz": (101, (665171.375, 5648298.097, 228.049), AGISOFT_TOP, (87.19, 66.83, 57.27)),
    "point_cloud_sample1.pts": (10, (-9.318, -14.001, -65.561), (4.246, -6.014, -50.215), (80.0, 72.7, 95.7)),
    "bunny.pcd": (397, (-0.0939, 0.0374, -0.0550), (0.0596, 0.1845, 0.0578), None),
    "colored_cloud.pcd": (
        1000,
        (-0.8871, -0.6507, 0.882),
        (0.4888, -0.3755, 1.532),
        (140.63, 139.28, 136.78),
    ),
    "milk_color.pcd": (13704, (-0.1401, -0.2638, 0.714), (0.0138, -0.0117, 0.891), (91.48, 92.70, 94.82)),
    "samp24-utm.pcd": (7492, (513748.125, 5403125.0, 289.92), (513869.969, 5403197.0, 326.31), None),
    "simple.las": (
        1065,
        (635619.85, 848899.7, 406.59),
        (638982.55, 853535.43, 586.38),
        (121.66, 111.34, 126.54),
    ),
    "test1_4.las": (1000, (1694038.446, 1816492.706, 5592.75), (1694539.677, 1816497.976, 5599.07), None),
}


@pytest.mark.parametrize("name", REAL)
def test_real_files(shared, name):
    count, lowest, highest, color = REAL[name]
    path = shared / "data/clouds" / name
    try:
        cloud = read_cloud(path)
    except MachineError:
        pytest.skip("needs the clouds extra")
    assert is_cloud(path)
    assert (cloud.count, cloud.up) == (count, "z" if name.endswith(".las") else "y")
    assert_allclose(cloud.bounds(), [lowest, highest], rtol=0, atol=6e-4)
    assert (cloud.normals is not None) == (name in ("livingroom_double.ply", "colored_cloud.pcd"))
    if color:
        assert_allclose(cloud.colors.mean(0, np.float64) * 255, color, atol=6e-3)
    else:
        assert cloud.colors is None


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_splat_file_is_not_a_cloud(tmp_path, suffix):
    write_splats(tmp_path / f"a{suffix}", random_splats(3, 0))
    for path in (tmp_path / f"a{suffix}", tmp_path / "renamed.ply")[: 1 if suffix == ".splat" else 2]:
        path.write_bytes((tmp_path / f"a{suffix}").read_bytes())
        assert not is_cloud(path)
        with pytest.raises(InputError, match="not a point cloud"):
            read_cloud(path)


@pytest.mark.parametrize(("extra", "cloud"), [("opacity", True), ("scale_0", True), ("f_dc_0 rot_0", False)])
def test_a_ply_with_some_columns_of_splats(tmp_path, extra, cloud):
    lines = "".join(f"property float {name}\n" for name in ["x", "y", "z", *extra.split()])
    (tmp_path / "a.PLY").write_bytes(ply_bytes("ascii", (f"element vertex 0\n{lines}", [])))
    assert is_cloud(tmp_path / "a.PLY") == cloud


@pytest.mark.parametrize("suffix", CLOUD_SUFFIXES)
def test_invalid_input_is_rejected_under_every_suffix(tmp_path, suffix):
    with pytest.raises(InputError, match="no such file"):
        read_cloud(tmp_path / f"gone{suffix}")
    (folder := tmp_path / f"folder{suffix}").mkdir()
    assert not is_cloud(folder)
    with pytest.raises(InputError, match="is a folder"):
        read_cloud(folder)
    with pytest.raises(InputError, match="is empty"):
        read(tmp_path, f"a{suffix}", b"")
    for junk in (np.random.default_rng(0).bytes(5000), bytes(5000), b"<html>Not found</html>"):
        with pytest.raises(InputError, match=r"is not|not a PCD|has no rows"):
            read(tmp_path, f"a{suffix}", junk)


def vertex_ply(encoding, kind="uchar", code="B", names="red green blue", colors=RGB):
    lines = "element vertex 3\nproperty float radius\n"
    lines += "".join(f"property {kind} {name}\n" for name in names.split())
    lines += "".join(f"property double {name}\n" for name in ("x", "y", "z", "nx", "ny", "nz"))
    rows = [(f"f3{code}6d", 0.5, *c, *p, *n) for c, p, n in zip(colors, XYZ, NORMALS, strict=True)]
    return ply_bytes(encoding, FACES, (lines, rows))


@pytest.mark.parametrize(
    "colors",
    [
        ("uchar", "B", "red green blue", RGB),
        ("uchar", "B", "diffuse_red diffuse_green diffuse_blue", RGB),
        ("uchar", "B", "B G R", np.fliplr(RGB).tolist()),
        ("char", "b", "r g b", np.uint8(RGB).view(np.int8).tolist()),
        ("ushort", "H", "red green blue", UINT16_RGB),
        ("ushort", "H", "red green blue", RGB),
        ("float", "f", "red green blue", UNIT_RGB),
        ("float", "f", "red green blue", RGB),
    ],
)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_ply_of_any_kind(tmp_path, encoding, colors):
    assert_cloud_equals(
        read(tmp_path, "a.ply", vertex_ply(encoding, *colors)), normals=NORMALS, radii=[0.5] * 3
    )


def test_dark_uint8_colors_stay_dark_and_floats_may_overshoot(tmp_path):
    cloud = read(tmp_path, "a.ply", vertex_ply("ascii", colors=[[1, 0, 0]] * 3))
    assert_allclose(cloud.colors, [[1 / 255, 0, 0]] * 3)
    with pytest.warns(UserWarning, match=r"clipped the colours of 3 point"):
        cloud = read(tmp_path, "a.ply", vertex_ply("ascii", "float", colors=[[1.02, 0.5, -0.01]] * 3))
    assert cloud.colors.tolist() == [[1, 0.5, 0]] * 3


def test_an_ascii_ply_keeps_its_digits_and_warns_about_uncounted_rows(tmp_path):
    data = vertex_ply("ascii").replace(b"double", b"float")
    assert read(tmp_path, "a.ply", data).positions.tolist() == XYZ
    with pytest.warns(UserWarning, match=r"a\.ply:24: .* not read.* only 2"):
        assert read(tmp_path, "a.ply", data.replace(b"vertex 3", b"vertex 2")).count == 2
    with pytest.raises(InputError, match="needs the columns x, y and z; found 'radius, red"):
        read(tmp_path, "a.ply", data.replace(b"float z", b"float w"))


PLAIN, COMMAS = format_rows(XYZ, RGB), format_rows(XYZ, RGB, separator=",")
FIRST, SECOND, THIRD = PLAIN.splitlines(keepends=True)
DIALECTS = {
    "plain": PLAIN,
    "no last line end": PLAIN.strip(),
    "aligned": format_rows(XYZ, RGB, format_value=lambda value: f"{value:>14}"),
    "tabs and spaces": format_rows(XYZ, RGB, separator="\t \t"),
    "exponents": format_rows(XYZ, RGB, format_value=lambda value: f"{value:+.17E}"),
    "typeset": format_rows(XYZ, RGB, separator="\xa0").replace("-", "\N{MINUS SIGN}"),
    **{f"separated by {s!r}": format_rows(XYZ, RGB, separator=s) for s in (",", ", ", ";", " ; ", "\t", "|")},
    **{
        f"quoted, {s!r}": format_rows(XYZ, RGB, separator=s, format_value='"{}"'.format)
        for s in (",", ", ", " ", ";")
    },
    **{f"decimal commas, {s!r}": format_rows(XYZ, RGB, separator=s, format_value=with_comma) for s in ";\t "},
    "quoted decimal commas": format_rows(
        XYZ, RGB, separator=",", format_value=lambda value: f'"{with_comma(value)}"'
    ),
    "quoted whole": "".join(f'"{line}"\n' for line in PLAIN.splitlines()),
    "trailing commas": COMMAS.replace("\n", ",,\n"),
    "trailing commas after spaces": PLAIN.replace("\n", ",\n"),
    "blank rows": "\n,,,,,\n" + COMMAS.replace("\n", '\n \n,,,,,\n"",""\n'),
    "titles": f"Scan 12 of the café\nExported,2024-05-01\n\n{PLAIN}",
    "comments": f"# 1 2 3\n# x y z in metres\n{FIRST}// 4 5 6\n{SECOND}% seven\n{THIRD}",
    "count": f"3\n{PLAIN}",
    "blocks": f"1\n{FIRST}0\n\n2\n{SECOND}{THIRD}",
    "header": f"X,Y,Z,Red,GREEN,blue\n{COMMAS}",
    "header and count": f"//X,Y,Z,R,G,B\n3\n{COMMAS}",
    "header under a title": f'2024 survey\n\n"x","y","z","r","g","b",\n{COMMAS}',
    "header with units": f"X (m) Y (m) Z [m] R G B\n{PLAIN}",
    "header with units joined on": f"x_m,y_m,Z-ft,R,G,B\n{COMMAS}",
    "header with bare units": f"X mm Y mm Z mm R G B\n{PLAIN}",
    "header after a word": f"Columns: x y z r g b\n{PLAIN}",
    "header over units": f"x,y,z,r,g,b\nm,-,[m],,,\n{COMMAS}",
    **{
        f"header of pandas, {s!r}, {index!r}": s.join([index, *"012345"])
        + "\n"
        + format_rows(column(2, 0, 1), XYZ, RGB, separator=s, format_value=with_comma if s == ";" else str)
        for s in ",; \t|"
        for index in ("", '""', "id")
    },
    "header with a length in other units too": "z_mm,r_m,x,y,z,r,g,b\n"
    + format_rows(column(7, 8, 9), column(7, 8, 9), XYZ, RGB, separator=","),
    "atoms under a header": "3\nelement x y z r g b\n" + format_rows(column("O", "H", "H"), XYZ, RGB),
    "header in a comment": "# columns: r g b x y z\n" + format_rows(RGB, XYZ),
    "header repeated": f"x y z r g b\n{FIRST}x y z r g b\n{SECOND}{THIRD}",
    "header in any order": ",B,G,R,Elevation,Northing,Easting\n"
    + format_rows(column(0, 1, 2), np.fliplr(RGB), np.fliplr(XYZ), separator=","),
    "labels": "x,y,z,label,r,g,b,note\n"
    + format_rows(XYZ, column('"a, b"', "", "#1"), RGB, column("", "two words", ""), separator=","),
    "labels between tabs": "point name\tx\ty\tz\tr\tg\tb\n"
    + format_rows(column("a, b", "", "c"), XYZ, RGB, separator="\t"),
}


@pytest.mark.parametrize("name", DIALECTS)
def test_text_dialects(tmp_path, name):
    for suffix, mark, newline in ((".xyz", "", "\n"), (".CSV", "\ufeff", "\r\n"), (".pts", "", "\r")):
        assert_cloud_equals(read(tmp_path, f"a{suffix}", mark + DIALECTS[name].replace("\n", newline)))


BYTES, AXES = column(7, 90, 200), np.eye(3).tolist()


@pytest.mark.parametrize(
    ("suffix", "groups", "colors", "normals"),
    [
        (".xyz", [], None, None),
        (".xyz", [BYTES], None, None),
        (".xyz", [UNIT_RGB], UNIT_RGB, None),
        (".xyz", [UINT16_RGB], UNIT_RGB, None),
        (".xyz", [[[0, 0, 0]] * 3], [[0, 0, 0]] * 3, None),
        (".xyz", [[[25.5, 51, 255]] * 3], [[0.1, 0.2, 1]] * 3, None),
        (".xyz", [NORMALS], None, NORMALS),
        (".xyz", [np.abs(NORMALS)], None, np.abs(NORMALS)),
        (".xyzn", [AXES], None, AXES),
        (".xyzn", [RGB], None, RGB),
        (".xyzrgb", [AXES], AXES, None),
        (".xyz", [RGB, column(255, 255, 255)], UNIT_RGB, None),
        (".xyz", [UNIT_RGB, column(1, 1, 1)], UNIT_RGB, None),
        (".xyz", [RGB, column(0.5, 0.25, 0.1)], UNIT_RGB, None),
        (".xyz", [column(0.5, 0.25, 0.1), RGB], UNIT_RGB, None),
        (".xyz", [column(-1200, 40, 7), RGB], UNIT_RGB, None),
        (".xyz", [column(1200, 40, 7), RGB], UNIT_RGB, None),
        (".xyz", [column(0, 0, 0), RGB], UNIT_RGB, None),
        (".pts", [BYTES, RGB], UNIT_RGB, None),
        (".xyz", [BYTES, NORMALS], None, NORMALS),
        (".xyz", [RGB, NORMALS], UNIT_RGB, NORMALS),
        (".xyz", [NORMALS, UNIT_RGB], UNIT_RGB, NORMALS),
        (".xyz", [RGB, [[0, 0, 0]] * 3], UNIT_RGB, None),
        (".pts", [BYTES, RGB, NORMALS], UNIT_RGB, NORMALS),
    ],
)
def test_headerless_columns_are_inferred_from_their_values(tmp_path, suffix, groups, colors, normals):
    assert_cloud_equals(read(tmp_path, f"a{suffix}", format_rows(XYZ, *groups)), XYZ, colors, normals)


def test_rows_that_are_not_finite_are_kept(tmp_path):
    cloud = read(tmp_path, "a.csv", "x,y,z,radius\nNaN,nan,nan,1\n1,2,3,0.5\n-inf,1e999,0,2\n")
    assert_cloud_equals(cloud, [[np.nan] * 3, [1, 2, 3], [-np.inf, np.inf, 0]], None, radii=[1, 0.5, 2])
    assert cloud.bounds() == [[1, 2, 3]] * 2


SURVEY = [[5648340.49, 665171.37, 233.51], [5648350.12, 665180.22, 234.1], [5648361.8, 665187.87, 235.9]]


@pytest.mark.parametrize("ids", [(1, 2, 3), (2000, 7, 100), (1.0, 2.0, 3.0), (5, 5, 6)])
@pytest.mark.parametrize("rest", [[], [BYTES], [BYTES, BYTES], [RGB]])
def test_a_first_column_that_may_be_ids_needs_a_header(tmp_path, ids, rest):
    text = format_rows(column(*ids), SURVEY, *rest, separator=",")
    with pytest.raises(InputError, match=r"a\.csv:1: the first column .* may be x or the points' ids"):
        read(tmp_path, "a.csv", text)
    header = ",".join(["id,northing,easting,z", *"uvw"[: sum(len(group[0]) for group in rest)]])
    assert_cloud_equals(read(tmp_path, "a.csv", f"{header}\n{text}"), np.array(SURVEY)[:, [1, 0, 2]], None)


@pytest.mark.parametrize(
    ("name", "text", "positions"),
    [
        ("grid.xyz", "0 0 1.5 7\n0 1 2.5 8\n1 0 3.5 9\n", [[0, 0, 1.5], [0, 1, 2.5], [1, 0, 3.5]]),
        ("intensity.xyz", "1 0.5 0 70\n2 1.5 0 80\n", [[1, 0.5, 0], [2, 1.5, 0]]),
        ("millimetres.xyz", "410 73 9 0.5\n22 950 7 0.25\n", [[410, 73, 9], [22, 950, 7]]),
        ("signed.xyz", "-1 0.5 0 0.5\n2 1.5 0 0.25\n", [[-1, 0.5, 0], [2, 1.5, 0]]),
        ("profile.xyz", "5 0.5 0 0.5\n5 1.5 0 0.25\n", [[5, 0.5, 0], [5, 1.5, 0]]),
        ("colours.xyz", "1 0.5 0 255 0 0\n2 1.5 0 0 9 0\n", [[1, 0.5, 0], [2, 1.5, 0]]),
        ("scan.pts", "1 0.5 0 7\n2 1.5 0 8\n", [[1, 0.5, 0], [2, 1.5, 0]]),
        ("quoted.csv", 'id,x,y,z\n"#1",1,2,3\n# a note, no more\n2,4,5,6\n', [[1, 2, 3], [4, 5, 6]]),
        ("disabled.csv", "x,y,z\n#1,2,3\n4,5,6\n", [[4, 5, 6]]),
    ],
)
def test_what_only_resembles_an_id_is_read(tmp_path, name, text, positions):
    assert read(tmp_path, name, text).positions.tolist() == positions


@pytest.mark.parametrize(
    ("colors", "last"), [([[9, 80, 200], [30, 60, 90], [7, 7, 9]], 2), ([[255, 0, 0]] * 3, 255)]
)
def test_a_constant_class_or_alpha_follows_the_color(tmp_path, colors, last):
    cloud = read(tmp_path, "a.xyz", format_rows(XYZ, colors, [[last]] * 3))
    assert_allclose(cloud.colors, np.divide(colors, 255), atol=1e-6)


@pytest.mark.parametrize(
    ("text", "count", "message"),
    [
        ("a,b,c\n1.5,2,3\n", 1, "'a, b, c' are read as x, y and z"),
        ("x,y,depth\n1.5,2,3\n", 1, "'x, y, depth' are read as x, y and z"),
        ("0,1,2\n3.5,4.5,5.5\n", 1, "is taken to number the columns"),
        ("0 1 2\n3 4 5.5\n", 2, "is taken for a point"),
    ],
)
def test_an_ambiguous_first_row_gives_a_warning(tmp_path, text, count, message):
    with pytest.warns(UserWarning, match=message):
        assert read(tmp_path, "a.csv", text).count == count


def test_a_constant_blue_is_not_taken_for_an_alpha(tmp_path):
    with pytest.raises(InputError, match="the columns may be"):
        read(tmp_path, "a.xyz", format_rows(XYZ, BYTES, [[255, 0, 0], [128, 128, 0], [0, 255, 0]]))


@given(
    values=arrays(float, (4, 3), elements=st.floats(-1e7, 1e7)),
    order=st.permutations(range(4)),
    separator=st.sampled_from(",; \t|"),
    noise=st.lists(
        st.tuples(st.integers(0, 5), st.sampled_from(["", "# a note", "// 1 2", " "])), max_size=3
    ),
    quote=st.sampled_from(["{}", '"{}"']),
    comma=st.booleans(),
)
def test_a_named_table_reads_the_same_however_it_is_saved(
    tmp_path, values, order, separator, noise, quote, comma
):
    comma = comma and (separator != "," or quote != "{}")
    rows = [[f"{value:.17e}".replace(".", "," if comma else ".") for value in row] for row in values]
    table = [[*"xyz", "name"], *([*row, "P1"] for row in rows)]
    lines = [separator.join(quote.format(row[index]) for index in order) for row in table]
    for index, line in noise:
        lines.insert(index, line)
    assert_cloud_equals(read(tmp_path, "a.csv", "\n".join(lines)), values, None)


@pytest.mark.parametrize(
    ("names", "up"),
    [
        ("Point,Northing,Easting,Elev", "z"),
        ("Pt,North,East,Z", "z"),
        ("P,N,E,H", "z"),
        ("id,y,x,altitude_m", "z"),
        ("id,Y Coord,X Coord,Z Coord", "y"),
    ],
)
def test_a_surveyors_header_gives_the_column_order_and_the_up_axis(tmp_path, names, up):
    cloud = read(tmp_path, "a.csv", f"{names}\n7,2,1,3\n")
    assert (cloud.positions.tolist(), cloud.up) == ([[1, 2, 3]], up)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,z\n", "has no rows"),
        ("id,x,y,z\n#1,1,2,3\n#2,4,5,6\n3,7,8,9\n", ":2: '#1,1,2,3' may be a comment, or a point"),
        ("id x y z\n1 1 2 3\n%2 4 5 6\n", ":3: .* may be a comment, or a point"),
        ("id,x,y,z\n#1,1,2,3\n", "has no rows.* are comments"),
        ("lat,lon,alt\ndeg,deg,m\n1.5,2,3\n", ":1: a cloud needs the columns x, y and z; found 'lat, lon"),
        ("y,x,depth\n1.5,2,3\n", ":1: a cloud needs the columns x, y and z; found 'y, x"),
        ("".join(f"{id} 10 20 3\n" for id in range(1, 6)), ":1: the first column .* the points' ids"),
        ("7,5648340.49,665171.37,233\n", ":1: the first column .* the points' ids"),
        ("1 10.5 20 3.5\n2 11.5 21 3\n", ":1: the first column .* the points' ids"),
        ("1 2\n3 4\n", ":1: has 2 value"),
        ("1.5\n1 2 3\n", ":1: has 1 value"),
        ("1 2 3\n\n4 5\n", ":3: has 2 value.*a row has 3"),
        ("1 2 3\n4 5 6 7\n", ":2: has 4 value"),
        ("1 2 3\n4\n", ":2: has 1 value"),
        ("1 2 3\nThe end\n", ":2: has 2 value"),
        ("1.x 2 3\n4 5 6\n", ":1: column 1 is '1.x'"),
        ("1 abc def\n4 5 6\n", ":1: column 2 is 'abc'"),
        ("1,2,3\n4,,6\n", ":2: column 2 is empty"),
        ("1,2,3\n#VALUE!,5,6\n", ":2: column 1 is '#VALUE!'"),
        ("#N/A,#N/A,#N/A\n1,2,3\n", ":1: column 1 is '#N/A'"),
        ("x,y,z\n1,2,3\n########,5,6\n", ":3: column 1 is '########'"),
        ("x,y,z\na,b,c\n1,2,3\n", ":2: column 1 is 'a'"),
        ("P1,1,2,3\nP2,4,5,6\n", ":1: begins with the label 'P1'; name the columns"),
        ("2\nhydrogen\nH 0 0 0\nH 0 0 0.74\n", ":3: begins with the label 'H'; name the columns"),
        ("x,y,z\n1,5,2,5,3,5\n", ":2: has 6 value"),
        ("x,y,z,i\n1,2,3,4\n1,2,3", ":3: has 3 value"),
        ('x,y,z,note\n1,2,3,"open\n4,5,6,b"\n7,8', ":4: has 2 value"),
        ("N\xb0,E,N,H\n1,2,3,4\n", ":1: the columns 'N\xb0' and 'N' may both be y"),
        ("E (sd),E,N,H\n1,2,3,4\n", ":1: the columns .* and 'E' may both be x"),
        ("Pt Northing Easting Hoehe\n1 2 3 4\n", ":1: a cloud needs the columns x, y and z"),
        ("x,y,w,h\n1,2,3,4\n", ":1: a cloud needs the columns x, y and z"),
        ("x,y,z,x\n1,2,3,4\n", ":1: the column 'x' is named twice"),
        ("id,lat,lon,alt\n1,2,3,4\n", ":1: a cloud needs the columns x, y and z; found 'id, lat"),
        ("1,250 2,500 3,750\n", ":1: the comma in '1,250' may mark decimals or thousands"),
        ("1,5;2;3\n1.250;2;3\n", ":2: column 1 is '1.250', but the file's decimal mark is ','"),
        (f"4\n{PLAIN}", ":1: announces 4 points, but 3 follow; the file is truncated"),
        (f"1\n{FIRST}1\n{SECOND}{THIRD}", ":3: announces 1 points, but 2 follow"),
        (f"{10**17}\n{PLAIN}", ":1: announces"),
        (format_rows(XYZ, BYTES, RGB), ":1: .* 'x y z other red green blue' or 'x y z red green blue other'"),
        (format_rows(XYZ, AXES), ":1: .* 'x y z red green blue' or 'x y z nx ny nz'"),
        (format_rows(XYZ, XYZ), ":1: .* neither colours"),
        (format_rows(XYZ, RGB, BYTES, BYTES), ":1: cannot tell what 8 columns"),
        (f"{PLAIN}1 2 3 300 0 0\n", ":4: has a colour value of 300"),
        (f"x y z r g b\n{PLAIN}1 2 3 0 -9 0\n", ":5: has a colour value of -9"),
        (PLAIN.encode("utf-16"), "is not UTF-8 text"),
        ("1 2 3\n" + "1 " * 200_000, ":2: is no row of a cloud"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_malformed_text_is_reported(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "a.xyz", text)


def test_a_long_text_keeps_its_order_its_line_numbers_and_the_limit(tmp_path, monkeypatch):
    rows = "".join(f"{row} 0.5 0.25\n" for row in range(40_000))
    text = f"40000\n{rows}\n40000\n{rows}"
    assert read(tmp_path, "a.pts", text).positions[:, 0].tolist() == [*range(40_000)] * 2
    with pytest.raises(InputError, match=r"a\.pts:80004: column 3"):
        read(tmp_path, "a.pts", text + "1 2 ?\n")
    monkeypatch.setattr("renderkit.io.clouds.text_rows.check_count", partial(check_count, limit=1000))
    with pytest.raises(InputError, match="the limit is 1,000"):
        read(tmp_path, "a.pts", text)


PCD_ENCODINGS = ["ascii", "binary", "binary_compressed"]


def pcd_bytes(encoding, color_type="U", alpha=255):
    fields = [("_", "u1", 3), *((axis, "<f8") for axis in "xyz"), ("rgb", f"<{color_type.lower()}4")]
    rows = np.zeros(3, [*fields, ("histogram", "<i2", 2), *((f"normal_{axis}", "<f4") for axis in "xyz")])
    for index, axis in enumerate("xyz"):
        rows[axis], rows[f"normal_{axis}"] = np.transpose(XYZ)[index], np.transpose(NORMALS)[index]
    rows["rgb"].view("<u4")[:] = np.dot(RGB, [2**16, 2**8, 1]) + alpha * 2**24
    head = (
        f"# .PCD v0.7\nVERSION 0.7\nFIELDS {' '.join(rows.dtype.names)}\nSIZE 1 8 8 8 4 2 4 4 4\n"
        f"TYPE U F F F {color_type} I F F F\nCOUNT 3 1 1 1 1 2 1 1 1\nWIDTH 1\nHEIGHT 3\n"
        f"VIEWPOINT 0 0 0 1 0 0 0\nPOINTS 3\nDATA {encoding}\n"
    ).encode()
    if encoding == "ascii":
        return head + format_rows(*(rows[name].reshape(3, -1) for name in rows.dtype.names)).encode()
    if encoding == "binary":
        return head + rows.tobytes()
    plain = b"".join(rows[name].tobytes() for name in rows.dtype.names)
    packed = pytest.importorskip("lzf").compress(plain, 2 * len(plain))
    return head + struct.pack("<II", len(packed), len(plain)) + packed


@pytest.mark.parametrize(("color_type", "alpha"), [("U", 255), ("I", 255), ("F", 0)])
@pytest.mark.parametrize("encoding", PCD_ENCODINGS)
def test_a_pcd_of_any_kind(tmp_path, encoding, color_type, alpha):
    assert_cloud_equals(read(tmp_path, "a.pcd", pcd_bytes(encoding, color_type, alpha)), normals=NORMALS)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_an_early_pcd_with_nans_and_blank_lines(tmp_path, newline):
    text = "\ufeffCOLUMNS x y z\nPOINTS 2\nDATA ascii\nnan nan nan\n\n1 2 3\n".replace("\n", newline)
    assert_cloud_equals(read(tmp_path, "a.pcd", text), [[np.nan] * 3, [1, 2, 3]], None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"POINTS 3", b"POINTS 2", "POINTS is 2, but WIDTH and HEIGHT make 3"),
        (b"POINTS 3", b"POINTS -3", ":10: POINTS takes 1 whole number"),
        (b"POINTS 3", b"POINTS 100000001", "the limit is 100,000,000"),
        (b"3\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS 3", b"99999999", "truncated|damaged"),
        (b"SIZE 1 ", b"SIZE ", ":4: SIZE takes 9"),
        (b"SIZE 1 8", b"SIZE 1 3", "no TYPE F of SIZE 3"),
        (b"COUNT 3", b"COUNT 99999999999", "a point takes"),
        (b"COUNT 3 1", b"COUNT 3 0", "'x' has a COUNT of 0"),
        (b" x ", b" w ", "needs the columns x, y and z"),
        (b"FIELDS", b"FEELDS", "no FIELDS line"),
        (b"DATA ", b"DATA x", ":11: unknown DATA .* did you mean"),
    ],
)
@pytest.mark.parametrize("encoding", PCD_ENCODINGS)
def test_a_malformed_pcd_is_reported(tmp_path, encoding, old, new, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "a.pcd", pcd_bytes(encoding).replace(old, new))


def test_extra_rows_in_a_pcd_are_rejected(tmp_path):
    with pytest.raises(InputError, match=":15: is a row beyond the 3 points"):
        read(tmp_path, "a.pcd", pcd_bytes("ascii") + b"0 " * 12)


def las_bytes(folder, suffix, colors=UINT16_RGB, point_format=3, count=3):
    laspy = pytest.importorskip("laspy")
    pytest.importorskip("lazrs")
    las = laspy.create(point_format=point_format)
    las.header.scales, las.header.offsets = [0.001] * 3, [0, 5e6, 0]
    positions = np.resize(np.add(XYZ, [[0, 0, 0], [0, 5e6, 0], [0, 5e6, 0]]), (count, 3))
    las.x, las.y, las.z = positions.T
    las.intensity = np.arange(count) % 7
    if colors:
        las.red, las.green, las.blue = np.resize(colors, (count, 3)).T
    las.write(folder / f"made{suffix}")
    return (folder / f"made{suffix}").read_bytes()


@pytest.mark.parametrize(
    ("point_format", "stored", "colors"),
    [
        (3, UINT16_RGB, UNIT_RGB),
        (7, RGB, UNIT_RGB),
        (2, [[0, 0, 0]], None),
        (6, None, None),
        (8, RGB, UNIT_RGB),
        (9, None, None),
        (10, RGB, UNIT_RGB),
    ],
)
@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_las_and_laz(tmp_path, monkeypatch, suffix, point_format, stored, colors):
    monkeypatch.setattr("renderkit.io.clouds.las._BATCH_BYTES", 80)
    cloud = read(tmp_path, f"a{suffix}", las_bytes(tmp_path, suffix, stored, point_format))
    assert_cloud_equals(cloud, [XYZ[0], [-1.25, 5000000.5, 3], [4, 4999994.5, 6.125]], colors)
    assert cloud.up == "z"


@pytest.mark.parametrize(
    ("at", "number", "message"),
    [
        (96, 2**32 - 1, "ends before its points begin"),
        (100, 2**32 - 1, "ends before its points begin"),
        (107, 99_999_999, "is truncated"),
        (107, 4, "truncated"),
        (107, 2**32 - 1, "the limit is"),
    ],
)
@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_the_counts_of_a_las_are_not_trusted(tmp_path, suffix, at, number, message):
    data = bytearray(las_bytes(tmp_path, suffix))
    struct.pack_into("<I", data, at, number)
    with pytest.raises(InputError, match=message):
        read(tmp_path, f"a{suffix}", data)


def test_a_laz_of_several_chunks(tmp_path):
    cloud = read(tmp_path, "a.laz", las_bytes(tmp_path, ".laz", point_format=7, count=120_000))
    assert_array_equal(cloud.positions[:, 2], [241.5, 3, 6.125] * 40_000)


def test_the_layers_of_a_laz_are_not_trusted(tmp_path):
    data = bytearray(las_bytes(tmp_path, ".laz", point_format=7))
    (points,), point_bytes = struct.unpack_from("<I", data, 96), 36
    struct.pack_into("<I", data, points + 8 + point_bytes + 4, 2**32 - 1)
    with pytest.raises(InputError, match="layers are longer than the chunk"):
        read(tmp_path, "a.laz", data)


SAMPLES = {
    "a.ply": lambda _: vertex_ply("binary_big_endian"),
    "a.pcd": lambda _: pcd_bytes("binary"),
    "packed.pcd": lambda _: pcd_bytes("binary_compressed"),
    "a.las": lambda folder: las_bytes(folder, ".las"),
    "a.laz": lambda folder: las_bytes(folder, ".laz"),
    "layered.laz": lambda folder: las_bytes(folder, ".laz", point_format=7),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_every_truncation_is_detected_or_loses_nothing(tmp_path, name):
    data = SAMPLES[name](tmp_path)
    whole = read(tmp_path, name, data)
    for length in range(len(data)):
        with suppress(InputError):
            assert_cloud_equals(read(tmp_path, name, data[:length]), whole.positions, normals=whole.normals)
            assert name.endswith(".laz")  # it ends in padding


@pytest.mark.parametrize(("module", "name"), [("laspy", "a.las"), ("lazrs", "a.laz"), ("lzf", "packed.pcd")])
def test_a_missing_package_is_named_with_its_remedy(tmp_path, monkeypatch, module, name):
    data = SAMPLES[name](tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MachineError, match=rf"{module}.*pip install 'renderkit\[clouds\]'"):
        read(tmp_path, name, data)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".ply", ".xyz", ".csv"])
@given(data=st.data(), count=st.integers(1, 6), width=st.sampled_from([32, 64]))
def test_write_and_read_round_trip(tmp_path, suffix, data, count, width):
    def maybe(strategy):
        return data.draw(st.none() | strategy)

    positions = data.draw(arrays(float, (count, 3), elements=st.floats(width=width)))
    cloud = Cloud(
        positions,
        maybe(arrays(np.float32, (count, 3), elements=st.integers(2, 255)).map(lambda values: values / 255)),
        maybe(arrays(np.float32, (count, 3), elements=st.floats(0.125, 1, width=32))),
        maybe(arrays(np.float32, count, elements=st.floats(0, 9, width=32))),
    )
    write_cloud(tmp_path / f"a{suffix}", cloud)
    assert_cloud_equals(
        read_cloud(tmp_path / f"a{suffix}"), positions, cloud.colors, cloud.normals, cloud.radii
    )


def mesh_ply(alpha):
    lines = "element vertex 3\n" + "".join(f"property float {name}\n" for name in ("x", "y", "z", "quality"))
    rows = [("4fB", *point, 0.5, value) for point, value in zip(NORMALS, alpha, strict=True)]
    return ply_bytes("binary_little_endian", (f"{lines}property uchar alpha\n", rows), FACES)


@pytest.mark.parametrize(
    ("name", "data", "not_rendered", "not_written"),
    [
        ("a.csv", "x,y,z,intensity,class\n1,2,3,4,5", None, r"2 column\(s\): 'intensity', 'class'$"),
        ("a.xyz", "1.5 2 3 4", None, r"1 column\(s\): 'column 4'$"),
        ("a.csv", "x,y,z,red,green\n1,2,3,4,5", "2 column.*'red', 'green'$", "'red', 'green'$"),
        ("a.csv", "x,y,z,id,Colour\n1,2,3,4,#ff0000", "1 column.*'Colour'$", "'id', 'Colour'$"),
        ("a.csv", "x,y,z,r,g,b\n1,2,3,257,0,65535\n1,2,3,258,0,0", None, "colours of 1 point.* 8 bits$"),
        ("a.ply", mesh_ply([255] * 3), r"without \d 'face' element\(s\)$", r"'quality'; \d 'face' element"),
        ("a.ply", mesh_ply([255, 0, 9]), "1 column.*'alpha'; . 'face'", "'quality', 'alpha'; . 'face'"),
        ("a.pcd", pcd_bytes("binary").replace(b" rgb ", b" rgba "), None, "1 column.*'histogram'$"),
        (
            "a.pcd",
            pcd_bytes("binary", alpha=9).replace(b" rgb ", b" rgba "),
            "'alpha'$",
            "'histogram', 'alpha'$",
        ),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_ignored_data_is_reported_where_it_matters(tmp_path, name, data, not_rendered, not_written):
    cloud = read(tmp_path, name, data)
    with pytest.warns(UserWarning, match=not_rendered) if not_rendered else nullcontext():
        warn_not_rendered(tmp_path / name, cloud)
    with pytest.warns(UserWarning, match=not_written):
        write_cloud(tmp_path / "out.ply", cloud.select(slice(2)))


def test_converting_a_las_names_what_is_lost(tmp_path):
    cloud = read(tmp_path, "a.las", las_bytes(tmp_path, ".las"))
    warn_not_rendered(tmp_path / "a.las", cloud)
    with pytest.warns(UserWarning, match="1 column.*'intensity'; which axis is up, .* `up: z`"):
        write_cloud(tmp_path / "out.csv", cloud)
    with pytest.warns(UserWarning, match="'intensity'$"):
        write_cloud(tmp_path / "out.ply", cloud)
    assert read_cloud(tmp_path / "out.ply").up == "z"


def test_a_pcds_viewpoint_gives_a_warning(tmp_path):
    data = pcd_bytes("binary").replace(b"VIEWPOINT 0 0 0 1 0 0 0", b"VIEWPOINT 0 0 2 0 1 0 0")
    with pytest.warns(UserWarning, match="VIEWPOINT, '0 0 2 0 1 0 0', is not applied"):
        assert_cloud_equals(read(tmp_path, "a.pcd", data), normals=NORMALS)


def test_the_suffixes_are_known_without_numpy(root):
    program = "import sys, renderkit.io.clouds, renderkit.io.splats; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=root).returncode == 0
