"""Files of point clouds: PLY, PCD, LAS, LAZ and rows of text."""

from renderkit.io.clouds.formats import is_cloud, read_cloud
from renderkit.io.clouds.model import Cloud

__all__ = ["Cloud", "is_cloud", "read_cloud"]
