"""The vendor's rules for cutting a fused operator into turns. mc2emu's planner is separate."""
