"""A run's folder: its checkpoint, its log and its results, and stopping and resuming a fit there."""
