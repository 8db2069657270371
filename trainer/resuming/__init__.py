"""Which checkpoint a run starts from, and whether that checkpoint belongs to it."""
