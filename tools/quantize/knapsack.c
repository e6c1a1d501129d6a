/* Dynamic programming over the items. Partial choices are put in slots by the bytes that they take beyond the
 * least, and each slot keeps its best. It keeps that one's exact size too, so rounding errors never add up to
 * an overflow. */
#include "quantize/knapsack.h"

#include <math.h>

#include "base/memory.h"

typedef struct partial_choice {
    uint64_t extra_bytes;
    double loss; /* infinite in an empty slot */
} partial_choice;

/* How a slot got its choice. */
typedef struct step {
    uint16_t previous_slot, option;
} step;

static uint64_t least_bytes(const knapsack_item *item) {
    uint64_t least = UINT64_MAX;
    for (int32_t i = 0; i < item->n_options; i++)
        least = item->bytes[i] < least ? item->bytes[i] : least;
    return least;
}

uint64_t infer_knapsack_least_bytes(const knapsack_item *items, size_t n_items) {
    uint64_t total = 0;
    for (size_t i = 0; i < n_items; i++)
        total += least_bytes(&items[i]);
    return total;
}

static void empty_slots(partial_choice *slots) {
    for (int32_t slot = 0; slot < KNAPSACK_SLOTS; slot++)
        slots[slot] = (partial_choice){0, INFINITY};
}

static void add_item(partial_choice *after, step *steps, const partial_choice *before,
                     const knapsack_item *item, uint64_t spare_bytes) {
    const uint64_t slot_bytes = spare_bytes / KNAPSACK_SLOTS + 1, least = least_bytes(item);
    empty_slots(after);
    for (int32_t from = 0; from < KNAPSACK_SLOTS; from++) {
        for (int32_t option = 0; option < item->n_options && before[from].loss < INFINITY; option++) {
            const partial_choice longer = {before[from].extra_bytes + item->bytes[option] - least,
                                           before[from].loss + item->losses[option]};
            const uint64_t to = longer.extra_bytes / slot_bytes;
            if (longer.extra_bytes <= spare_bytes && longer.loss < after[to].loss) {
                after[to] = longer;
                steps[to] = (step){(uint16_t)from, (uint16_t)option};
            }
        }
    }
}

static void search(knapsack_item *items, size_t n_items, uint64_t spare_bytes,
                   partial_choice (*slots)[KNAPSACK_SLOTS], step (*steps)[KNAPSACK_SLOTS]) {
    empty_slots(slots[0]);
    slots[0][0].loss = 0;
    for (size_t i = 0; i < n_items; i++)
        add_item(slots[(i + 1) % 2], steps[i], slots[i % 2], &items[i], spare_bytes);

    const partial_choice *whole = slots[n_items % 2];
    int32_t slot = 0;
    for (int32_t other = 1; other < KNAPSACK_SLOTS; other++)
        slot = whole[other].loss < whole[slot].loss ? other : slot;
    for (size_t i = n_items; i-- > 0; slot = steps[i][slot].previous_slot)
        items[i].chosen = steps[i][slot].option;
}

infer_status infer_knapsack_solve(knapsack_item *items, size_t n_items, uint64_t capacity,
                                  infer_error *error) {
    partial_choice(*slots)[KNAPSACK_SLOTS] = infer_alloc(NULL, 2, sizeof *slots);
    step(*steps)[KNAPSACK_SLOTS] = infer_alloc(NULL, n_items, sizeof *steps);
    const bool has_memory = slots && steps;
    if (has_memory)
        search(items, n_items, capacity - infer_knapsack_least_bytes(items, n_items), slots, steps);
    infer_release(NULL, slots);
    infer_release(NULL, steps);
    return has_memory ? INFER_OK : FAIL_MEMORY(error, "the search for a mix");
}
