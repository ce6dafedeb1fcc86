"""The `unmask` command. It has no logic of its own, and imports torch only once a command runs."""
