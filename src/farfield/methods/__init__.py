"""One file a method: its settings, citation and hooks. `base.py` has the hooks, and `registry.py` finds the methods."""
