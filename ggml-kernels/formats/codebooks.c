/* The host's copy of the codebooks. */
#include "formats/book_blocks.h"

#define CODEBOOK_STORAGE
#include "formats/codebooks.h"
