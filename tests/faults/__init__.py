"""Envs, workers and callers that fail, hang, die or are interrupted."""
