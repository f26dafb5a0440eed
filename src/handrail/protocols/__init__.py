"""Pure functions between each protocol's JSON and the core types. No dialect translates into another."""
