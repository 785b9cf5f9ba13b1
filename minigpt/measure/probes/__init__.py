"""What perplexity hides: word order and the use of context. docs/probes.md explains each probe.

A probe is a module with `measure(context)`, `describe(findings)` and `draw(findings)`.
"""
