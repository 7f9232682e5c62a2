"""`fuse_model`'s option `chunk`, which calls a module's `forward` once for each chunk of rows.

It serves layers that the recorder cannot see into, such as quantised ones. module.py decides
whether a call runs so, call.py holds what the call reads, check.py refuses a module that does not
go row by row, and autograd.py loops over the chunks.
"""
