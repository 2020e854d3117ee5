"""The public surface: a line for each name, with its default. `python -m tests.stored.surface` prints it."""

import inspect
from importlib import import_module

import typer

import renderkit
from renderkit.cli.app import app
from renderkit.scene.schema import json_schema

COMPAT = {
    "gsasr": ["gaussiansplatting_render"],
    "gsplat": ["rasterization"],
    "mvp": ["mvpraymarch", "compute_raydirs"],
    "pointops": ["grouping", "knnquery", "furthestsampling", "queryandgroup", "interpolation"],
    "pulsar": ["Renderer"],
    "stylenerf": ["hash_sample"],
}


def functions():
    yield from {"load": renderkit.load, "fit": renderkit.fit, "Scene.render": renderkit.Scene.render}.items()
    modules = {"ops": renderkit.ops.__all__, "testing": renderkit.testing.__all__}
    for module, names in (modules | {f"compat.{key}": value for key, value in COMPAT.items()}).items():
        for name in names:
            yield f"{module}.{name}", getattr(import_module(f"renderkit.{module}"), name)


def surface():
    for name, function in functions():
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            position = "*" if parameter.kind > parameter.POSITIONAL_OR_KEYWORD else position
            yield f"{name} {position} {parameter.replace(annotation=parameter.empty)}"
    for name, command in typer.main.get_command(app).commands.items():
        options = [option for param in command.params for option in param.opts if option.startswith("-")]
        options += app.info.context_settings["help_option_names"]
        yield from (f"renderkit {name} {option}" for option in options)
    schema = json_schema()
    for name, block in {"scene": schema, **schema["$defs"]}.items():
        for key, field in block["properties"].items():
            default = field.get("default")
            shown = "" if default is None or isinstance(default, dict) else f"={default}"
            yield f"key {name.removesuffix('Spec').lower()}.{key}{shown}"


if __name__ == "__main__":
    print(*surface(), sep="\n")
