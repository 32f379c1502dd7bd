"""What a plugin implements, and how one is found."""
