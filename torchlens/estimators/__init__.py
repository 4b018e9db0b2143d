"""The lensing estimators and their normalisation."""
