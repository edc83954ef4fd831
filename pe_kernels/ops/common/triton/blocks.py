"""The arithmetic that chooses the sizes of tiles."""

# Tuned on an H100.
BLOCK_BYTES = 2048  # of one row: 16 for each thread
TILE_BYTES = 4096
MAX_TILES_PER_PROGRAM = 8
BUSY_PROGRAMS = 2048  # programs take fewer tiles until there are about this many, to fill a GPU


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(minimum: int) -> int:
    return 1 << (minimum - 1).bit_length()


def choose_tiles_per_program(programs: int, limit: int) -> int:
    """``programs`` is the number of programs that the call would have if each took one tile."""
    return 1 << max(1, min(limit, programs // BUSY_PROGRAMS)).bit_length() - 1


def choose_block_size(size: int, limit: int) -> int:
    """The power of two that covers ``size`` in blocks, if it can with at most an eighth idle."""
    block = min(limit, power_of_two(size))
    while block > limit // 4 and -size % block > size // 8:
        block //= 2
    return block
