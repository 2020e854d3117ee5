"""Writes `renderkit/_native.pyi` from the built extension's signatures and docstrings. Run `make stub`."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path
from types import ModuleType

from nanobind.stubgen import StubGen

from renderkit.ops.native import kernels

STUB = Path(__file__).parents[1] / "renderkit/_native.pyi"

_HEADER = '''\
"""The compiled kernels. `make stub` writes this file from the bindings in csrc.

A submodule appears as a class with static members. A tensor is passed as a DLPack capsule of a contiguous
array; `In` marks one that the call only reads, and `Out` one that it may write.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from numpy import {dtypes}
from numpy.typing import NDArray

_DType = TypeVar("_DType")

class In(Generic[_DType]): ...
class Out(Generic[_DType]): ...
'''
_DOCSTRING_WIDTH = 100
_ARRAY = re.compile(r"Annotated\[NDArray(?:\[numpy\.(\w+)\])?, dict\((?:[^()]|\([^()]*\))*\)\]")


def _array_type(array: re.Match[str]) -> str:
    if "device='cpu'" in array[0]:
        return f"NDArray[{array[1]}]"
    return f"{'In' if 'writable=False' in array[0] else 'Out'}[{array[1] or 'Any'}]"


def _wrap_docstring_line(line: re.Match[str]) -> str:
    text = line[0].lstrip()
    if text.startswith("def "):
        return line[0]
    indent = line[0].removesuffix(text)
    return textwrap.fill(text, _DOCSTRING_WIDTH, initial_indent=indent, subsequent_indent=indent)


def _declarations(module: ModuleType) -> str:
    """nanobind's stub of one module, without its imports and without values that depend on the build."""
    generator = StubGen(module)
    generator.put(module)
    text = re.sub(r"^(from \S+ import \([^)]*\)|from .*|import .*)\n", "", generator.get(), flags=re.M)
    text = re.sub(r"^(\w+: \w+) = .*", r"\1", text, flags=re.M)
    text = re.sub(r"\bCallable\b(?!\[)", "Callable[..., Any]", _ARRAY.sub(_array_type, text))
    text = re.sub(rf"^.{{{_DOCSTRING_WIDTH},}}$", _wrap_docstring_line, text, flags=re.M)
    return text.replace(f"{kernels.__name__}.", "").strip()


def stub_text() -> str:
    parts = [_declarations(kernels)]
    for name, module in sorted(vars(kernels).items()):
        if isinstance(module, ModuleType):
            members = re.sub(r"^def ", "@staticmethod\ndef ", _declarations(module), flags=re.M)
            for own in re.findall(r"^class (\w+)", members, flags=re.M):  # nested classes share no scope
                members = re.sub(rf"(: |-> ){own}\b", rf"\1{name}.{own}", members)
            parts.append(f"class {name}:\n{textwrap.indent(members, '    ')}")
    body = "\n\n".join(parts)
    dtypes = set(re.findall(r"\b(?:In|Out)\[([a-z_]+)(\d*)\]", body))
    in_ruff_order = sorted(dtypes, key=lambda dtype: (dtype[0], int(dtype[1] or 0)))  # int8 before int16
    header = _HEADER.format(dtypes=", ".join(map("".join, in_ruff_order)))
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(STUB)]
    return subprocess.run(command, input=header + body, capture_output=True, text=True, check=True).stdout


if __name__ == "__main__":
    STUB.write_text(stub_text(), encoding="utf-8")
