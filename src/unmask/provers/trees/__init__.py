"""The cheapest evasion of a tree ensemble, or a proof that there is none, as a mixed-integer linear program.

The encoding of trees is from Kantchelian, Tygar and Joseph, "Evasion and hardening of tree ensemble classifiers"
(2016). Wherever the program departs from the threat it allows more, so its bounds stay sound. Its solutions go to the
judge like any other proposal.
"""
