"""Figures in, findings out. Nothing here runs a model."""
