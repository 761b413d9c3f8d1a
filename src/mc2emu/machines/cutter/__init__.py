"""The vendor's rules for cutting a fused operator into turns, apart from our own planner."""
