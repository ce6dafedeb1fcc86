"""The least effort behind a verdict, for the median row that was not broken."""

LEAST_GRADIENTS = 10  # gradient access may meet either this or the figure for scores
LEAST_QUERIES = {"scores": 500, "labels": 800}


def least_queries(access: str, own: int | None) -> int:
    """`own` is the figure of a threat that fewer queries cover."""
    return LEAST_QUERIES["labels" if access == "labels" else "scores"] if own is None else own
