"""3D Gaussian splatting: anisotropic Gaussians, composited from front to back."""
