"""`fuse_model`: a model's memory-bound calls are deferred as it runs, and then made together."""
