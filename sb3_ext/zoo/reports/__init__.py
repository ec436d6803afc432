"""Tables and curves from a sweep's records."""
