"""Arrays in and out: dtypes, shapes, staging and warnings."""
