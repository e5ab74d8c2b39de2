"""The limits on the size of a program. Each is far above real use."""

MAX_RANK = 32
MAX_ELEMENTS = 2**56  # so that a size in bytes, and any address, fits in 64 bits
MAX_NODES = 100_000  # distinct subexpressions of one stage, with those that are inlined into it
MAX_LOOP_DEPTH = 100
MAX_UNROLLED_STORES = 8192  # in one nest; LLVM takes seconds over that many
MAX_BUFFER_BYTES = 2**44  # of one temporary, so that the workspace's total size cannot overflow
MAX_INTRINSIC_AXES = 8  # matching tries them in every order
MAX_INTRINSIC_TILE = 65_536  # elements
MAX_VECTOR_TILE = 1024  # elements of a tile that LLVM IR takes as one vector
