"""Runs the same steps plain and fused, and says how they differ.

`command` and `child` do it for a script, and `in_process` for a function. In either case a
`session` makes a `record` of each run, and `comparison` judges the two records.
"""
