"""Benchmarks of lit_ctr against peer libraries. Run `python -m benchmarks --help`."""
