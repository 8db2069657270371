"""The state of a run, and whether a checkpoint belongs to the run that finds it."""
