"""Whole models' graphs, with their pointwise regions fused."""
