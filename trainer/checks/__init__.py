"""Warnings and errors about the user's code. A correct module trains the same without them."""
