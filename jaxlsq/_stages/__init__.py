"""Pure functions of arrays: passes over one tile of rows, and algebra on what the passes give."""
