"""Proofs for networks under L∞ and L2.

The model is read into a `Graph` of sums and activations (`tracing`), which is checked against the target (`margins`).
For one row, `intervals` bounds every node, and `reduction` folds away the ReLUs that cannot switch. What is left is
small. `dual` bounds it by choosing a multiplier for each neuron, and `branching` splits neurons until all bounds hold.

Soundness rests on three functions, which work in float64: `intervals.propagate`, `Graph.carried_back` and
`dual.certified`. The last is valid for any multipliers, so a fault in the search for them can only lose a proof.
"""
