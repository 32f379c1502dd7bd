"""What an operator does to a trail, besides recording and checking it."""
