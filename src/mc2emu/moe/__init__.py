"""The operators of expert parallelism, whose traffic depends on each token's experts."""
