"""Sweeps. `spec.py` reads the file, `plan.py` turns it into jobs, and `local.py` or `slurm.py` runs them."""
