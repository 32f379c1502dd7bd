"""Files made from checked records: a pack, a report, a table."""
