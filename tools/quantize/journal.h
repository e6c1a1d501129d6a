/* What a calibration has done so far, in a folder, so that memory need not hold it and a later run can go on
 * from it. Whenever the process ends, the folder is valid as of the last save.
 *
 *     tensors   the finished tensors and their column maps, one after another
 *     state     where those are, the next op, and the values of the streams before it */
#ifndef INFER_QUANTIZE_JOURNAL_H
#define INFER_QUANTIZE_JOURNAL_H

#include "base/mapped_file.h"
#include "quantize/stage.h"

typedef struct journal journal;

/* A checksum against accidents, from any seed. Unlike infer_hash, it is the same however the bytes are cut
 * into pieces at multiples of 8, so a file is checked in other pieces than it was written in. */
uint64_t infer_journal_hash(uint64_t seed, const void *bytes, size_t n_bytes);

/* Makes the folder if need be, and keeps other processes out of it. The model is borrowed. */
infer_status infer_journal_open(journal **out, const char *folder, const staged_model *model,
                                infer_error *error);
const char *infer_journal_folder(const journal *j);

typedef enum journal_finding {
    JOURNAL_EMPTY,
    JOURNAL_RESUMED,
    JOURNAL_FOREIGN, /* it has another fingerprint */
    JOURNAL_DAMAGED
} journal_finding;

/* Fills the empty streams and sets `next_op` if the finding is JOURNAL_RESUMED. Else the journal starts anew.
 * `fingerprint` stands for all that the result depends on. The streams are borrowed for later saves. */
infer_status infer_journal_resume(journal_finding *finding, size_t *next_op, journal *j, uint64_t fingerprint,
                                  stream *streams, size_t n_streams, infer_error *error);

infer_status infer_journal_add(journal *j, size_t tensor, const encoded_tensor *encoded, infer_error *error);
infer_status infer_journal_save(journal *j, size_t next_op, infer_error *error);

/* Points the items of `tensors` that were added into `file`, which the caller closes. */
infer_status infer_journal_map(encoded_tensor *tensors, mapped_file *file, const journal *j,
                               infer_error *error);

/* The folder is removed if `is_used_up`, or if it holds nothing to go on from. Accepts NULL. */
void infer_journal_close(journal *j, bool is_used_up);

#endif
