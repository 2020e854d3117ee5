"""`renderkit schema`."""

import json
import sys

from renderkit.cli.console import open_console
from renderkit.cli.options import DebugOption, IgnoredDeviceOption, JsonOption, QuietOption
from renderkit.cli.printing import write_line

EXAMPLES = ["renderkit schema > scene.schema.json"]


def schema(
    device: IgnoredDeviceOption = "auto",
    as_json: JsonOption = False,
    quiet: QuietOption = False,
    debug: DebugOption = False,
) -> None:
    """Print the JSON Schema of scene files, for an editor."""
    with open_console(as_json, quiet, debug):
        from renderkit.scene.schema import json_schema

        write_line(json.dumps(json_schema(), indent=2), sys.stdout)
