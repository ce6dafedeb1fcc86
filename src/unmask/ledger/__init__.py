"""Attacks propose, the judge decides, and the ledger remembers each row's smallest confirmed example."""
