"""Parts of the plugins that need no running engine."""
