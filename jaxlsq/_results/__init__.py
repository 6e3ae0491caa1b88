"""What users hold: views of a solved batch, reports, tables and storage."""
