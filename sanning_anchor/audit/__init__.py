"""Reading a trail: verifying, querying, packing and reporting. Nothing here writes to a store."""
