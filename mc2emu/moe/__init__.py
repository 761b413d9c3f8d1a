"""The expert-parallel (MoE) operators, whose traffic depends on the router's choices."""
