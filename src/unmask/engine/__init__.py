"""One audit from top to bottom (audit.py), and its replay (verify.py)."""
