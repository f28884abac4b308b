"""Turns the CSVs in benchmarks/results into the figures of the docs."""
