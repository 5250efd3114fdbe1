"""Open the states of format versions 1 and 2."""

import sys

from gym3lite._values import leaves

# A user's own get_state() may have pickled the attributes of one of our classes. Those hold a
# Tree, which pickle looks for where it was then.
sys.modules["gym3lite._spaces.values"] = leaves
vars(sys.modules["gym3lite._values"])["Tree"] = leaves.Tree
