"""What the manual names exists, and what exists is in the manual."""

import inspect
import re
from typing import get_args

import typer

from docs import make_hyperparameters, make_scenes
from renderkit import ops, train
from renderkit.cli.app import app
from renderkit.primitives import TYPES, spec_class
from renderkit.primitives.fields import BaseKeyframe, ConfigModel
from renderkit.scene.schema import SceneSpec
from tests.docs.pages import BLOCK, PAGES, ROOT, code_spans, each_page, read_page


def config_models(annotation):
    if isinstance(annotation, type) and issubclass(annotation, ConfigModel):
        yield from (
            base for base in annotation.__mro__ if issubclass(base, ConfigModel) and base is not ConfigModel
        )
        for field in annotation.model_fields.values():
            yield from config_models(field.annotation)
    for part in get_args(annotation):
        yield from config_models(part)


def test_the_scene_page_has_the_whole_schema_as_it_stands():
    page = read_page(make_scenes.PAGE)
    assert make_scenes.regenerate_tables(page) == page, "run `make docs`"
    listed = {name.rpartition(":")[2] for line in make_scenes.TABLE.findall(page) for name in line.split()}
    blocks = {block for root in (SceneSpec, *map(spec_class, TYPES)) for block in config_models(root)}
    blocks -= {
        b for b in blocks if BaseKeyframe in b.__mro__[1:]
    }  # whose keys are those of the block around them
    assert {f"renderkit.{name}" for name in listed} == {f"{b.__module__}.{b.__name__}" for b in blocks}
    assert not re.search(r"\|  \|$", page, re.MULTILINE), "a key has no docstring"


def test_the_hyperparameters_page_has_the_defaults_as_they_stand():
    page = read_page(make_hyperparameters.PAGE)
    assert make_hyperparameters.regenerate_tables(page) == page, "run `make docs`"


def test_the_training_page_has_each_public_name():
    assert all(re.search(rf"`{name}\b", read_page(ROOT / "docs/training.md")) for name in train.__all__)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", read_page(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r'(?:\]\(|src="|href=")(?!https:)([^)"]+)', read_page(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_lists_every_page():
    assert all(f"({page.relative_to(ROOT)})" in read_page(PAGES[0]) for page in PAGES[1:])


def test_the_manual_and_the_commands_have_the_same_options():
    group = typer.main.get_command(app)
    commands = group.commands
    params = [param for command in (group, *commands.values()) for param in command.params]
    offered = {min(param.opts, key=len) for param in params}  # the manual may give only a short form
    offered = {name for name in offered if name.startswith("--")}
    long_forms = {name for param in params for name in param.opts}
    shown = {name for page in PAGES for name in re.findall(r"(?<![\w-])--[a-z][\w-]+", read_page(page))}
    programs = read_page(ROOT / "benchmarks/__main__.py") + read_page(ROOT / "benchmarks/rate_distortion.py")
    of_benchmarks = set(re.findall(r'"(--[\w-]+)"', programs))
    of_others = {
        "--help",
        "--no-build-isolation",
        "--nproc-per-node",
        "--gpu",
        "--hypothesis-profile",
        "--require-cuda",
        "--durations",
    }
    assert offered <= shown <= long_forms | of_benchmarks | of_others
    assert all(any(f"renderkit {name}" in read_page(page) for page in PAGES) for name in commands)


def test_imports_and_make_targets_in_the_text_exist():
    spans = [span for page in PAGES for span in code_spans(page)]
    imports = [span for span in spans if span.startswith("from renderkit")]
    assert len(imports) >= 6
    for line in imports:
        exec(line, {})
    targets = set(re.findall(r"^([\w-]+):", read_page(ROOT / "Makefile"), re.MULTILINE))
    assert {span.split()[1] for span in spans if span.startswith("make ")} == targets


def test_the_signatures_are_the_ops_own():
    shown = {}
    for language, code in BLOCK.findall(read_page(ROOT / "docs/python.md")):
        for name, arguments in [] if language else re.findall(r"^(\w+)\(([^)]*)\)", code, re.MULTILINE):
            names = {"inf": float("inf")}
            exec(f"def f({arguments}): pass", names)
            shown[name] = inspect.signature(names["f"]).parameters
    assert shown.keys() == set(ops.__all__) - {"Frame", "GeometryFrame", "Fragments"}

    def comparable(parameters):
        rounded = {
            n: round(p.default, 2) if isinstance(p.default, float) and p.default > 1 else p.default
            for n, p in parameters.items()
        }
        return [(name, parameter.kind, rounded[name]) for name, parameter in parameters.items()]

    for name, parameters in shown.items():
        assert comparable(parameters) == comparable(inspect.signature(getattr(ops, name)).parameters), name
