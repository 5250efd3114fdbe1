"""Values and their checks: trees, leaves, spaces, padding, masks, infos and arguments."""
