"""What the manual promises, on every front end and transport."""
