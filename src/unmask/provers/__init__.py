"""Stages that prove a floor under the size of each row's smallest example."""

from unmask.provers.base import Prover
from unmask.provers.enumeration import Enumeration
from unmask.provers.networks.provers import BranchAndBound, LinearBounds
from unmask.provers.trees.solver import TreeSolver

PROVERS: tuple[type[Prover], ...] = (TreeSolver, Enumeration, LinearBounds, BranchAndBound)  # in the order of running
