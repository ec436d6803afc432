"""Reading a config, checking it, and the settings that tuning searches."""
