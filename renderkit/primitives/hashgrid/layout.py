"""The levels' resolutions, and the division of the table's rows among the levels."""

from itertools import accumulate

from renderkit.ops.hashgrid import MAX_RESOLUTION
from renderkit.ops.native import kernels
from renderkit.primitives.hashgrid.schema import HashGridSpec


def resolve_growth(spec: HashGridSpec) -> HashGridSpec:
    """Checks `growth`, or defaults it so that the finest level has a vertex on each pixel's centre.

    That takes a resolution of one more than the pixels.
    """
    assert spec.size
    if spec.growth:
        if spec.base_resolution * spec.growth ** (spec.levels - 1) > MAX_RESOLUTION:
            raise ValueError(
                f"`growth` takes the last of {spec.levels} levels past a resolution of {MAX_RESOLUTION:,}"
            )
        return spec
    finest = max(spec.size) + 1
    single_level = spec.levels == 1 and "base_resolution" not in spec.model_fields_set
    base = finest if single_level else min(spec.base_resolution, finest)
    growth = (finest / base) ** (1 / max(spec.levels - 1, 1))
    return spec.model_copy(update={"base_resolution": float(base), "growth": growth})


def vertex_counts(spec: HashGridSpec) -> list[int]:
    """Each level's number of vertices: the rows with which it is dense and needs no hash."""
    assert spec.growth is not None
    return [
        int(kernels.hashgrid.level_resolution(k, spec.growth, spec.base_resolution)) ** 2
        for k in range(spec.levels)
    ]


def resolve_layout(spec: HashGridSpec, rows: int) -> HashGridSpec:
    """Fills in `growth` and `offsets` for a table of `rows` rows.

    Each level takes an even part of the rows that are left, or fewer if it is dense with fewer.
    """
    if spec.offsets:
        if "levels" in spec.model_fields_set and len(spec.offsets) != spec.levels + 1:
            raise ValueError(
                f"{spec.levels} `levels` need {spec.levels + 1} `offsets`, got {len(spec.offsets)}"
            )
        if spec.offsets != sorted(set(spec.offsets)) or spec.offsets[-1] != rows:
            raise ValueError(f"`offsets` must rise, and end at the table's {rows} rows")
        return resolve_growth(spec.model_copy(update={"levels": len(spec.offsets) - 1}))
    if rows < spec.levels:
        raise ValueError(f"the table has {rows} row(s), and each of the {spec.levels} `levels` needs one")
    spec, sizes = resolve_growth(spec), [0]
    for level, vertices in enumerate(vertex_counts(spec)[:-1]):
        sizes.append(min(vertices, (rows - sum(sizes)) // (spec.levels - level)))
    return spec.model_copy(update={"offsets": [*accumulate(sizes), rows]})
