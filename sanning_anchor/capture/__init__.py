"""Turns the steps of any framework into records."""
