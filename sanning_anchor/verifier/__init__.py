"""Reads a trail and puts it through the checks. `examination.examine` is the one way in."""
