"""The parts of glTF 2.0 that hold splats: the GLB container, the node hierarchy and the accessors."""

import base64
import os
import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, TypeVar
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, NonNegativeInt
from pydantic.alias_generators import to_camel

from renderkit.errors import InputError, describe_first_bytes, quote_excerpt
from renderkit.geometry.quaternions import normalize_quats, quats_to_rotmats
from renderkit.geometry.sim3 import Float64Array
from renderkit.io.splats.data import Vector
from renderkit.io.splats.formats import GLB_MAGIC
from renderkit.io.splats.manifest import Section, find_beside, parse_json, relative_name, validate
from renderkit.io.splats.quantization import Uint8Array
from renderkit.limits import MAX_GLTF_JSON_BYTES, MAX_GLTF_NODES, check_bytes, check_count

GLB_HEADER, GLB_CHUNK = struct.Struct("<4sII"), struct.Struct("<I4s")
JSON_CHUNK, BIN_CHUNK = b"JSON", b"BIN\0"
COMPONENT_TYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
TYPE_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4}


class _Property(Section):
    """A glTF object, whose keys are in camel case."""

    model_config = ConfigDict(alias_generator=to_camel)

    extensions: dict[str, Any] = Field(default_factory=dict)


_Item = TypeVar("_Item", bound=_Property)


class _Asset(_Property):
    version: str


class _Root(_Property):
    asset: _Asset
    scene: NonNegativeInt = 0
    extensions_required: tuple[str, ...] = ()


class _Scene(_Property):
    nodes: tuple[NonNegativeInt, ...] = ()


class Node(_Property):
    children: tuple[NonNegativeInt, ...] = ()
    mesh: NonNegativeInt | None = None
    matrix: Annotated[list[float], Field(min_length=16, max_length=16)] | None = None
    translation: Vector = (0, 0, 0)
    rotation: tuple[float, float, float, float] = (0, 0, 0, 1)
    scale: Vector = (1, 1, 1)

    def local_matrix(self) -> Float64Array:
        if self.matrix:
            return np.reshape(self.matrix, (4, 4)).T
        matrix = np.eye(4)
        matrix[:3, :3] = quats_to_rotmats(normalize_quats(np.roll([self.rotation], 1)))[0] * self.scale
        matrix[:3, 3] = self.translation
        return matrix


class Primitive(_Property):
    attributes: dict[str, NonNegativeInt]
    indices: NonNegativeInt | None = None


class Mesh(_Property):
    primitives: list[Primitive]


class _Buffer(_Property):
    uri: str | None = None


class _BufferView(_Property):
    buffer: NonNegativeInt
    byte_offset: NonNegativeInt = 0
    byte_length: NonNegativeInt
    byte_stride: Annotated[int, Field(ge=0, le=252)] = 0


class _Values(_Property):
    buffer_view: NonNegativeInt | None = None
    byte_offset: NonNegativeInt = 0


class _Indices(_Values):
    component_type: Literal[5121, 5123, 5125]


class _Sparse(_Property):
    count: NonNegativeInt
    indices: _Indices
    values: _Values


class Accessor(_Values):
    component_type: Literal[5120, 5121, 5122, 5123, 5125, 5126]
    normalized: bool = False
    count: NonNegativeInt
    type: Literal["SCALAR", "VEC2", "VEC3", "VEC4"]
    sparse: _Sparse | None = None


