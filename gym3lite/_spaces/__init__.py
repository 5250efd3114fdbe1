"""Values checked against their types, and the joining and conversion of those types."""
