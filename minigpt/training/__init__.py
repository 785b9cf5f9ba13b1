"""Training. `session.py` has `train`, `start.py` prepares a run, and `loop.py` takes its steps."""
