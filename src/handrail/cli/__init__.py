"""The `handrail` command. Modules here import the heavy layers inside their commands, so `--help` is quick."""
