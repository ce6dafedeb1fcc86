"""Readers for users' arrays and files."""
