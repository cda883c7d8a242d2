"""Shows a run, or a pool in the sidebar. A view only reads records."""
