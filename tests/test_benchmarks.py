"""The benchmarks print their tables in the manual's form, and the manual lists every workload."""

import math
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import commands, fits, growth, meshes, op_times, rate_distortion, splat_loading, splat_writing
from benchmarks.roofline import Floor
from benchmarks.tables import format_table
from benchmarks.workload import Peer
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.writer import write_image
from tests import shapes
from tests.io.test_splats import random_splats
from tests.sample_images import photo

DOCS = Path(__file__).parents[1] / "docs"


def read_section(page, title):
    text = (DOCS / page).read_text(encoding="utf-8")
    return re.search(rf"^#+ {re.escape(title)}\n(.*?)(?=^#|\Z)", text, re.MULTILINE | re.DOTALL)[1]


def assert_same_columns(rows, page, title):
    assert format_table(rows).splitlines()[0] in read_section(page, title).splitlines()


def make_result(peers=(), kernel_ms=None):
    floors = [Floor(1, 1, 0.011, "m"), Floor(1, 1, 35.2, "a")]
    return op_times.Result("room", "1M", [0.5, 2.0], kernel_ms, 1e6, floors, [*peers], 299.4)


@pytest.mark.parametrize("op", op_times.OPS, ids=lambda op: op.title)
def test_each_op_has_a_section_with_its_workloads(op):
    names = re.findall(r"^\| `(\w+)`", read_section("performance.md", op.title), re.MULTILINE)
    assert list(dict.fromkeys(names)) == list(op.workloads)


def test_the_fastest_peer_is_beside_ours_and_keeps_its_own_memory():
    result = make_result([Peer("slow", "1", (2.0, 10.0), 313), Peer("fast", "2", (1.0, 3.0))])
    best, other = op_times.gpu_tables([result], "H100")
    assert format_table(best).endswith("| `room` | 1M | 0.5 / 2 | fast: 1 / 3 | 2 / 1.5 | 299 |")
    assert format_table(other).endswith("| `room` | slow: 2 / 10 | 4 / 5 | 313 |")
    for rows in best, other:
        assert_same_columns(rows, "performance.md", "3D Gaussians")


def test_the_ops_tables_have_the_manuals_columns():
    plain, with_peer = make_result(), make_result([Peer("plain torch", "2", (1.0, 3.0))], [0.4, 1.0])
    assert_same_columns(op_times.gpu_tables([plain], "H200")[0], "performance.md", "Mixed scenes")
    assert_same_columns(op_times.cpu_table([plain], "pair"), "performance.md", "Spheres")
    assert_same_columns(op_times.cpu_table([with_peer], None), "performance.md", "SSIM")
    assert_same_columns(op_times.peer_table([with_peer]), "performance.md", "Peers")
    assert_same_columns(op_times.floor_table([with_peer]), "scaling.md", "Floors on the H100")
    assert_same_columns(op_times.floor_table([plain]), "scaling.md", "Floors on the CPU")


def test_growth_is_a_multiple_of_the_base():
    rows = growth.table(growth.Result(name, "", [1, 6], 5, [1, 4], 2) for name in growth.WORKLOADS)
    assert "| `knn` | 4 ms, 2 MiB | 1.5 (2.5) | | 1.5 (2.5) | | |" in format_table(rows)
    assert_same_columns(rows, "scaling.md", "Growth on the H100")


def test_the_other_tables_have_the_manuals_columns():
    def fit(name, variant=""):
        return fits.Result(name, variant, 1000, 200, 0.5, 30.0)

    tables = {
        "Fitting an image": fits.fused_table([fit("kodim01")], "CPU"),
        "Other losses and types": fits.others_table([fit("kodim01", "--loss l1")], "CPU"),
        "Fitting a capture": fits.capture_table([fit("bottle", "mvp"), fit("fox", "mvp")], "CPU"),
        "Loading splats": splat_loading.table([splat_loading.Result(".ply", 237, 190)]),
    }
    for title, rows in tables.items():
        assert_same_columns(rows, "performance.md", title)
    assert format_table(commands.table([commands.Result("renderkit --help", 0.1, 2)], "CPU")).endswith(
        '| `python -c "import torch"` | 2.00 |\n| `renderkit --help` | 0.10 |'
    )


def test_writing_splats_is_timed_by_image_and_a_stopped_command_is_marked():
    rows = splat_writing.stage_table(random_splats(50), torch.device("cpu"))
    assert [row["Image"] for row in rows[-2:]] == ["`shN_centroids.webp`", "`shN_labels.webp`"]
    stopped = splat_writing.table([splat_writing.Result(".sog", "peer", None, 300)])
    assert format_table(stopped).endswith("| `.sog` | peer | over 300 |")


@pytest.mark.slow
def test_the_rate_distortion_plot_has_each_codec(cwd, monkeypatch, capsys):
    (cwd / "images").mkdir()
    for name, channels in (("a.PNG", slice(3)), ("b.png", slice(1))):
        write_image(cwd / "images" / name, ImageBuffer(photo()[..., channels]))
    for name in ("notes.txt", "empty.png"):
        (cwd / "images" / name).touch()
    words = ["images", "--plot", "plot.svg", "--bpp", "2", "--bpp", "0.1", "--steps", "100"]
    monkeypatch.setattr("sys.argv", ["rate_distortion", *words])
    rate_distortion.main()
    rows = {
        cells[1].strip(): cells[2:4]
        for line in capsys.readouterr().out.splitlines()
        if len(cells := line.split("|")) > 3
    }
    assert float(rows["renderkit"][1]) > float(rows["JPEG"][1]) > 25
    assert not rows["JPEG"][0].strip()  # no JPEG is that small
    labels = {element.text for element in ElementTree.parse(cwd / "plot.svg").iter()}
    assert {"renderkit", "JPEG", "WebP", "0.1", "2", "Mean PSNR of 2 image(s), dB"} <= labels
    with pytest.raises(SystemExit):
        rate_distortion.main()
    assert "give --overwrite" in capsys.readouterr().err


@pytest.mark.slow
def test_the_meshes_table_has_the_pages_columns(cwd):
    row = meshes.measure(shapes.write_capture("scan", views=16), "cpu", steps=60)
    assert "| " + " | ".join(row) + " |" in (DOCS / "performance.md").read_text(encoding="utf-8")


def test_a_peers_score_is_interpolated_in_the_log_of_the_rate():
    points = [rate_distortion.Point(2, 36), rate_distortion.Point(0.5, 30)]
    assert rate_distortion.interpolate(points, 1) == pytest.approx(33)
    assert math.isnan(rate_distortion.interpolate(points, 0.4))
