"""The model as the audit queries it: how it is called, metered, probed and read."""
