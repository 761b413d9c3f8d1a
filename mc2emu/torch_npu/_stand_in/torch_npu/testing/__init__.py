"""The parts of the vendor's test kit that its operator tests use."""
