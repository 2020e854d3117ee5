"""YAML as a tree of plain data, with the file, line and column of each value.

The tree is built from the parser's events, with YAML 1.2's scalars: PyYAML's own loader reads `1e-3` as text,
`no` as false and `16:9` as 969, lets a repeated key win in silence, and expands aliases without limit.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, product
from pathlib import Path
from typing import Any

import yaml

from renderkit.errors import InputError, quote_excerpt
from renderkit.io.files import require_file
from renderkit.limits import MAX_SCENE_BYTES, MAX_SCENE_DEPTH, MAX_SCENE_VALUES

Keys = Sequence[str | int]

# A long text counts as several values, since each alias of it is checked anew.
_CHARACTERS_PER_VALUE = 32
# libyaml compares each %TAG with all before it, in quadratic time.
_MAX_TAG_DIRECTIVES = 1000
_NO_BREAK_SPACE = (
    "there is a no-break space here, as in text from a web page; replace each with a plain space"
)
# What a line may hold that the parser trips over, there or on a later line, and would not name.
_SYNTAX_ERROR_CAUSES = {
    re.compile(r" *(?P<cause>\t)"): "the line begins with a tab; YAML is indented with spaces, not tabs",
    re.compile(
        r" *(?P<cause>```)"
    ): "``` is Markdown's code fence, and no part of a scene; delete such lines",
    re.compile(r"([ -]*|[^#'\"]*:)(?P<cause>\xa0)"): _NO_BREAK_SPACE,
}

_KEYWORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_INDEX = re.compile(r"\d{1,30}")
_FLOAT = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)")


@dataclass(slots=True)
class Node:
    """A YAML value and its source location."""

    value: Any
    """A scalar, a list of nodes or a dict of nodes."""
    location: str
    """The source location, such as `scene.yaml:14:5`; for a value in a mapping, that of its key."""
    value_count: int = 1
    """The number of values in it, once aliases are expanded."""
    height: int = 0
    """How many levels of nesting lie below it."""

    def to_data(self) -> Any:
        """The value as plain scalars, lists and dicts."""
        if isinstance(self.value, dict):
            entries: dict[str, Node] = self.value
            return {key: node.to_data() for key, node in entries.items()}
        if isinstance(self.value, list):
            items: list[Node] = self.value
            return [node.to_data() for node in items]
        return self.value

    @classmethod
    def from_data(cls, data: Any, location: str, depth: int = 0) -> "Node":
        """Builds a tree from Python values, arrays and paths included, all with one location."""
        check_depth(depth, location)
        if hasattr(data, "tolist"):
            data = data.tolist()
        if isinstance(data, Path):
            data = str(data)
        if isinstance(data, Mapping):
            return cls(
                {str(key): cls.from_data(value, location, depth + 1) for key, value in data.items()}, location
            )
        if isinstance(data, list | tuple):
            return cls([cls.from_data(value, location, depth + 1) for value in data], location)
        return cls(data, location)

    def locate(self, keys: Keys) -> tuple[str, Keys]:
        """Follows the keys as far as they exist; returns the location reached and the keys followed."""
        node: Node = self
        for depth, key in enumerate(keys):
            in_dict = isinstance(node.value, dict) and key in node.value
            if not (in_dict or (isinstance(node.value, list) and key in range(len(node.value)))):
                return node.location, keys[:depth]
            node = node.value[key]
        return node.location, keys

    def replace_at(self, keys: Sequence[str], new: "Node") -> "Node":
        """A copy with `new` under the keys; mappings on the way are made if need be."""
        if not keys:
            return new
        check_depth(len(keys), new.location)
        key, rest = keys[0], keys[1:]
        if isinstance(self.value, list):
            if not (_INDEX.fullmatch(key) and int(key) < len(self.value)):
                raise InputError(
                    f"{new.location}: {quote_excerpt(key)} is no index into a list of {len(self.value)}"
                )
            items = list(self.value)
            items[int(key)] = items[int(key)].replace_at(rest, new)
            return Node(items, self.location)
        entries = self.value if isinstance(self.value, dict) else {}
        return Node(
            {**entries, key: entries.get(key, Node(None, new.location)).replace_at(rest, new)}, self.location
        )


@dataclass
class Document:
    """A parsed YAML document."""

    root: Node
    problems: list[str] = field(default_factory=list)
    """Errors that did not stop the parsing, to be reported with the schema's."""


def read_document(path: Path) -> Document:
    """Reads and parses a YAML file."""
    require_file(path)
    if path.stat().st_size > MAX_SCENE_BYTES:
        raise InputError(
            f"{path}: a scene's text is at most {MAX_SCENE_BYTES >> 20} MiB; put arrays in a `file`"
        )
    return parse_document(path.read_bytes(), str(path))


def parse_document(text: str | bytes, source: str) -> Document:
    """Parses YAML. Locations begin with `source`, such as the file's name."""
    if isinstance(text, bytes) and text.replace(b"\0", b"").count(b"%TAG") > _MAX_TAG_DIRECTIVES:
        raise InputError(f"{source}: a scene is plain data, and takes no %TAG lines")
    try:
        return _Builder(yaml.parse(text, yaml.CSafeLoader), source).document()
    except yaml.MarkedYAMLError as error:
        raise InputError(_describe_syntax_error(error, text, source)) from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"{source}: is not UTF-8 text ({str(error).splitlines()[0]})") from None


