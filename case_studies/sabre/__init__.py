"""Sabre (IEEE S&P 2024) in its four releases, faults included: a specimen to audit. The product knows nothing of it."""
