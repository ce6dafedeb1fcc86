"""ONNX files. ONNX Runtime gives every answer that counts, and a copy of the graph in torch gives gradients and proofs.

The copy is made node by node (conversion.py) from a table of operators (operators.py, layers.py). The table does not
have to follow ONNX's releases: a newer operator is expanded by the definition that ONNX ships with it, and a node that
no gradient passes through is left to ONNX Runtime.
"""
