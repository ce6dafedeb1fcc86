"""A report with its evidence, the files that hold them, and the figures that follow from its rows."""
