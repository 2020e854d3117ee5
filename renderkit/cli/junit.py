"""The result of one golden-image test, and the JUnit XML report of a suite of them."""

from dataclasses import dataclass

from renderkit.cli.printing import escape_controls


@dataclass(frozen=True)
class SceneResult:
    """One scene's outcome. The fields are the keys of an entry of `scenes` in `--json`."""

    name: str
    scene: str
    status: str
    """`passed`, `failed`, `updated` or `invalid`."""
    message: str
    seconds: float


def format_junit(results: list[SceneResult], counts: dict[str, int], mark: str | None) -> str:
    """Returns the report's XML. `counts` is by status, and `mark` lets a later report replace this one."""
    from xml.etree import ElementTree

    totals = {"tests": str(len(results)), "failures": str(counts["failed"]), "errors": str(counts["invalid"])}
    suite = ElementTree.Element("testsuite", totals, name="renderkit")
    for result in results:
        attributes = {
            "classname": "renderkit",
            "name": escape_controls(result.name),
            "time": f"{result.seconds:.3f}",
        }
        case = ElementTree.SubElement(suite, "testcase", attributes)
        if tag := {"failed": "failure", "invalid": "error"}.get(result.status):
            ElementTree.SubElement(case, tag, message=escape_controls(result.message))
    ElementTree.indent(suite)
    body = ElementTree.tostring(suite, encoding="unicode")
    return f'<?xml version="1.0" encoding="utf-8"?>\n<!-- {mark} -->\n{body}\n'
