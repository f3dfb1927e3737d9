"""Differentiable weak lensing, from lightcone shells to a validated posterior."""
