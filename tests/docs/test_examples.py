"""Runs each page's blocks in order, in a folder with small stand-ins for the reader's own files.

A block whose first line is a comment with a file's name is saved under that name.
"""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tomllib
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import renderkit
from renderkit.cli import main
from tests.captures import write_capture, write_photo
from tests.cloud_scenes import sphere_points
from tests.docs.pages import BLOCK, PAGES, ROOT, read_page
from tests.footage import orbit, render_frames, write_video
from tests.sample_images import photo

TIMEOUT_SECONDS = 900
PCD_HEADER = "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH {0}\nHEIGHT 1\nPOINTS {0}\nDATA ascii"


@pytest.fixture(scope="module")
def sample_files(tmp_path_factory):
    laspy = pytest.importorskip("laspy")
    folder, sphere = tmp_path_factory.mktemp("files"), sphere_points(300)
    for name in ("configs", "assets", "benchmarks"):
        shutil.copytree(ROOT / name, folder / name)
    (folder / "photos").mkdir()
    for seed, name in enumerate(["photo.png", "photo.jpg", "photos/a.jpg", "photos/b.jpg"]):
        Image.fromarray((255 * photo(48, 32, seed)).astype(np.uint8)).save(folder / name)
    write_capture(folder / "scan")
    pytest.importorskip("pycolmap")
    frames = render_frames(orbit(10, 60))
    write_video(folder / "clip.mp4", frames)
    for index, frame in enumerate(frames):
        write_photo(folder / f"shots/{index}.png", frame / 255)

    (folder / "dust.yaml").write_text("objects: {a: {type: gaussians3d, random: {count: 100}}}")
    for name in ("scan.ply", "statue.ply"):
        assert main(["convert", str(folder / "dust.yaml"), str(folder / name), "-q"]) == 0
    renderkit.fit(folder / "photo.png", folder / "runs/billboard", type="gaussians3d", count=50, steps=5)

    survey = laspy.create(point_format=0)
    survey.x, survey.y, survey.z = positions = (300 * sphere + (636_500, 849_500, 450)).T
    survey.write(folder / "survey.laz")
    np.savetxt(folder / "survey.xyz", positions.T)
    np.savetxt(folder / "plant.xyz", sphere)
    for name in ("kinect.pcd", "scan.pcd"):
        np.savetxt(folder / name, sphere, header=PCD_HEADER.format(len(sphere)), comments="")
    np.save(folder / "ct.npy", 2000 - 300 * np.linalg.norm(np.indices((12, 12, 12)) - 5.5, axis=0))
    return folder


def environment():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": path, "PET_MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}


def run_line(line):
    words = shlex.split(line, comments=True)
    if "pip" in words:  # .ci/install tries the install itself
        offered = tomllib.loads(read_page(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
        assert all(extra in offered for extra in re.findall(r"\w+", words[-1].partition("[")[2]))
    elif words[0] == "make":  # which would build a second environment
        assert re.search(rf"^{words[1]}:", read_page(ROOT / "Makefile"), re.MULTILINE), line
    elif words[:2] == ["renderkit", "view"]:
        serve(words)
    else:
        options = {"env": environment(), "capture_output": True, "text": True, "timeout": TIMEOUT_SECONDS}
        done = subprocess.run(["bash", "-c", line], **options)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        assert not re.search("^warning:", done.stderr, re.MULTILINE), f"{line}\n{done.stderr}"
        for expected_path in re.findall(r"# (?:writes |into )?([a-z/]+(?:/|\.png|\.mp4))(?:;|$)", line):
            assert Path(expected_path).exists(), line


def serve(words):
    with subprocess.Popen(words, env=environment(), stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
                assert b"<html" in page.read()
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT_SECONDS) == 0


def run_yaml(code):
    if jobs := yaml.safe_load(code).get("jobs"):
        for step in (step for job in jobs.values() for step in job["steps"] if "run" in step):
            run_line(step["run"])
    else:
        Path("block.yaml").write_text(code, encoding="utf-8")
        assert renderkit.load("block.yaml").render(scale=0.25).alpha.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(read_page(page))], ids=lambda page: page.stem
)
def test_its_blocks_run(page, sample_files, cwd):
    shutil.copytree(sample_files, cwd, dirs_exist_ok=True)
    names = {}
    for language, code in BLOCK.findall(read_page(page)):
        if saved := re.match(r"# (\S+\.\w+)\n", code):
            Path(saved[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(saved[1]).write_text(code, encoding="utf-8")
        if language == "sh":
            for line in code.splitlines():
                run_line(line)
        elif language == "python":
            exec(code, names)
        elif language == "yaml":
            run_yaml(code)
        elif language == "json":
            assert json.loads(code)
        else:
            assert not language  # a signature, which test_references.py checks, or a message
