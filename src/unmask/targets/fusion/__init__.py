"""Fused layers: a convolutional network as a short list of the CPU's kernels, each with its own backward pass.

A call of a small network spends most of its time on Python, on autograd and on rearranging weights. So the parts of a
model that always do the same (purity.py) are recorded once (recording.py), and their operations are merged into kernels
(merging.py) that keep their weights ready. parts.py puts those in the place of the parts' own code, for searches only.
"""
