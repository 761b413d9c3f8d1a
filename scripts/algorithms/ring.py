"""The built-in ring with near-equal blocks, in place of HCCL's slices of 128 bytes.

mc2emu run all_reduce --algorithm scripts/algorithms/ring.py:ring
"""

from dataclasses import replace

from mc2emu.algorithms import BUILTIN

ring = replace(BUILTIN["ring"], slices=None)
