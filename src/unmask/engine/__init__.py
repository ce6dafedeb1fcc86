"""`audit`, `verify`, `lint` and `Report`: what `unmask` exports."""
