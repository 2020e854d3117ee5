"""Print the JSON Schema of scene files, for an editor."""

import argparse
import json

from renderkit.cli.common import DONE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has only the shared options."""


def run(options: argparse.Namespace) -> int:
    from renderkit.scene.schema import json_schema

    print(json.dumps(json_schema(), indent=2), flush=True)
    return DONE
