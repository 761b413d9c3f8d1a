"""One decoder for many models and layouts, and the dry runs that time its steps."""
