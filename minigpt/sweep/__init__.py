"""Sweeps: `spec` reads the file, `plan` turns it into `jobs`, and `local` or `slurm` runs them."""
