"""The tiling structures, and the turns that an Mc2Msg describes."""
