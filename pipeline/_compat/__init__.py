"""Every private name, stack frame and patch of a library that trainprep leans on: one file each."""
