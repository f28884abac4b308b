"""Formats, QTensor and its saved form. The lowest layer: it imports no other."""
