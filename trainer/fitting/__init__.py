"""The host's side of `fit`: the outer loop, and all that happens between blocks of steps."""
