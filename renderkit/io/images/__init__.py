"""Image files and colour management. formats.py has the table of formats.

`reader` and `writer` are the entry points. imageio decodes and encodes ordinary images, OpenImageIO those
that may hold more than 8 bits, and `pillow_backend` has what imageio cannot do.
"""
