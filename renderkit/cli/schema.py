"""Print the JSON Schema of scene files, for an editor."""

import argparse
import json
import sys

from renderkit.cli.common import DONE, emit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has only the shared options."""


def run(options: argparse.Namespace) -> int:
    from renderkit.scene.schema import json_schema

    emit(json.dumps(json_schema(), indent=2), sys.stdout)
    return DONE
