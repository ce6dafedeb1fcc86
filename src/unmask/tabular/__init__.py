"""Evasion of a model of table rows, by changes that an attacker could really make.

Rows mix whole numbers, categories and empty cells, a change has a price in place of a norm, and most such models have
no gradient. So tables have searches of their own, and share the targets, the rows and the report with other threats.

A threat file is bound to a table (`constraints`). Searches propose changes to the free columns, `moves` makes them
legal and renders whole rows, and a `hunt` asks the model and keeps each row's cheapest evasion that its judge accepts.
"""
