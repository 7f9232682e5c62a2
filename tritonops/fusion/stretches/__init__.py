"""Runs an MLP, or any other *wide stretch* of a graph, by chunks of rows.

steps.py is the way in. search.py finds a stretch among the calls that row_calls.py accepts,
stages.py makes it a program for one chunk, and loop.py runs that on each chunk, forward and
backward. sizes.py and pieces.py cut tensors into chunks, for `fuse_model`'s option `chunk` too.
"""
