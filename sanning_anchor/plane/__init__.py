"""The client of Sanning's control plane."""
