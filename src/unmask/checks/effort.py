"""The least effort behind a verdict, for the median row that was not broken."""

LEAST_GRADIENTS = 10  # gradient access may meet either this or the figure for scores
LEAST_QUERIES = {"scores": 500, "labels": 800}
