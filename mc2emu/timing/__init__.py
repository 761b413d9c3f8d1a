"""Predicts a call's time on NPUs, and plans its tiling. It runs no ranks."""
