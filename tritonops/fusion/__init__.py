"""From a graph of ATen calls to regions: what to defer, where to cut, what to save and to chunk."""
