/* Which pages a discard reaches. A byte that is changed in a private mapping shows it: it changes back. */
#include <sys/mman.h>
#include <unistd.h>

#include "base/mapped_file.h"
#include "base/memory.h"
#include "support/support.h"

enum {
    N_PAGES = 4
};

static size_t page_bytes(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

static test_path write_zeros(void) {
    test_path path = scratch_path("zeros");
    write_file(path.text, "", 0);
    assert_int_equal(truncate(path.text, (off_t)(N_PAGES * page_bytes())), 0);
    return path;
}

/* Gives a bit for each page from `pages` on that the discard reset. */
static int discarded_pages(const mapped_file *file, uint8_t *pages, size_t start, size_t n_bytes) {
    memset(pages, 1, N_PAGES * page_bytes());
    infer_file_discard(file, pages + start, n_bytes);
    int mask = 0;
    for (size_t i = 0; i < N_PAGES; i++)
        mask |= !pages[i * page_bytes()] << i;
    return mask;
}

static void discards_whole_pages_inside_the_range_and_the_mapping(void **state) {
    (void)state;
    size_t page = page_bytes();
    mapped_file file;
    assert_int_equal(infer_file_map(&file, write_zeros().text, NULL), INFER_OK);
    uint8_t *pages = (uint8_t *)file.data;
    assert_int_equal(mprotect(pages, file.n_bytes, PROT_READ | PROT_WRITE), 0);
    assert_int_equal(discarded_pages(&file, pages, page, 2 * page), 0x6);
    assert_int_equal(discarded_pages(&file, pages, 1, 3 * page - 2), 0x2);
    assert_int_equal(discarded_pages(&file, pages, 1, page), 0);

    mapped_file middle = {pages + page, 2 * page, true};
    assert_int_equal(discarded_pages(&middle, pages, page, SIZE_MAX), 0x6);
    assert_int_equal(discarded_pages(&middle, pages, 0, page), 0);
    assert_int_equal(discarded_pages(&middle, pages, 3 * page, page), 0);
    infer_file_close(&file);
}

static void discards_no_byte_of_a_copy_outside_the_range(void **state) {
    (void)state;
    mapped_file file;
    assert_int_equal(infer_file_read(&file, write_zeros().text, NULL, NULL), INFER_OK);
    memset((uint8_t *)file.data, 1, file.n_bytes);
    infer_file_discard(&file, file.data + 1, file.n_bytes - 2);
    const uint8_t *first = memchr(file.data, 0, file.n_bytes), *last = memrchr(file.data, 0, file.n_bytes);
    assert_true(first > file.data && last < file.data + file.n_bytes - 1);
    assert_true((size_t)(last + 1 - first) >= (N_PAGES - 2) * page_bytes());
    infer_file_close(&file);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(discards_whole_pages_inside_the_range_and_the_mapping),
        cmocka_unit_test(discards_no_byte_of_a_copy_outside_the_range),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
