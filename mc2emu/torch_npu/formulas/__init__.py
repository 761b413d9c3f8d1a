"""The vendor's single-device functions as formulas in torch, close to the NPU's results."""
