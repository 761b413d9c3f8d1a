"""What a call would be on the hardware, worked out without data or ranks."""
