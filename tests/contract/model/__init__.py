"""Random calls on every front end, against a plain loop. Each new feature gets a rule here."""
