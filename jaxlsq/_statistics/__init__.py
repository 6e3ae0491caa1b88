"""The statistics that follow from a factor and residuals."""
