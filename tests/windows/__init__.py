"""What only Windows has. `tests/wine` runs these on Linux."""
