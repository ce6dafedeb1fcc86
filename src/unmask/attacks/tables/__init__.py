"""Searches for changes to a table's rows. They work in NumPy, on the variable of `threats/tables/moves.py`."""
