"""Reads tables of times that were measured on hardware, and fits a machine to them."""
