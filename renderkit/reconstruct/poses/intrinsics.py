"""A last bundle adjustment with OpenCV's camera model, in place of the mappers' simple one."""

from collections import Counter

import pycolmap

from renderkit.io.threads import thread_count

# Eight parameters need this many images for each camera.
_MIN_IMAGES = 15
_ITERATIONS = 30
# An orbit leaves the aspect ratio and the principal point almost free, and they could drift for nothing.
_MIN_ERROR_GAIN = 0.03
# The furthest that the principal point moves, in image sides, and that fy / fx lies from 1.
_MAX_OFFSET = _MAX_ASPECT_CHANGE = 0.1


def refine_intrinsics(model: pycolmap.Reconstruction) -> pycolmap.Reconstruction:
    """The model with fx, fy, the principal point and four distortion terms refined, if that fits better."""
    counts = Counter(model.image(image_id).camera_id for image_id in model.reg_image_ids())
    if min(counts.values()) < _MIN_IMAGES:
        return model
    refined = pycolmap.Reconstruction(model)
    cameras = [refined.camera(camera_id) for camera_id in counts]
    for camera in cameras:
        focal, cx, cy, k1 = camera.params
        camera.model = pycolmap.CameraModelId.OPENCV
        camera.params = [focal, focal, cx, cy, k1, 0, 0, 0]
    options = pycolmap.BundleAdjustmentOptions(refine_principal_point=True, print_summary=False)
    options.ceres.loss_function_type = pycolmap.LossFunctionType.HUBER  # as in the global mapper
    options.ceres.solver_options.max_num_iterations = _ITERATIONS
    options.ceres.solver_options.num_threads = thread_count()
    pycolmap.bundle_adjustment(refined, options)
    is_better = _mean_error(refined) < (1 - _MIN_ERROR_GAIN) * _mean_error(model)
    return refined if is_better and all(map(_is_plausible, cameras)) else model


def _mean_error(model: pycolmap.Reconstruction) -> float:
    model.update_point_3d_errors()
    return model.compute_mean_reprojection_error()


def _is_plausible(camera: pycolmap.Camera) -> bool:
    fx, fy, cx, cy = camera.params[:4]
    offset = max(abs(cx / camera.width - 0.5), abs(cy / camera.height - 0.5))
    return bool(offset < _MAX_OFFSET and abs(fy / fx - 1) < _MAX_ASPECT_CHANGE)
