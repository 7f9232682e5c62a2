"""What tracing and planning have found, kept on disk for later processes.

cache.py is the way in. records.py turns keys and answers into JSON, versions.py says what else an
answer depends on, and files.py reads, writes and evicts. See docs/architecture.md.
"""
