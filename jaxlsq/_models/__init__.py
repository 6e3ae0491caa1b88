"""Estimators built on the ladder: the ridge path, robust fits, fixed effects and instruments."""
