"""An image as a multiresolution hash grid and a small MLP (Instant-NGP)."""
