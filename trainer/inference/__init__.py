"""The verbs that only read a module: `evaluate`, `predict`, `restore` and `export`."""