def _describe_syntax_error(error: Any, text: str | bytes, source: str) -> str:
    """The message for a parser's error, which names the likely cause if a line shows one."""
    text = text.decode("utf-8-sig", "replace") if isinstance(text, bytes) else text
    lines = [] if "\0" in text else text.splitlines()[: error.problem_mark.line + 1]  # UTF-16 has zeros
    context_line = error.context_mark.line if error.context_mark else error.problem_mark.line - 1
    for index, (pattern, cause) in product(
        (error.problem_mark.line, context_line), _SYNTAX_ERROR_CAUSES.items()
    ):
        if index in range(len(lines)) and (match := pattern.match(lines[index])):
            return f"{source}:{index + 1}:{match.start('cause') + 1}: {cause}"
    problem, line = (
        " ".join(filter(None, [error.problem, error.context])),
        "".join(lines[error.problem_mark.line :]),
    )
    return f"{_format_location(source, error.problem_mark)}: {problem}" + (
        f", in {quote_excerpt(line.strip(' '))}" if line.strip() else ""
    )


def check_depth(depth: int, location: str) -> None:
    if depth > MAX_SCENE_DEPTH:
        raise InputError(f"{location}: is nested more than {MAX_SCENE_DEPTH} deep")


def _format_location(source: str, mark: Any) -> str:
    return f"{source}:{mark.line + 1}:{mark.column + 1}"


def _extra_values(scalar: Any) -> int:
    """How many further values a scalar counts as, by the length of its text."""
    return len(scalar.value) // _CHARACTERS_PER_VALUE


def _resolve_scalar(text: str) -> Any:
    """Resolves an unquoted scalar as YAML 1.2 does."""
    word = text.lower()
    if _INTEGER.fullmatch(word):
        return int(word)
    if _FLOAT.fullmatch(word):
        return float(word)
    if _NOT_FINITE.fullmatch(word):
        return float(word.replace(".", ""))
    return _KEYWORDS.get(word, text)


class _Builder:
    """Builds a `Document` from the parser's events, within the limits on depth and values."""

    def __init__(self, events: Iterator[Any], source: str) -> None:
        self.events, self.source = events, source
        self.anchors: dict[str, Node] = {}
        self.problems: list[str] = []

    def document(self) -> Document:
        documents = (
            self.node(next(self.events), 0) for e in self.events if isinstance(e, yaml.DocumentStartEvent)
        )
        roots = list(islice((root for root in documents if root.value is not None), 2))
        if len(roots) > 1:
            raise InputError(f"{roots[1].location}: a second document begins here; a file holds one")
        return Document(roots[0] if roots else Node(None, self.source), self.problems)

    def node(self, event: Any, depth: int) -> Node:
        location = _format_location(self.source, event.start_mark)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise InputError(
                    f"{location}: *{event.anchor} names no finished anchor; quote it if it is text"
                )
            node = self.anchors[event.anchor]
            check_depth(depth + node.height, location)
            return Node(node.value, location, node.value_count, node.height)
        if event.tag:
            raise InputError(f"{location}: a scene is plain data, and takes no tags such as {event.tag}")
        check_depth(depth, location)
        if isinstance(event, yaml.ScalarEvent):
            node = Node(
                event.value if event.style else _resolve_scalar(event.value),
                location,
                1 + _extra_values(event),
            )
        else:
            node = Node([] if isinstance(event, yaml.SequenceStartEvent) else {}, location)
            while not isinstance(child := next(self.events), yaml.CollectionEndEvent):
                added = self.add(node.value, child, depth + 1)
                node.value_count += added.value_count + (
                    _extra_values(child) if isinstance(node.value, dict) else 0
                )
                node.height = max(node.height, added.height + 1)
                if node.value_count > MAX_SCENE_VALUES:
                    raise InputError(
                        f"{location}: holds over {MAX_SCENE_VALUES:,} values; put arrays in a `file`"
                    )
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def add(self, container: list[Node] | dict[str, Node], event: Any, depth: int) -> Node:
        if isinstance(container, list):
            container.append(self.node(event, depth))
            return container[-1]
        location = _format_location(self.source, event.start_mark)
        if not isinstance(event, yaml.ScalarEvent):
            raise InputError(f"{location}: a key must be a plain word")
        if "\xa0" in event.value:  # as an indent, it becomes part of the key
            raise InputError(f"{location}: {_NO_BREAK_SPACE}")
        key, node = event.value, self.node(next(self.events), depth)
        merged = node.value if isinstance(node.value, list) else [node]
        if key == "<<" and all(isinstance(source.value, dict) for source in merged):
            for source in merged:
                entries: dict[str, Node] = source.value
                for name, inherited in entries.items():
                    container.setdefault(name, _Inherited(inherited.value, inherited.location))
            return node
        if key in container and not isinstance(container[key], _Inherited):
            self.problems.append(
                f"{location}: repeated key {quote_excerpt(key)}; it first stands at {container[key].location}"
            )
        container[key] = Node(node.value, location)
        return node


class _Inherited(Node):
    """A value merged in by `<<`, which a key of the mapping's own may replace."""
