"""One module at a time: types, wrappers, recorders, the commands and parts of the engine."""
