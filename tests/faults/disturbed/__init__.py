"""Random calls through every front end, with interrupts, stops and kills, against a model."""
