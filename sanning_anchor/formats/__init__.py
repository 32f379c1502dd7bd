"""The byte formats. Pure: nothing here does I/O or knows another part of the package."""
