"""Counts in words."""


def counted(number: int, noun: str) -> str:
    """Such as `1 run` or `2,000 runs`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
