"""The model as an audit queries it, whatever it was built with.

A `Target` (base.py) takes flat rows and gives scores with one column for each class. It states its access, which is
labels, scores or gradients, and its `Meter` counts and caps the queries. Searches and the judge ask nothing else. A
`View` is another way to query a target, such as through a repaired gradient, and is for searches only.

Models do not say how they must be called or what their output means, so connect.py finds out on a few rows, and gives
a `ModelTarget` (model.py). modules.py and estimators.py know how each kind of model is asked, and outputs.py turns what
it returns into scores. assumptions.py tests what an audit takes for granted, such as that a row's answer does not
depend on its batch. state.py leaves the model as it was found, and fingerprint.py tells one model from another.
acceleration.py gives searches a faster view of the model, most of all through fusion/.

A new form of output goes in outputs.py, and a new assumption in assumptions.py. Loading belongs to `unmask.models`.
"""
