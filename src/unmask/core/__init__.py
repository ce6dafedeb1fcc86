"""The case under audit, the judge that decides on each example, and the ledger of what is known about each row."""
