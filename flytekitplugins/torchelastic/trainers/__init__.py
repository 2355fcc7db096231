"""What is behind the callbacks for Lightning and Transformers.

The modules at this level hold what both need. Each package below holds one framework's insides, and keeps that
framework's private names in its `_private.py`. None imports torch or a framework until it is used.
"""
