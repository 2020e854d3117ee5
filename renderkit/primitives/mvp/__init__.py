"""Boxes of voxels, marched along rays: the mixture of volumetric primitives."""
