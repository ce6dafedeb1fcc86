"""Trace, test and repair a model's backward pass.

A trace of one forward pass nominates suspects: operations and stages that could hide the gradient. Each has a
repair that changes the backward pass only. Short attacks then decide. They start from all repairs at once,
because a single one can show no gain, and take away whatever the attack does not need. What is left is blamed.
"""
