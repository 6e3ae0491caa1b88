"""Estimators built on the ladder: the ridge path and robust fits."""
