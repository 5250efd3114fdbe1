"""Open the states of format versions 1 and 2."""

import importlib
import sys

# A user's own get_state() may have pickled the attributes of one of our classes. Those hold a
# Tree, which pickle looks for where it was then.
sys.modules["gym3lite._values"] = importlib.import_module("gym3lite._spaces.values")
