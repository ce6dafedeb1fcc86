"""The diagnosis of a gradient that needs no repair, in a form that a resumed audit or a worker can take over.

A repair is tied to the very model that it was made on, so a diagnosis with one has to be made again.
"""

from pydantic import BaseModel, ConfigDict

from unmask.checks.symptoms import Symptoms
from unmask.gradients.diagnosis import Diagnosis
from unmask.targets.base import Target


class Sound(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    symptoms: Symptoms
    untried: bool
    traced: bool
    forward: int  # the passes that it took
    backward: int

    @classmethod
    def of(cls, found: Diagnosis, target: Target, forward: int, backward: int) -> "Sound | None":
        plain = found.oracle is target and not (found.repairs or found.findings or found.features or found.proxies)
        if not plain or found.after is None or not found.after.trusted:
            return None
        return cls(symptoms=found.after, untried=found.untried, traced=found.traced, forward=forward, backward=backward)

    def restored(self, target: Target) -> Diagnosis:
        """The diagnosis for this copy of the model. Its passes count, so that a report is the same after a break."""
        with target.meter.watched(lambda passes: None):
            target.meter.charge(self.forward, self.backward)
        return Diagnosis(target, self.symptoms, self.symptoms, untried=self.untried, traced=self.traced, own=target)
