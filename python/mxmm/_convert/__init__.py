"""Swaps a model's dense modules for packed ones and back, and fuses them."""
