"""Triangle meshes, and writing them as .glb, .ply or .obj through trimesh."""

import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from renderkit.errors import InputError, join_alternatives
from renderkit.extras import import_optional
from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.io.images.profiles import to_linear_srgb
from renderkit.io.writing import OutputPolicy, atomic_write

MESH_SUFFIXES = (".glb", ".ply", ".obj")
TEXTURED_SUFFIXES = (".glb", ".obj")
# trimesh writes floats only for an attribute of the caller's own.
_COLOR_ATTRIBUTE = "_COLOR"


@dataclass(frozen=True)
class Mesh:
    """A triangle mesh whose faces wind anticlockwise, seen from outside."""

    vertices: Float64Array
    """`(V, 3)`."""
    faces: NDArray[np.int64]
    """`(F, 3)`."""
    normals: Float64Array | None = None
    """`(V, 3)`."""
    colors: NDArray[np.float32] | None = None
    """`(V, 3)`: sRGB from 0 to 1."""
    uvs: NDArray[np.float32] | None = None
    """`(V, 2)`, from the texture's lower left corner."""
    texture: NDArray[np.uint8] | None = None
    """`(H, W, 3)`: sRGB."""

    def select_faces(self, keep: NDArray[np.bool_]) -> "Mesh":
        """The bare mesh of these faces, without the vertices that none of them uses."""
        faces, is_used = self.faces[keep], np.zeros(len(self.vertices), bool)
        is_used[faces] = True
        return Mesh(self.vertices[is_used], (is_used.cumsum() - 1)[faces])

    def with_normals(self) -> "Mesh":
        """The mesh with the area-weighted mean of its faces' normals at each vertex."""
        first, second, third = (self.vertices[corner] for corner in self.faces.T)
        areas = np.cross(second - first, third - first)
        sums = np.stack(
            [np.bincount(self.faces.ravel(), axis.repeat(3), len(self.vertices)) for axis in areas.T], 1
        )
        sums[~sums.any(1)] = 0, 1, 0
        return replace(self, normals=sums / np.linalg.norm(sums, axis=1, keepdims=True))

    def transformed(self, transform: Similarity) -> "Mesh":
        normals = None if self.normals is None else self.normals @ transform.rotation_matrix().T
        return replace(self, vertices=transform.apply(self.vertices), normals=normals)


def mesh_files(path: Path, *, textured: bool) -> list[Path]:
    """The files that a mesh is written to: the path, and for a textured .obj its material and its image."""
    if path.suffix.lower() not in MESH_SUFFIXES:
        raise InputError(f"{path}: a mesh is a {join_alternatives(MESH_SUFFIXES)} file")
    if not (textured and path.suffix.lower() == ".obj"):
        return [path]
    stem = re.sub(r"[^\w.-]", "_", path.stem)  # an .obj has no way to quote a name
    return [path, path.with_name(f"{stem}.mtl"), path.with_name(f"{stem}.texture.png")]


def write_mesh(path: Path, mesh: Mesh, policy: OutputPolicy) -> list[Path]:
    """Writes a mesh in the format of the path's suffix. No file is replaced until all are written."""
    paths = mesh_files(path, textured=mesh.texture is not None)
    with ExitStack() as stack:
        temporaries = [stack.enter_context(atomic_write(file, policy)) for file in paths]
        for temporary, data in zip(temporaries, _encode(mesh, paths), strict=True):
            temporary.write_bytes(data)
    return paths


def _encode(mesh: Mesh, paths: list[Path]) -> list[bytes]:
    trimesh, suffix = import_optional("trimesh", "writing a mesh"), paths[0].suffix.lower()
    shape = trimesh.Trimesh(mesh.vertices, mesh.faces, vertex_normals=mesh.normals, process=False)
    materials, white = trimesh.visual.material, (255, 255, 255, 255)
    if mesh.texture is not None:
        image = Image.fromarray(mesh.texture)
        if suffix == ".glb":  # glTF's default material is a metal
            material = materials.PBRMaterial(baseColorTexture=image, metallicFactor=0.0, roughnessFactor=1.0)
        else:
            material = materials.SimpleMaterial(
                image, diffuse=white, specular=(0, 0, 0, 255), name=paths[2].stem
            )
        shape.visual = trimesh.visual.TextureVisuals(mesh.uvs, material)
    elif mesh.colors is not None and suffix == ".glb":  # glTF's are linear, so 8 bits would band the shadows
        shape.vertex_attributes[_COLOR_ATTRIBUTE] = to_linear_srgb(mesh.colors[None].clip(0, 1), None)[0]
    elif mesh.colors is not None:
        shape.visual.vertex_colors = np.rint(255 * mesh.colors.clip(0, 1)).astype(np.uint8)
    if suffix == ".glb":
        return [shape.export(file_type="glb", include_normals=True, tree_postprocessor=_use_vertex_colors)]
    if suffix == ".ply":
        return [shape.export(file_type="ply", vertex_normal=True)]
    text, files = trimesh.exchange.obj.export_obj(
        shape,
        include_normals=True,
        return_texture=True,
        mtl_name=paths[1].name if paths[1:] else None,
        header=None,
    )
    return [text.encode(), *(files[file.name] for file in paths[1:])]


def _use_vertex_colors(tree: dict[str, Any]) -> None:
    """Names a glTF's vertex colours, and adds a matte material, without which viewers show a dark metal."""
    primitive = tree["meshes"][0]["primitives"][0]
    if _COLOR_ATTRIBUTE in (attributes := primitive["attributes"]):
        attributes["COLOR_0"], primitive["material"] = attributes.pop(_COLOR_ATTRIBUTE), 0
        tree["materials"] = [{"pbrMetallicRoughness": {"metallicFactor": 0.0}}]
