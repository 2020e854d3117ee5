"""Speed and memory, on seeded workloads: `python -m benchmarks --help`."""
