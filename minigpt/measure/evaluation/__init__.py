"""Perplexity at the training length and beyond. docs/evaluation.md explains the protocols."""
