"""What tells the rows of a batch apart: their names and their masks."""
