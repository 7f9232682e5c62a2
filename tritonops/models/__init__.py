"""`fuse_model`: a model's memory-bound calls are put off as it runs, and then made together."""
