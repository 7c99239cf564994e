"""What the real compilers make of each kernel, with no device."""
