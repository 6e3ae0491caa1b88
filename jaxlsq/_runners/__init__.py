"""How stages run: from the host, on NumPy or compiled a tile at a time, or inside a trace."""
