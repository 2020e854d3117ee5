"""The compiled kernels. `make stub` writes this file from the bindings in csrc.

A submodule appears as a class with static members. A tensor is passed as a DLPack capsule of a contiguous
array; `In` marks one that the call only reads, and `Out` one that it may write.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from numpy import bool_, float32, int8, int16, int32, int64, uint8
from numpy.typing import NDArray

_DType = TypeVar("_DType")

class In(Generic[_DType]): ...
class Out(Generic[_DType]): ...

"""
renderkit's CPU and CUDA kernels. Arrays are contiguous, and the caller allocates them.
"""

cuda_version: str

cuda_architectures: str

simd: str

threaded: bool

tile_width: int

tile_height: int

max_tiles: int

max_isects: int

class Device:
    """The launch context of a call: where and how it runs."""

    def __init__(self, cuda_index: int, stream: int, threads: int, deterministic: bool) -> None:
        """
        `cuda_index` is negative for the CPU, `stream` is a cudaStream_t, and `threads` are the
        CPU's.
        """

class adam:
    """The fused Adam step."""

    alignment: int

    class Adam:
        """Fused Adam over the parameter groups of one flat buffer."""

        def __init__(
            self,
            device: Device,
            state: Out[float32],
            grads: In[float32],
            steps_taken: Out[int32],
            grad_scale: float,
            beta1: float,
            beta2: float,
            epsilon: float,
        ) -> None:
            """
            `state` is (3, size): parameters, exp_avg, exp_avg_sq. `grads` is (size + 1,), and a nonzero
            last float skips the step.
            """

        def add_param_group(
            self,
            end: int,
            activation: int,
            sparse: bool,
            lr: float,
            lr_final_factor: float,
            lr_scales: In[float32] | None,
            min_values: In[float32] | None,
            min_value: float,
            max_value: float,
            l1_weight: float,
            smooth_l1_weight: float,
        ) -> None:
            """
            Adds the floats up to `end` as a group. `activation` is 0 for none, 1 for exp and 2 for
            sigmoid. `lr_scales` and `min_values` have a factor on `lr` and a lower bound for each
            float, and are read at every step.
            """

        def prepare_step(self, step_number: int, lr_scale: float, progress: float) -> adam.Step:
            """
            Returns a step, numbered from 1, with each group's learning rate times `lr_scale *
            lr_final_factor ** progress`.
            """

    class Step:
        """One Adam step, with its learning rates and bias correction fixed."""

        def apply(self, device: Device) -> None:
            """
            Updates the parameters and moments in place, unless the skip flag is set.
            """

    @staticmethod
    def selective_step(
        device: Device,
        params: Out[float32],
        grads: In[float32],
        exp_avg: Out[float32],
        exp_avg_sq: Out[float32],
        visible: In[uint8],
        lr: float,
        beta1: float,
        beta2: float,
        epsilon: float,
    ) -> None:
        """
        Updates the rows that are `visible` and their moments in place, without bias correction.
        """

class codec:
    """Quantisation and entropy coding of 2D Gaussians, for .g2d files."""

    code_words: int

    min_sigma: float

    class Quantizer:
        """The lattice of a .g2d file."""

        def __init__(self, width: int, height: int, cell: int, step: float) -> None:
            """`cell` is in pixels, and `step` is that of the amplitudes."""

    @staticmethod
    def quantize(
        device: Device, quantizer: codec.Quantizer, gaussians: NDArray[float32], codes: NDArray[int32]
    ) -> None:
        """
        Writes the nearest `codes` (count, code_words) to a fit's packed `gaussians`. A code is four
        amplitudes, the minor size, the ratio, the angle, the cell's column and row, and x and y within
        it.
        """

    @staticmethod
    def dequantize(
        device: Device,
        quantizer: codec.Quantizer,
        codes: NDArray[int32],
        means: NDArray[float32],
        scales: NDArray[float32],
        angles: NDArray[float32],
        colors: NDArray[float32],
    ) -> None:
        """
        Writes a model's arrays for the codes. `colors` is (count, 4), in the file's basis.
        """

    @staticmethod
    def encode(
        device: Device,
        quantizer: codec.Quantizer,
        channels: int,
        codes: NDArray[int32],
        slice_rows: int,
        counts: Sequence[int],
    ) -> list[bytes]:
        """
        Returns the bytes of each slice of `slice_rows` rows of cells, which holds its `counts` of the
        codes. Those must come from `quantize`, in raster order of their cells.
        """

    @staticmethod
    def decode(
        device: Device,
        quantizer: codec.Quantizer,
        channels: int,
        codes: NDArray[int32],
        slice_rows: int,
        counts: Sequence[int],
        slices: Sequence[bytes],
    ) -> bool:
        """
        Writes the `codes`, which start as zeros, and returns whether each slice held its count in
        exactly its bytes.
        """

class gaussians2d:
    """2D Gaussian rasterisation and fitting."""

    saved_words_cpu: int

    saved_words_cuda: int

    order_extras: int

    class Rasterizer:
        """Renders the sum of 2D Gaussians into a batch of images."""

        def __init__(
            self,
            device: Device,
            means: In[float32],
            shapes: In[float32],
            colors: In[float32],
            images: int,
            count: int,
            channels: int,
            width: int,
            height: int,
            cutoff: float,
            sigma_rho: bool,
            window: float,
        ) -> None:
            """
            The arrays are (images, count, ...). `shapes` holds Cholesky factors in pixels, or GSASR's
            form with `sigma_rho`. `cutoff` is in sigmas.
            """

        def forward_bytes(self) -> int:
            """Returns the bytes of the scratch of `forward`."""

        def backward_bytes(self) -> int:
            """Returns the bytes of the scratch of `backward`, which is 0 on CUDA."""

        def forward(self, scratch: Out[uint8], image: Out[float32], order: Out[int32]) -> None:
            """
            Writes `image` (images, height, width, channels), and saves the sorted Gaussians in `order`.
            """

        def backward(
            self,
            scratch: Out[uint8] | None,
            grad_image: In[float32],
            order: In[int32],
            grad_means: Out[float32],
            grad_shapes: Out[float32],
            grad_colors: Out[float32],
        ) -> None:
            """
            Writes the three gradients, given the image's and the `order` that `forward` saved.
            """

    lr_scale_per_color: float

    @staticmethod
    def spawn(
        device: Device,
        pixels: In[int32],
        sample_density: In[float32],
        values: In[float32],
        gaussians: Out[float32],
        overlap: float,
        min_sigma: float,
        max_sigma: float,
        color_gain: float,
    ) -> None:
        """
        Writes `gaussians` (count, 5 + channels), one on each of the flat indices `pixels`, coloured
        from `values` (channels, height, width).
        """

    @staticmethod
    def pack(
        device: Device,
        means: Out[float32],
        scales: Out[float32],
        angles: Out[float32],
        colors: Out[float32],
        channel_scales: In[float32],
        gaussians: Out[float32],
        unpack: bool,
    ) -> None:
        """
        Writes `gaussians` (count, 5 + channels) from a model's arrays, or with `unpack` those from it.
        """

    @staticmethod
    def storage_keys(device: Device, gaussians: In[float32], cutoff: float, keys: Out[int32]) -> None:
        """
        Writes an int32 sort key for each Gaussian, by its tile and then its height.
        """

    @staticmethod
    def pyramid_sizes(channels: int, width: int, height: int, levels: int) -> tuple[int, int]:
        """
        Returns the number of atoms in a pyramid, and the floats of its scratch.
        """

    @staticmethod
    def rank_atoms(
        device: Device,
        residual: In[float32],
        levels: int,
        scratch: Out[float32],
        level_gain: float,
        temperature: float,
        seed: int,
        priorities: Out[float32],
    ) -> None:
        """
        Builds the pyramid of `residual` (channels, height, width) in `scratch`, and writes each atom's
        priority.
        """

    @staticmethod
    def spawn_atoms(
        device: Device,
        residual: In[float32],
        levels: int,
        scratch: Out[float32],
        atoms: In[int64],
        sigma: float,
        color_gain: float,
        gaussians: Out[float32],
    ) -> None:
        """
        Writes `gaussians` (count, 5 + channels) for these atoms of the pyramid that `rank_atoms` built.
        """

    class SubpixelSettings:
        """The weights in the loss of a subpixel step."""

        def __init__(self, flat_weight: float, edge_weight: float, flat_contrast: float) -> None:
            """
            The weight is midway between the two where the nearest pixels differ by `flat_contrast`.
            """

    @staticmethod
    def subpixel_target(
        device: Device,
        image: In[float32],
        mask: In[float32] | None,
        dx: int,
        dy: int,
        settings: gaussians2d.SubpixelSettings,
        values: Out[float32],
        weights: Out[float32],
    ) -> None:
        """
        Writes `image` (channels, height, width) at an offset in half pixels, and the weights of those
        `values`.
        """

    class RateSettings:
        """The rate term of the fused fit, and the lattice it rounds to."""

        def __init__(
            self,
            quantizer: codec.Quantizer,
            amplitude_weight: float,
            amplitude_floor: float,
            chroma_weight: float,
            chroma_floor: float,
            area_weight: float,
            ratio_weight: float,
            lr_power: float,
            lr_amplitude: float,
        ) -> None:
            """
            The weights are in squared quantisation steps, and the floors in steps.
            """

    class FitSettings:
        """The hyperparameters of the fused fit."""

        def __init__(
            self,
            position_lr: float,
            shape_lr: float,
            luma_lr: float,
            chroma_lr: float,
            full_lr_area: float,
            min_color_lr_scale: float,
            beta1: float,
            beta2: float,
            min_sigma: float,
            max_sigma: float,
            cutoff: float,
            subpixel: gaussians2d.SubpixelSettings,
        ) -> None:
            """
            `position_lr` and `cutoff` are in sigmas, the sigmas and the area in pixels, and the
            colours' learning rates in units of the target's peak.
            """

    class FusedFit:
        """
        Fits 2D Gaussians to an image: render, squared error, gradient and Adam in native code.
        """

        def __init__(
            self,
            device: Device,
            target: In[float32],
            weights: In[float32] | None,
            high_precision: bool,
            settings: gaussians2d.FitSettings,
            rate: gaussians2d.RateSettings | None,
            capacity: int,
        ) -> None:
            """
            `target` is (1 to 4 channels, height, width), within -1 to 1, and `weights` (height, width).
            `capacity` is the largest count of Gaussians.
            """

        def workspace_bytes(self, device: Device) -> int:
            """Returns the bytes of the workspace that `load` needs."""

        def load(
            self,
            device: Device,
            workspace: Out[uint8],
            gaussians: Out[float32],
            moments: Out[float32],
            size_classes: Out[int32],
            frozen: Out[int32] | None,
            step: int,
        ) -> None:
            """
            Adopts `gaussians` (count, 5 + channels), Adam's `moments` (2, count, 5 + channels) and
            `size_classes` (count,), and renders them. With a rate, `frozen` (count,) marks those that
            have been rounded.
            """

        def run_steps(self, device: Device, plans: NDArray[float32]) -> None:
            """
            Takes a step in place for each row of `plans`, a float32 CPU array: the factor on the
            learning rates, the signs of x and y of any subpixel step that follows, and any tolerance
            for rounding.
            """

        def residual(self, device: Device, out: Out[float32]) -> None:
            """Writes the render minus the target to `out` (channels, height, width)."""

class gaussians3d:
    """3D Gaussian splatting."""

    splat_size: int

    depth_column: int

    opacity_column: int

    state_planes: int

    class Projector:
        """
        Projects 3D Gaussians to splats and evaluates their SH, for `scenes * views` images.
        """

        def __init__(
            self,
            device: Device,
            means: In[float32],
            quats: In[float32] | None,
            scales: In[float32],
            opacities: In[float32],
            base_colors: In[float32] | None,
            sh: In[Any] | None,
            viewmats: In[float32],
            intrinsics: In[float32],
            scenes: int,
            views: int,
            count: int,
            sh_row_size: int,
            width: int,
            height: int,
            camera_model: int,
            sh_degree: int,
            antialiased: bool,
            near: float,
            far: float,
            blur: float,
            radius_clip: float,
            with_extras: bool,
        ) -> None:
            """
            The Gaussians' arrays are (scenes, count, ...). Without `quats`, `scales` holds the
            covariances' upper triangles. `sh` may be 16-bit. `blur` is in square pixels.
            """

        def binning_bytes(self) -> int:
            """
            Returns the bytes of `binning`: the same as a rasteriser's `count_bytes`.
            """

        def forward(
            self,
            splats: Out[float32],
            colors: Out[float32] | None,
            means2d: Out[float32] | None,
            radii: Out[int32] | None,
            conics: Out[float32] | None,
            binning: Out[uint8] | None,
            skips_culled: bool,
        ) -> None:
            """
            Writes `splats` (images, count, splat_size), `colors` if there is SH, and the rest if
            `with_extras`. On CUDA, `binning` gets the depth keys, and culled splats may then be
            skipped.
            """

        def num_camera_partials(self) -> int:
            """Returns the number of partial sums of each camera's gradient."""

        def backward(
            self,
            grad_splats: In[float32],
            grad_colors: In[float32] | None,
            grad_means2d: In[float32] | None,
            grad_means: Out[float32] | None,
            grad_quats: Out[float32] | None,
            grad_scales: Out[float32] | None,
            grad_opacities: Out[float32] | None,
            grad_base_colors: Out[float32] | None,
            grad_sh: Out[float32] | None,
            grad_cameras: Out[float32] | None,
        ) -> None:
            """
            Reads the first three gradients and writes those of the rest that are given. `grad_cameras`
            is (images, partials, 25), zero on entry.
            """

    class Rasterizer:
        """Bins splats into tiles and alpha-composites them, front to back."""

        def __init__(
            self,
            device: Device,
            splats: In[float32],
            colors: In[float32],
            backgrounds: In[float32] | None,
            depth_limits: In[float32] | None,
            images: int,
            images_per_color_set: int,
            count: int,
            channels: int,
            width: int,
            height: int,
            raw_colors: bool,
            has_depth_keys: bool,
        ) -> None:
            """
            `splats` is (images, count, splat_size), and `colors` (images / images_per_color_set, count,
            channels). `raw_colors` culls splats whose colours are not finite. `has_depth_keys` says
            that the workspace is a projector's `binning`.
            """

        def count_bytes(self) -> int:
            """
            Returns the bytes of the workspace of `count_intersections` and the binning.
            """

        def count_intersections(self, workspace: Out[uint8]) -> int:
            """
            Sorts the splats by depth and returns the capacity that the tile lists need. Waits for the
            device.
            """

        def bin_sizes(self, num_isects: int) -> tuple[int, int]:
            """
            Returns the int32 length of the tile lists, and the bytes of the binning's scratch.
            """

        def bin(self, workspace: Out[uint8], scratch: Out[uint8], lists: Out[int32]) -> None:
            """
            Writes the tile lists, from the workspace that `count_intersections` filled.
            """

        def bin_with_capacity(
            self, workspace: Out[uint8], scratch: Out[uint8], lists: Out[int32], max_isects: Out[int64]
        ) -> None:
            """
            Counts and bins without waiting for the device. Raises `max_isects` to the capacity needed,
            and leaves the lists empty if they are too small.
            """

        def segment_bytes(self) -> int:
            """
            Returns the bytes of `segments`, which may be 0. With them, `backward` splits long lists.
            """

        def forward(
            self,
            lists: Out[int32],
            color: Out[float32],
            alpha: Out[float32],
            depth: Out[float32] | None,
            states: Out[float32],
            segments: Out[uint8] | None,
        ) -> None:
            """
            Writes `color` (images, height, width, channels), `alpha`, `depth`, and the `state_planes`
            planes of `states` for `backward`.
            """

        def backward_bytes(self, lists: Out[int32]) -> int:
            """Returns the bytes of the scratch of `backward`, which may be 0."""

        def backward(
            self,
            scratch: Out[uint8] | None,
            grad_color: In[float32] | None,
            grad_alpha: In[float32] | None,
            grad_depth: In[float32] | None,
            states: In[float32],
            segments: Out[uint8] | None,
            lists: Out[int32],
            grad_splats: Out[float32],
            grad_colors: Out[float32] | None,
            absgrad: Out[float32] | None,
        ) -> None:
            """
            Writes the gradients of the splats and their colours, and `absgrad` (images, count, 2).
            """

    class TrainStep:
        """The fused forward pass, loss and backward pass of 3D Gaussians."""

        def __init__(
            self,
            device: Device,
            params: Sequence[Out[float32]],
            grads: Sequence[Out[float32]],
            exposure: In[float32] | None,
            grad_exposure: Out[float32] | None,
            max_isects: Out[int64],
            overflowed: Out[float32],
            antialiased: bool,
            near: float,
            far: float,
            blur: float,
        ) -> None:
            """
            `params` and `grads` are each means, quats, scales, opacities, base colours and SH, with a
            row for each Gaussian. `exposure` is (views, 2, 3).
            """

        def workspace_bytes(
            self, device: Device, width: int, height: int, capacity: int, with_surfaces: bool
        ) -> int:
            """
            Returns the bytes of the workspace for one view with up to `capacity` intersections.
            """

        def forward_backward(
            self,
            photo: ssim.PhotometricLoss,
            surface: surface_loss.SurfaceLoss | None,
            flatness: float,
            view: int,
            viewmat: In[float32],
            intrinsics: In[float32],
            camera_model: int,
            sh_degree: int,
            workspace: Out[uint8],
            capacity: int,
            adam_step: adam.Step | None,
        ) -> None:
            """
            Overwrites `grads` and `grad_exposure` for one view, and sets `overflowed` if the tile lists
            overflow. The SH group of `adam_step` is applied instead of writing its gradient. `flatness`
            weights the mean of the smallest scales.
            """

    class NoiseInjector:
        """The MCMC position noise of one set of 3D Gaussians."""

        def __init__(
            self,
            device: Device,
            means: Out[float32],
            quats: In[float32],
            scales: In[float32],
            opacities: In[float32],
            skip: In[float32],
        ) -> None:
            """Takes arrays with a row for each Gaussian, and the one float `skip`."""

        def inject(self, device: Device, seed: int, noise_scale: float) -> None:
            """
            Adds noise to the means of nearly transparent Gaussians, unless `skip` is set.
            """

    class SphericalHarmonics:
        """Evaluates SH of up to degree 4, of any channel count."""

        def __init__(
            self,
            device: Device,
            dirs: In[float32],
            coeffs: In[Any],
            masks: In[bool_] | None,
            scenes: int,
            views: int,
            count: int,
            stored: int,
            channels: int,
            degree: int,
        ) -> None:
            """
            `dirs` is (scenes, views, count, 3), and `coeffs` (scenes, count, stored, channels), which
            may be 16-bit.
            """

        def forward(self, values: Out[float32]) -> None:
            """
            Writes `values` (scenes, views, count, channels), with zeros where `masks` is false.
            """

        def backward(
            self, grad_values: In[float32], grad_dirs: Out[float32] | None, grad_coeffs: Out[float32] | None
        ) -> None:
            """Writes the gradients that are given, in float32."""

    @staticmethod
    def covariances(device: Device, quats: In[float32], scales: In[float32], covars: Out[float32]) -> None:
        """Writes the covariances' upper triangles, (N, 6)."""

    @staticmethod
    def covariances_backward(
        device: Device,
        quats: In[float32],
        scales: In[float32],
        grad_covars: In[float32],
        grad_quats: Out[float32],
        grad_scales: Out[float32],
    ) -> None:
        """Writes the gradients of `quats` and `scales`."""

class hashgrid:
    """The multiresolution hash encoding."""

    @staticmethod
    def level_resolution(level: int, per_level_scale: float, base_resolution: float) -> float:
        """
        Returns the number of grid vertices along each axis of a level, as a float.
        """

    class Encoder:
        """
        One call of the multiresolution hash encoding, which holds its input arrays.
        """

        def __init__(
            self,
            device: Device,
            x: In[float32],
            directions: In[float32] | None,
            batch: int,
            points: int,
            dimensions: int,
            channels: int,
            shared_table: bool,
            offsets: Sequence[int],
            per_level_scale: float,
            base_resolution: float,
            tiled: bool,
        ) -> None:
            """
            Takes x and optional directions, (batch, points, dimensions), and levels + 1 row offsets.
            With directions, each result is differentiated along them.
            """

        def forward(self, tables: In[Any], features: Out[float32]) -> None:
            """
            Writes the features, (batch, points, levels * channels), of tables ([batch,] rows,
            channels).
            """

        def backward_points(self, tables: In[Any], grad_features: In[float32], grad_x: Out[float32]) -> None:
            """Writes `grad_x`."""

        def scratch_bytes(self) -> int:
            """Returns the bytes of `scratch` for `backward_tables`."""

        def backward_tables(
            self, scratch: Out[uint8] | None, grad_features: In[float32], grad_tables: Out[float32]
        ) -> None:
            """
            Adds to the zeroed `grad_tables`, which is float32 for any type of table.
            """

class mvp:
    """Ray marching of a mixture of volumetric primitives."""

    max_primitives: int

    max_steps: int

    max_stride: int

    rays_per_partial: int

    class RayMarcher:
        """One call of MVP ray marching, which holds its input arrays."""

        def __init__(
            self,
            device: Device,
            positions: In[float32],
            rotations: In[float32],
            inverse_scales: In[float32],
            templates: In[float32],
            warps: In[float32] | None,
            origins: In[float32] | None,
            directions: In[float32] | None,
            spans: In[float32] | None,
            viewmats: In[float32] | None,
            intrinsics: In[float32] | None,
            depth_limits: In[float32] | None,
            layouts: In[int32] | None,
            splats: In[float32] | None,
            splat_colors: In[float32] | None,
            tile_lists: Out[int32] | None,
            scenes: int,
            count: int,
            images: int,
            width: int,
            height: int,
            camera_model: int,
            step_size: float,
            fade_scale: float,
            fade_exponent: float,
            volume_radius: float,
            near: float,
            far: float,
            for_backward: bool,
        ) -> None:
            """
            Takes `count` primitives a scene, with templates (..., Z, Y, X, 4), and either rays or
            cameras.
            """

        def forward_bytes(self) -> tuple[int, int]:
            """Returns the bytes of `saved` and of `scratch` that `forward` needs."""

        def backward_bytes(
            self,
            needs_poses: bool,
            needs_templates: bool,
            needs_warps: bool,
            needs_rays: bool,
            needs_cameras: bool,
            needs_splats: bool,
        ) -> int:
            """
            Returns the bytes of `scratch` that `backward` needs for these gradients.
            """

        def forward(
            self,
            scratch: Out[uint8],
            color: Out[float32],
            alpha: Out[float32],
            depth: Out[float32],
            saved: Out[uint8],
        ) -> None:
            """
            Builds the BVH and marches the rays into color (images, H, W, 3), alpha and depth (images,
            H, W).
            """

        def backward(
            self,
            scratch: Out[uint8],
            saved: Out[uint8],
            grad_color: In[float32] | None,
            grad_alpha: In[float32] | None,
            grad_depth: In[float32] | None,
            grad_positions: Out[float32] | None,
            grad_rotations: Out[float32] | None,
            grad_inverse_scales: Out[float32] | None,
            grad_templates: Out[float32] | None,
            grad_warps: Out[float32] | None,
            grad_origins: Out[float32] | None,
            grad_directions: Out[float32] | None,
            grad_spans: Out[float32] | None,
            grad_camera_partials: Out[float32] | None,
            grad_splats: Out[float32] | None,
            grad_splat_colors: Out[float32] | None,
        ) -> None:
            """
            Writes each input gradient that is not None. Those of grids and splats must be zero on
            entry.
            """

class pointops:
    """kNN search, farthest-point sampling and grouping."""

    @staticmethod
    def knn(
        device: Device,
        points: In[float32],
        point_sizes: tuple[In[int32] | None, int, int, int],
        queries: In[float32] | None,
        query_sizes: tuple[In[int32] | None, int, int, int],
        k: int,
        padded: bool,
        index: Out[int32],
        distance: Out[float32],
        allocate: Callable[..., Any],
    ) -> None:
        """
        Writes each query's k nearest points to index and distance, (queries, k); None is a self-query.
        """

    @staticmethod
    def farthest_point_sample(
        device: Device,
        points: In[float32],
        point_sizes: tuple[In[int32] | None, int, int, int],
        sample_sizes: tuple[In[int32] | None, int, int, int],
        index: Out[int32],
        allocate: Callable[..., Any],
    ) -> None:
        """
        Writes each cloud's farthest point samples to index. Sizes are (ends, count, total, max_size).
        """

    @staticmethod
    def find_neighbors(
        device: Device,
        points: In[float32],
        queries: In[float32],
        k: int,
        norm: int,
        radius: float | None,
        index: Out[int32],
        allocate: Callable[..., Any],
    ) -> None:
        """
        Writes each query's k nearest points to index, or with a radius the first k inside it.
        """

    @staticmethod
    def brute_force_fps(
        device: Device, points: In[float32], count: int, index: Out[int32], allocate: Callable[..., Any]
    ) -> None:
        """
        Writes the farthest point samples of (clouds, size, dims) to index, (clouds, count).
        """

    @staticmethod
    def neighbor_distances(
        device: Device,
        points: In[float32],
        queries: In[float32],
        index: In[int32],
        k: int,
        norm: int,
        distance: Out[float32],
    ) -> None:
        """
        Writes the L1 or squared L2 distance from each query to the k points of its index.
        """

    @staticmethod
    def neighbor_distances_backward(
        device: Device,
        points: In[float32],
        queries: In[float32],
        index: In[int32],
        k: int,
        norm: int,
        grad_distance: In[float32],
        grad_queries: Out[float32] | None,
        grad_neighbors: Out[float32] | None,
    ) -> None:
        """
        Writes the gradients of the queries, and of their neighbours as (queries, k, dims).
        """

    class Grouper:
        """One call of grouping: a gather of feature rows by neighbour index."""

        def __init__(
            self, device: Device, index: In[int32], tables: int, rows: int, channels: int, lists: int, k: int
        ) -> None:
            """
            Takes an int32 index (tables, lists, k) into features (tables, rows, channels).
            """

        def workspace_bytes(self) -> int:
            """Returns the bytes of `workspace`, which may be None if that is 0."""

        def accumulator_bytes(self) -> int:
            """Returns the bytes of `accumulators`, which may be None if that is 0."""

        def forward(
            self,
            workspace: Out[uint8] | None,
            features: In[float32],
            min_index: int,
            grouped: Out[float32],
            flag: Out[int32] | None,
        ) -> bool:
            """
            Writes grouped (tables, lists, k, channels). Returns whether every index is in [min_index,
            rows).
            """

        def backward(
            self,
            workspace: Out[uint8] | None,
            accumulators: Out[uint8] | None,
            grad_grouped: In[float32],
            grad_features: Out[float32],
        ) -> None:
            """Overwrites `grad_features` with the scatter-added `grad_grouped`."""

class points:
    """Point rasterisation and compositing."""

    primitives_per_partial: int

    @staticmethod
    def num_details(slots: int) -> int:
        """Returns the floats of `details` for each pixel."""

    class Rasterizer:
        """One call of the point rasteriser. Radii are in pixels."""

        def __init__(
            self,
            device: Device,
            positions: In[float32],
            radii: In[float32],
            features: In[float32],
            opacities: In[float32] | None,
            backgrounds: In[float32] | None,
            viewmats: In[float32],
            intrinsics: In[float32],
            images: int,
            count: int,
            channels: int,
            width: int,
            height: int,
            camera_model: int,
            slots: int,
            near: float,
            far: float,
            for_backward: bool,
            mode: float,
        ) -> None:
            """
            Takes arrays of shape (images, count, ...). Each pixel lists its `slots` nearest hits.
            """

        def forward_bytes(self) -> tuple[int, int]:
            """Returns the bytes of `saved` and of the scratch of `forward`."""

        def backward_bytes(self) -> int:
            """Returns the bytes of the scratch of `backward`."""

        def forward(
            self,
            scratch: Out[uint8],
            color: Out[float32],
            alpha: Out[float32],
            depth: Out[float32],
            indices: Out[int32] | None,
            depths: Out[float32] | None,
            details: Out[float32] | None,
            saved: Out[uint8],
        ) -> None:
            """
            Writes `color` (images, height, width, channels), `alpha`, `depth`, and the hit lists if
            given.
            """

        def backward(
            self,
            scratch: Out[uint8],
            saved: Out[uint8],
            grad_color: In[float32] | None,
            grad_alpha: In[float32] | None,
            grad_depth: In[float32] | None,
            grad_depths: In[float32] | None,
            grad_details: In[float32] | None,
            grad_positions: Out[float32] | None,
            grad_radii: Out[float32] | None,
            grad_features: Out[float32] | None,
            grad_opacities: Out[float32] | None,
            transmittance: Out[float32] | None,
            grad_cameras: Out[float32] | None,
            pixel_counts: Out[float32] | None,
        ) -> None:
            """
            Writes the arrays given from `grad_positions` on; `grad_cameras` is (images, partials, 25).
            """

class sampling:
    """Stratified sampling of pixels from a density."""

    num_totals: int

    @staticmethod
    def error_density(
        device: Device,
        residual: In[float32],
        target: In[float32],
        highlight_level: float,
        density: Out[float32],
    ) -> None:
        """
        Writes a `density` (H, W) from 0 to 1, for a `residual` and a `target` of shape (C, H, W).
        """

    @staticmethod
    def build_pdf(
        device: Device,
        density: In[float32],
        curve: In[int32],
        num_samples: int,
        pdf: Out[int64],
        totals: Out[int64],
    ) -> None:
        """
        Writes each pixel's int64 mass in the order of `curve`. `totals` is `num_totals` of scratch.
        """

    @staticmethod
    def sample_inverse_cdf(
        device: Device,
        cdf: In[int64],
        curve: In[int32],
        offset: float,
        samples: Out[int32],
        sample_density: Out[float32],
    ) -> None:
        """
        Writes stratified pixel indices, and the samples per pixel at each. `offset` is in [0, 1).
        """

class spheres:
    """Sphere rendering with Pulsar's blending function."""

    primitives_per_partial: int

    @staticmethod
    def num_details(slots: int) -> int:
        """Returns the floats of `details` for each pixel."""

    class Rasterizer:
        """One call of the sphere renderer. Radii are in world units."""

        def __init__(
            self,
            device: Device,
            positions: In[float32],
            radii: In[float32],
            features: In[float32],
            opacities: In[float32] | None,
            backgrounds: In[float32] | None,
            viewmats: In[float32],
            intrinsics: In[float32],
            images: int,
            count: int,
            channels: int,
            width: int,
            height: int,
            camera_model: int,
            slots: int,
            near: float,
            far: float,
            for_backward: bool,
            gamma: float,
            background_depth: float,
            true_outlines: float,
        ) -> None:
            """
            Takes arrays of shape (images, count, ...). Each pixel lists its `slots` nearest hits.
            """

        def forward_bytes(self) -> tuple[int, int]:
            """Returns the bytes of `saved` and of the scratch of `forward`."""

        def backward_bytes(self) -> int:
            """Returns the bytes of the scratch of `backward`."""

        def forward(
            self,
            scratch: Out[uint8],
            color: Out[float32],
            alpha: Out[float32],
            depth: Out[float32],
            indices: Out[int32] | None,
            depths: Out[float32] | None,
            details: Out[float32] | None,
            saved: Out[uint8],
        ) -> None:
            """
            Writes `color` (images, height, width, channels), `alpha`, `depth`, and the hit lists if
            given.
            """

        def backward(
            self,
            scratch: Out[uint8],
            saved: Out[uint8],
            grad_color: In[float32] | None,
            grad_alpha: In[float32] | None,
            grad_depth: In[float32] | None,
            grad_depths: In[float32] | None,
            grad_details: In[float32] | None,
            grad_positions: Out[float32] | None,
            grad_radii: Out[float32] | None,
            grad_features: Out[float32] | None,
            grad_opacities: Out[float32] | None,
            transmittance: Out[float32] | None,
            grad_cameras: Out[float32] | None,
            pixel_counts: Out[float32] | None,
        ) -> None:
            """
            Writes the arrays given from `grad_positions` on; `grad_cameras` is (images, partials, 25).
            """

class ssim:
    """Fused SSIM and the photometric loss."""

    loss_unit: float

    class Ssim:
        """One call of the SSIM op."""

        def __init__(
            self,
            device: Device,
            a: In[float32],
            b: In[float32],
            images: int,
            height: int,
            width: int,
            channels: int,
            data_range: float,
        ) -> None:
            """Takes two batches of shape (images, height, width, channels)."""

        def num_windows(self) -> float:
            """Returns the windows in one image, over all channels."""

        def num_partials(self) -> int:
            """Returns the number of partial sums in the batch."""

        def forward(self, partials: Out[float32]) -> None:
            """Writes partial sums of 1 - SSIM, the same number for each image."""

        def backward(self, grad_ssim: In[float32], grad_a: Out[float32]) -> None:
            """Writes the gradient of `a`, from that of each image's mean SSIM."""

    class PhotometricLoss:
        """A weighted sum of L2, L1 and 1 - SSIM against one image."""

        def __init__(
            self,
            device: Device,
            target: In[uint8],
            mask: In[uint8] | None,
            background: In[float32],
            losses: Out[int64],
            l2: float,
            l1: float,
            ssim: float,
        ) -> None:
            """
            Takes a uint8 `target`, (H, W, 3) or premultiplied (H, W, 4), and a uint8 `mask` (H, W).
            """

        def loss_and_grad(self, rendered: In[float32], grad_rendered: Out[float32]) -> None:
            """
            Writes the gradient (H, W, 3), and the loss and the MSE to `losses` in units of `loss_unit`.
            """

class surface_loss:
    """The losses on rendered normals and depth."""

    class SurfaceLoss:
        """The losses on one view's rendered normals and depth."""

        def __init__(
            self,
            device: Device,
            views: Sequence[tuple[In[int16], In[float32], In[float32], int]],
            patch_stride: int,
            patch_offset: int,
            depth_prior: In[float32] | None,
            depth_kind: int,
            scene_scale: float,
            normal_prior: In[float32] | None,
            loss: Out[int64],
            normal_consistency: float,
            patch_consistency: float,
            depth: float,
            normal: float,
        ) -> None:
            """
            `views` are the view and then its neighbours, each as int16 grey levels, a view matrix, K
            and a camera model. The last four are weights.
            """

        def scratch_bytes(self) -> int:
            """Returns the bytes of the scratch of `loss_and_grad`."""

        def loss_and_grad(
            self, surface: In[float32], alpha: In[float32], grad: Out[float32], scratch: Out[uint8]
        ) -> None:
            """
            Adds to `loss`, and writes the gradient of `surface`: (H, W, 4), normals and then depth.
            """

class tsdf:
    """
    Fusion of depth maps into a sparse TSDF, and of colours onto its surface.
    """

    brick_cells: int

    voxel_floats: int

    normal_scale: float

    class DepthMap:
        """One view's surface, for fusion."""

        def __init__(
            self,
            device: Device,
            depths: In[float32],
            normals: In[int8],
            viewmat: In[float32],
            intrinsics: In[float32],
            camera_model: int,
            truncation: float,
        ) -> None:
            """
            `depths` is (H, W), with zero for unknown, and `normals` (H, W, 3), times `normal_scale`.
            """

        def integrate(self, bricks: In[int32], voxel_size: float, voxels: Out[float32]) -> None:
            """
            Adds to `voxels`, (N, 9, 9, 9, voxel_floats). `bricks` is (N, 3), in int32.
            """

        def add_colors(
            self, image: In[float32], points: In[float32], normals: In[float32], sums: Out[float32]
        ) -> None:
            """
            Adds to `sums`, (N, 4), the weighted colour and the weight of each point that the view sees.
            """
