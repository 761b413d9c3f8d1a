"""The figures of the commands and of the manual. Matplotlib is imported only to draw one."""
