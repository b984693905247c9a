"""`DebiasedLasso`: the fit on all rows, and the averaging protocols."""
