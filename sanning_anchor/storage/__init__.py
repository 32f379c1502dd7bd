"""Both stores over a create-only object store, the plain layout, and copying between stores."""
