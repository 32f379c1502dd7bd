"""Answers questions about a trail, from checked records only."""
