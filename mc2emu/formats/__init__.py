"""Number formats, quantized tensors and the quantizer."""
