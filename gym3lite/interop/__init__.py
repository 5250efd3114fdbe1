"""Adapters between Env and other libraries. Import them from `gym3lite`."""
