"""How many rows a block has."""

from jaxglm.design.design import Dense, Design, Indexed

CACHE_BYTES = 2**18  # on a CPU a block stays in cache, so that X·β and Xᵀr read memory once
MOST_NUMBERS = 2**24  # in any one temporary array of a Gram matrix, on a CPU


def _dense_least(part: Dense, many: int, gram: bool) -> int:
    if gram:
        return min(8 * part.width + 128, 2048)  # enough to outweigh adding up the p × p results
    if part.column_major:
        return 512  # each column's stretch must be worth fetching
    # A matrix product wants some height, and each block adds up a result of a row for each
    # predictor.
    height = min(32 * many, 512, max(8 * part.width, 128), 2**18 // part.width)
    return max(height, min(8 * many, 2**20 // part.width, 128))


def _indexed_least(part: Indexed, many: int, gram: bool) -> int:
    """Each block clears and adds a result as wide as the part, so it must do much more work than
    that.
    """
    reach = part.width // part.columns.shape[1]
    return min(32 * reach**2 if gram else 8 * reach, 2**20 // many, 2**16)


def block_rows(
    design: Design, length: int, block_bytes: int, many: int, outputs: int, gram: int
) -> int:
    """For `many` linear predictors a row, each with this many outputs, and `gram` Gram matrices for
    each.
    """
    per_row, least, most = 4 * outputs * many, 32, length
    for part in design.parts:
        made_dense = True
        if isinstance(part, Indexed):
            per_row += part.columns.shape[1] * many // 2 + 1
            least, most = (
                max(least, _indexed_least(part, many, bool(gram))),
                min(most, part.run_rows or most),
            )
            made_dense = part.rows is not None or part.width < 6 * part.columns.shape[1]
        else:
            per_row += part.width
            least = max(least, _dense_least(part, many, bool(gram)))
        if gram and made_dense:
            copies = min(many * gram, part.width)
            most = min(most, max(max(MOST_NUMBERS, block_bytes // 8) // (copies * part.width), 32))
    # A padded length is a multiple of 192 and may be half empty, so it is read in at least three
    # blocks.
    most = most // 3 if most == length and length % 192 == 0 and length > 192 else most
    return min(1 << max(block_bytes // (8 * per_row), least).bit_length() - 1, most)
