"""Tiles and vector widths, as pure functions of integers."""