class Gltf:
    """An open .glb or .gltf. Only the objects that are used are validated, and only their buffers read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._buffers: dict[int, Uint8Array] = {}
        self._map_file = cache(_map_file)  # as many buffers may name one file
        self._bin_chunk: Uint8Array | None = None
        with path.open("rb") as file:
            if file.peek().startswith(GLB_MAGIC) or path.suffix.lower() == ".glb":
                text = self._read_chunks(file)
            else:
                check_bytes(path.stat().st_size, MAX_GLTF_JSON_BYTES, path)
                text = file.read()
        self.json = parse_json(text, path)
        self.root = validate(_Root, self.json, path)
        if self.root.asset.version.partition(".")[0] != "2":
            raise self._version_error(self.root.asset.version)

    def _version_error(self, version: object) -> InputError:
        found = quote_excerpt(str(version))
        return InputError(f"{self.path}: has glTF version {found}, and this renderkit reads 2")

    def _read_chunks(self, file: BinaryIO) -> bytes:
        """Maps a GLB's binary chunk, and returns its JSON chunk."""
        size, head = self.path.stat().st_size, file.read(GLB_HEADER.size + GLB_CHUNK.size)
        if not head.startswith(GLB_MAGIC) or len(head) < GLB_HEADER.size + GLB_CHUNK.size:
            raise InputError(f"{self.path}: is truncated or not a GLB file; it {describe_first_bytes(head)}")
        _, version, total = GLB_HEADER.unpack_from(head)
        if version != 2:
            raise self._version_error(version)
        length, kind = GLB_CHUNK.unpack_from(head, GLB_HEADER.size)
        if kind != JSON_CHUNK or max(total, len(head) + length) > size:
            raise InputError(f"{self.path}: the GLB file is truncated or damaged")
        check_bytes(length, MAX_GLTF_JSON_BYTES, f"{self.path}: its JSON")
        text, head = file.read(length), file.read(GLB_CHUNK.size)
        if head[4:] == BIN_CHUNK:
            self._bin_chunk = _map_file(self.path)[file.tell() :][: GLB_CHUNK.unpack(head)[0]]
        return text.rstrip(b"\0")

    def length(self, key: str) -> int:
        """The number of items in a top-level array."""
        return len(items) if isinstance(items := self.json.get(key), list) else 0

    def item(self, model: type[_Item], key: str, index: int) -> _Item:
        """An item of a top-level array."""
        if index >= self.length(key):
            raise InputError(f"{self.path}: refers to {key}.{index}, which it does not have")
        return validate(model, self.json[key][index], self.path, key, index)

    def scene_nodes(self) -> Iterator[tuple[Node, Float64Array]]:
        """Yields each node of the default scene with its world matrix, depth first."""
        check_count(self.length("nodes"), self.path, MAX_GLTF_NODES, "nodes")
        if self.length("scenes"):
            roots = self.item(_Scene, "scenes", self.root.scene).nodes
        elif indices := range(self.length("nodes")):
            children = {child for index in indices for child in self.item(Node, "nodes", index).children}
            roots = tuple(index for index in indices if index not in children)
        else:
            yield from ((Node(mesh=index), np.eye(4)) for index in range(self.length("meshes")))
            return
        identity, seen = np.eye(4), set[int]()
        stack = [(index, identity) for index in reversed(roots)]
        while stack:
            index, parent = stack.pop()
            if index in seen:
                raise InputError(f"{self.path}: nodes.{index} has two parents, or is its own ancestor")
            seen.add(index)
            node = self.item(Node, "nodes", index)
            with np.errstate(all="ignore"):
                world = parent @ node.local_matrix()
            if not np.abs(world).max() <= np.finfo(np.float32).max:
                raise InputError(f"{self.path}: the transform of nodes.{index} overflows")
            yield node, world
            stack += [(child, world) for child in reversed(node.children)]

    def buffer_files(self) -> list[Path]:
        """The files that its buffers name."""
        uris = (self.item(_Buffer, "buffers", index).uri for index in range(self.length("buffers")))
        return [self._find(uri) for uri in uris if uri and not _is_data_uri(uri)]

    def _find(self, uri: str) -> Path:
        name = unquote(uri)
        # Some exporters do not escape a % in a name.
        is_literal = name != uri and os.path.lexists(self.path.parent / relative_name(uri, self.path))
        return find_beside(self.path, uri if is_literal else name)

    def _buffer(self, index: int) -> Uint8Array:
        if index not in self._buffers:
            self._buffers[index] = self._read_buffer(index)
        return self._buffers[index]

    def _read_buffer(self, index: int) -> Uint8Array:
        uri = self.item(_Buffer, "buffers", index).uri
        if uri is None:
            if index or self._bin_chunk is None:
                raise InputError(f"{self.path}: buffers.{index} has no data")
            return self._bin_chunk
        if not _is_data_uri(uri):
            return self._map_file(self._find(uri).resolve())
        try:
            return np.frombuffer(base64.b64decode(uri.partition(";base64,")[2], validate=True), np.uint8)
        except ValueError:
            raise InputError(f"{self.path}: the data: URI of buffers.{index} is not valid base64") from None

    def view(self, values: _Values, count: int, width: int, component_type: int) -> NDArray[Any]:
        """`(count, width)` stored components, checked against their buffer and not copied."""
        dtype = np.dtype(COMPONENT_TYPES[component_type])
        if values.buffer_view is None or not count:
            return np.broadcast_to(np.zeros((), dtype), (count, width))
        view = self.item(_BufferView, "bufferViews", values.buffer_view)
        data = self._buffer(view.buffer)[view.byte_offset :][: view.byte_length][values.byte_offset :]
        row = width * dtype.itemsize
        stride = view.byte_stride or row
        if stride < row or (count - 1) * stride + row > len(data):
            raise InputError(
                f"{self.path}: is truncated or damaged; bufferViews.{values.buffer_view} does not hold "
                f"{count:,} values of {row} bytes"
            )
        return np.ndarray((count, width), dtype, data, strides=(stride, dtype.itemsize))

    def stored(self, accessor: Accessor) -> NDArray[Any]:
        """An accessor's components as they are stored, without any sparse ones."""
        return self.view(accessor, accessor.count, TYPE_WIDTHS[accessor.type], accessor.component_type)

    def read(self, accessor: Accessor) -> NDArray[Any]:
        """An accessor's values, `(count, width)`, with sparse ones substituted and integers normalised."""
        values = self.stored(accessor)
        if sparse := accessor.sparse:
            problem = InputError(f"{self.path}: a sparse accessor has an index past its count")
            if sparse.count > accessor.count:
                raise problem
            rows = self.view(sparse.indices, sparse.count, 1, sparse.indices.component_type)[:, 0]
            if (rows >= accessor.count).any():
                raise problem
            values = values.copy()
            values[rows] = self.view(sparse.values, sparse.count, values.shape[1], accessor.component_type)
        if accessor.normalized and values.dtype.kind != "f":
            values = np.maximum(values / np.float32(np.iinfo(values.dtype).max), -1)
        return values


def _is_data_uri(uri: str) -> bool:
    return uri[:5].lower() == "data:"


def _map_file(path: Path) -> Uint8Array:
    """A file's bytes. A small one is read, as each mapping holds a file descriptor open."""
    small = path.stat().st_size < 2**22
    return np.fromfile(path, np.uint8) if small else np.asarray(np.memmap(path, np.uint8, "r"))
