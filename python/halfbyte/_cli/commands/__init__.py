"""One module per command, found by its file name.

A module's docstring is its help. It defines `add_arguments(parser)` and `run(args)`, which returns the exit status:
0, or 1 for a comparison that failed. Bad input raises `halfbyte.Error`. Every command has `--json`.
"""
