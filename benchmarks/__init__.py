"""Benchmarks. Run one from the root of the repository, as in `python -m benchmarks.notify`."""
