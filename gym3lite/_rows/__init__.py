"""What tells the rows of a batch apart: their names, their masks and their games."""
