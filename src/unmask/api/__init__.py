"""`audit`, `verify` and `Report`: what `unmask` exports."""
