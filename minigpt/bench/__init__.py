"""Benchmarks. Each is a function that returns `Figures`, and its docstring is the title of their table."""

Figures = dict[str, dict[str, float]]  # by row, then by column
