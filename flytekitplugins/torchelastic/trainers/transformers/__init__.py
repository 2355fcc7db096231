"""Makes a `train()` of Transformers' `Trainer` save and resume. `run.py` ties the other modules together."""
