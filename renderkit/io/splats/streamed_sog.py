"""A streamed SOG: a lod-meta.json, whose tree gives each level of detail as runs of splats in many SOGs."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeInt

from renderkit.errors import InputError
from renderkit.io.splats import sog
from renderkit.io.splats.data import Splats
from renderkit.io.splats.formats import Options
from renderkit.io.splats.manifest import Section, find_beside, parse_json, validate
from renderkit.limits import MAX_SOG_META_BYTES, check_bytes, check_count, check_splats_per_byte


class _Run(Section):
    file: NonNegativeInt
    offset: NonNegativeInt
    count: NonNegativeInt


class _Node(Section):
    children: tuple[Any, ...] = ()
    lods: dict[NonNegativeInt, _Run] = Field(default_factory=dict)


class _LodMeta(Section):
    filenames: list[str]
    tree: dict[str, Any]
    environment: str | None = None
    """A SOG of the distant splats, which belong to every level."""


def read(path: Path, options: Options) -> Splats:
    """Joins the finest level and the environment."""
    runs, environment = _find_runs(path)
    check_count(sum(run.count for in_file in runs.values() for run in in_file), path)
    size = sum(file.stat().st_size for file in {path, *referenced_files(path)})
    parts, decoded = [], 0
    for file, in_file in [*runs.items(), *((file, None) for file in environment)]:
        whole = sog.read(file, options)
        check_splats_per_byte(decoded := decoded + whole.count, size, path)
        parts.append(_select_runs(path, file, whole, in_file) if in_file else whole)
    if not parts:
        raise InputError(f"{path}: its tree lists no splats")
    check_count(sum(part.count for part in parts), path)
    return Splats.concatenate(parts, parts[0].antialiased, parts[0].blur)


def referenced_files(path: Path) -> list[Path]:
    runs, environment = _find_runs(path)
    return [file for meta in (*runs, *environment) for file in (meta, *sog.referenced_files(meta))]


def _find_runs(path: Path) -> tuple[dict[Path, list[_Run]], list[Path]]:
    """The finest level's runs by their SOG, and the environment's SOG if there is one."""
    check_bytes(path.stat().st_size, MAX_SOG_META_BYTES, path)
    meta = validate(_LodMeta, parse_json(path.read_bytes(), path), path)
    levels, nodes = defaultdict[int, list[_Run]](list), [meta.tree]
    while nodes:
        node = validate(_Node, nodes.pop(), path, "tree")
        nodes += reversed(node.children)
        for level, run in node.lods.items():
            levels[level].append(run)
    by_index = defaultdict[int, list[_Run]](list)
    for run in levels[min(levels, default=0)]:
        by_index[run.file].append(run)
    runs = defaultdict[Path, list[_Run]](list)
    for index, in_file in by_index.items():
        if index >= len(meta.filenames):
            raise InputError(f"{path}: refers to filenames.{index}, which it does not have")
        runs[find_beside(path, meta.filenames[index])] += in_file
    return runs, [find_beside(path, meta.environment)] if meta.environment else []


def _select_runs(path: Path, file: Path, splats: Splats, runs: list[_Run]) -> Splats:
    """The splats that the runs cover. They may not overlap, so a small file cannot stand for a huge one."""
    mask, end = np.zeros(splats.count, bool), 0
    for run in sorted((run for run in runs if run.count), key=lambda run: run.offset):
        if run.offset < end or run.offset + run.count > splats.count:
            raise InputError(
                f"{path}: its runs in {file} overlap, or pass that file's {splats.count:,} splats"
            )
        end = run.offset + run.count
        mask[run.offset : end] = True
    return splats if mask.all() else splats.select(mask)
