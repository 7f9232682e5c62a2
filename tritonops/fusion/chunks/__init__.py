"""Running by chunks of rows, so that a wide tensor such as a head's logits is never stored whole.

The pass finds such calls in a model's graph: rows.py says which calls go row by row, heads.py
chooses among them, and chunked_pass.py makes them a graph of one chunk. The executor runs any
function of one chunk, and serves `fused.linear_loss` too: it begins in executor.py.
"""
