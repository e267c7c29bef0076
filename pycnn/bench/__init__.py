"""Benchmarks: pycnn beside its peers, each checked before it is timed."""
