"""Probes measure what perplexity hides: word order and the use of context. docs/probes.md explains each.

A probe is a module of this package, with an entry under its name in minigpt/probe_registry.py. Its docstring
is printed as its heading, and it has two functions:

- `measure(context)` returns its findings: `rows`, and whatever else should be kept in results.json.
- `explain(findings)` returns an `Explanation`, from which its text and its figure follow.
"""
