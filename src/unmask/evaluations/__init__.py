"""Audit the claimant's own attack: run it, record what it asks of the model, and say why it fails.

Nothing here reads the attack's code to judge it. A `Recorder` (recording.py) steps into each call of a torch module
and each gradient that flows back, and keeps a `Trail` (trail.py) of where the attack went. `Lines` (lines.py) follows
the first step through torch's operations, to learn which line is the loss, the step or the projection.

faults.py has one function for each fault, which reads a `Scene` (scene.py) and may return a `Suspect`. That can bring a
`Change` (changes.py), which the recorder applies while the unedited attack runs again. examination.py accuses a suspect
if its evidence is beyond doubt, or if the change wins back rows that the audit has broken.

To add a fault, write its function, list it in `FAULTS`, and add its kind to `EvaluationFault`.
"""
