"""The compute units of one NPU: the Cube, Fixpipe, and the vector kernels."""
