"""The Call, which every operator is bound to, and the operators that need no more than that."""
