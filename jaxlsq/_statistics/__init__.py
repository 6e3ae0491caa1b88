"""Results, and the statistics that follow from a factor and residuals."""
