"""HTTP endpoints as models.

`endpoint.py` is the model. It asks an `Api` (`api.py`) how to spell each request and where the reply has the answers.
That is one of the `presets/` for a well-known server, or else what the endpoint file describes (`described.py`).
"""
