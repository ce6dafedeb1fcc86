"""Threats for tables: the threat file, its rules and formulas, and the changes to a row that it allows."""
