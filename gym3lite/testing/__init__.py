"""Small envs for testing agents, and checks for testing your own envs and wrappers."""

from gym3lite.testing.conformance import AssertSpacesWrapper, check_env
from gym3lite.testing.envs import FixedSequenceEnv, IdentityEnv, TimingEnv

__all__ = ["AssertSpacesWrapper", "FixedSequenceEnv", "IdentityEnv", "TimingEnv", "check_env"]
