"""Trace, test and repair a model's backward pass.

A trace of one forward pass nominates candidate repairs, for operations and stages that could hide the gradient. Short
attacks then decide. They start from all repairs at once, because a single one can show no gain, and drop whatever the
attack does not need. The lines of the rest are reported. Start at diagnosis.py; base.py says how to add a repair.
"""
