"""Positional schemes and scalings, each readable beside its paper.

The formulas are in rope.py, absolute.py, biases.py, frequencies.py and remap.py. Settings and reports need
only registry.py, scalings.py and layout.py, which load no torch.
"""
