"""What an exported library needs besides its kernels: the C header, C glue code, and linking."""
