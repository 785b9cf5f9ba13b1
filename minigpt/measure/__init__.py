"""Measuring a model: `evaluate`, `probe` and `inspect`, and the driver that they share."""
