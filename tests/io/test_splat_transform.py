"""PlayCanvas's splat-transform reads what renderkit writes, and the reverse."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from renderkit.io.splats import read_splats, write_splats
from tests.io.test_splats import assert_close, match_order, random_splats

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("splat-transform"), reason="needs splat-transform on the PATH"),
]


def splat_transform(*arguments):
    subprocess.run(["splat-transform", "--quiet", "--gpu", "cpu", *map(str, arguments)], check=True)


def assert_same(got, want):
    assert_close(match_order(got, want), want, 1e-6, 1e-5, 0.01, 1e-5, 1e-5, 1e-6)


@pytest.mark.parametrize("degree", [0, 1, 3])
@pytest.mark.parametrize("suffix", [".sog", ".glb"])
def test_it_reads_our_files_as_we_do(tmp_path, suffix, degree):
    write_splats(
        ours := tmp_path / f"a{suffix}", replace(random_splats(2000, degree), blur=0.1), device="cpu"
    )
    splat_transform(ours, tmp_path / "b.ply")
    assert_same(read_splats(tmp_path / "b.ply"), read_splats(ours))


def test_it_reads_our_antialiased_sog_as_antialiased(tmp_path):
    write_splats(tmp_path / "a.sog", replace(random_splats(5), antialiased=True), device="cpu")
    splat_transform(tmp_path / "a.sog", tmp_path / "b.ply")
    assert read_splats(tmp_path / "b.ply").antialiased


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("b.sog", ["--sog-version", 2]),
        ("b.sog", ["--sog-version", 3]),
        ("b.glb", []),
        ("b/meta.json", []),
        ("b/lod-meta.json", ["--tag-lod", 0]),
    ],
)
def test_we_read_its_files_as_it_does(tmp_path, name, options):
    write_splats(tmp_path / "a.ply", splats := random_splats(300, 2))
    (tmp_path / "b").mkdir()
    splat_transform(tmp_path / "a.ply", *options, tmp_path / name)
    splat_transform(tmp_path / name, tmp_path / "c.ply")
    assert_same(got := read_splats(tmp_path / name), read_splats(tmp_path / "c.ply"))
    assert np.allclose(match_order(got, splats).means, splats.means, atol=1e-4)
