"""Files of point clouds: PLY, PCD, LAS, LAZ and rows of text."""

from renderkit.io.clouds.formats import check_cloud_output, is_cloud, read_cloud, write_cloud
from renderkit.io.clouds.ignored import warn_of_undrawn
from renderkit.io.clouds.model import Cloud

__all__ = ["Cloud", "check_cloud_output", "is_cloud", "read_cloud", "warn_of_undrawn", "write_cloud"]
