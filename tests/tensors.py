"""Between NumPy and torch, for the tests of the vendor's functions. It skips them without torch."""

import numpy as np
import pytest

from mc2emu import spawn

torch = pytest.importorskip("torch")
npu = pytest.importorskip("mc2emu.torch_npu")


def tensor(x):
    """Copy an array, and keep it transposed if it is."""
    if not isinstance(x, np.ndarray):
        return x
    if x.flags.f_contiguous and not x.flags.c_contiguous:
        return tensor(x.T).permute(*reversed(range(x.ndim)))
    return torch.from_numpy(x.view(f"i{x.itemsize}").copy()).view(getattr(torch, x.dtype.name))


def array(x):
    if x is None:
        return None
    if isinstance(x, tuple):
        return tuple(map(array, x))
    whole = x.view(getattr(torch, f"int{8 * x.element_size()}")).numpy()
    return whole.view(str(x.dtype).removeprefix("torch."))


def on_ranks(function, ranks, *tensors, **options):
    """Call one of the vendor's functions on each rank. A list has one entry for each rank."""
    sized, ranked = "mm_all_reduce" not in function.__name__, "moe" in function.__name__

    def rank_main(comm):
        def own(x):
            return tensor(x[comm.rank] if isinstance(x, list) else x)

        group = comm.name, *[ranks] * sized, *[comm.rank] * ranked
        keywords = {name: own(x) for name, x in options.items()}
        return array(function(*map(own, tensors), *group, **keywords))

    return spawn(rank_main, ranks, timeout=60)
