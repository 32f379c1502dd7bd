"""The built-in plugins. Each module is found by entry point and knows one vendor."""
