"""A mixture of volumetric primitives (MVP; Lombardi et al., 2021): ray-marched boxes of voxels."""
