"""Training on one GPU, against other trainers. Run it with `make bench-gpu`."""
