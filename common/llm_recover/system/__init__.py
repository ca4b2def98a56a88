"""Linux and terminal plumbing. Nothing here knows of engines or recovery."""
