"""A PyTorch job under `mc2emu exec`: its settings, the ledger of its calls, and its report."""
