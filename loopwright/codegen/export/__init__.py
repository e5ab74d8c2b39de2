"""Makes what an exported library needs besides its kernels: a C header, C glue, and the link."""
