"""Makes a `fit()` of Lightning save and resume. `fit.py` ties the other modules together."""
