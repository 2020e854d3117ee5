"""A picture as a hash grid and a small network."""
