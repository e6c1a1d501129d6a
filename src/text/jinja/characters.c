#include "text/jinja/characters.h"

#include <utf8proc.h>

#include "base/memory.h"

/* ---- Properties of Unicode 14 that do not follow from the general category, and that utf8proc lacks ---- */

typedef struct span {
    int32_t first, last;
} span;

/* Numeric_Type=Digit */
static const span other_digits[] = {
    {0xB2, 0xB3},     {0xB9, 0xB9},       {0x1369, 0x1371},   {0x19DA, 0x19DA},   {0x2070, 0x2070},
    {0x2074, 0x2079}, {0x2080, 0x2089},   {0x2460, 0x2468},   {0x2474, 0x247C},   {0x2488, 0x2490},
    {0x24EA, 0x24EA}, {0x24F5, 0x24FD},   {0x24FF, 0x24FF},   {0x2776, 0x277E},   {0x2780, 0x2788},
    {0x278A, 0x2792}, {0x10A40, 0x10A43}, {0x10E60, 0x10E68}, {0x11052, 0x1105A}, {0x1F100, 0x1F10A},
};

/* Letters that have a Numeric_Type */
static const span numerals[] = {
    {0x3405, 0x3405},   {0x3483, 0x3483},   {0x382A, 0x382A},   {0x3B4D, 0x3B4D},   {0x4E00, 0x4E00},
    {0x4E03, 0x4E03},   {0x4E07, 0x4E07},   {0x4E09, 0x4E09},   {0x4E5D, 0x4E5D},   {0x4E8C, 0x4E8C},
    {0x4E94, 0x4E94},   {0x4E96, 0x4E96},   {0x4EBF, 0x4EC0},   {0x4EDF, 0x4EDF},   {0x4EE8, 0x4EE8},
    {0x4F0D, 0x4F0D},   {0x4F70, 0x4F70},   {0x5104, 0x5104},   {0x5146, 0x5146},   {0x5169, 0x5169},
    {0x516B, 0x516B},   {0x516D, 0x516D},   {0x5341, 0x5341},   {0x5343, 0x5345},   {0x534C, 0x534C},
    {0x53C1, 0x53C4},   {0x56DB, 0x56DB},   {0x58F1, 0x58F1},   {0x58F9, 0x58F9},   {0x5E7A, 0x5E7A},
    {0x5EFE, 0x5EFF},   {0x5F0C, 0x5F0E},   {0x5F10, 0x5F10},   {0x62FE, 0x62FE},   {0x634C, 0x634C},
    {0x67D2, 0x67D2},   {0x6F06, 0x6F06},   {0x7396, 0x7396},   {0x767E, 0x767E},   {0x8086, 0x8086},
    {0x842C, 0x842C},   {0x8CAE, 0x8CAE},   {0x8CB3, 0x8CB3},   {0x8D30, 0x8D30},   {0x9621, 0x9621},
    {0x9646, 0x9646},   {0x964C, 0x964C},   {0x9678, 0x9678},   {0x96F6, 0x96F6},   {0xF96B, 0xF96B},
    {0xF973, 0xF973},   {0xF978, 0xF978},   {0xF9B2, 0xF9B2},   {0xF9D1, 0xF9D1},   {0xF9D3, 0xF9D3},
    {0xF9FD, 0xF9FD},   {0x20001, 0x20001}, {0x20064, 0x20064}, {0x200E2, 0x200E2}, {0x20121, 0x20121},
    {0x2092A, 0x2092A}, {0x20983, 0x20983}, {0x2098C, 0x2098C}, {0x2099C, 0x2099C}, {0x20AEA, 0x20AEA},
    {0x20AFD, 0x20AFD}, {0x20B19, 0x20B19}, {0x22390, 0x22390}, {0x22998, 0x22998}, {0x23B1B, 0x23B1B},
    {0x2626D, 0x2626D}, {0x2F890, 0x2F890},
};

static const span other_lowercase[] = {
    {0xAA, 0xAA},       {0xBA, 0xBA},       {0x2B0, 0x2B8},     {0x2C0, 0x2C1},     {0x2E0, 0x2E4},
    {0x345, 0x345},     {0x37A, 0x37A},     {0x1D2C, 0x1D6A},   {0x1D78, 0x1D78},   {0x1D9B, 0x1DBF},
    {0x2071, 0x2071},   {0x207F, 0x207F},   {0x2090, 0x209C},   {0x2170, 0x217F},   {0x24D0, 0x24E9},
    {0x2C7C, 0x2C7D},   {0xA69C, 0xA69D},   {0xA770, 0xA770},   {0xA7F8, 0xA7F9},   {0xAB5C, 0xAB5F},
    {0x10780, 0x10780}, {0x10783, 0x10785}, {0x10787, 0x107B0}, {0x107B2, 0x107BA},
};

static const span other_uppercase[] = {
    {0x2160, 0x216F}, {0x24B6, 0x24CF}, {0x1F130, 0x1F149}, {0x1F150, 0x1F169}, {0x1F170, 0x1F189},
};

/* Word_Break=MidLetter, MidNumLet or Single_Quote */
static const span inner_punctuation[] = {
    {0x27, 0x27},     {0x2E, 0x2E},     {0x3A, 0x3A},     {0xB7, 0xB7},
    {0x387, 0x387},   {0x55F, 0x55F},   {0x5F4, 0x5F4},   {0x2018, 0x2019},
    {0x2024, 0x2024}, {0x2027, 0x2027}, {0xFE13, 0xFE13}, {0xFE52, 0xFE52},
    {0xFE55, 0xFE55}, {0xFF07, 0xFF07}, {0xFF0E, 0xFF0E}, {0xFF1A, 0xFF1A},
};

static bool is_listed(int32_t c, const span *spans, size_t n_spans) {
    for (size_t i = 0; i < n_spans && spans[i].first <= c; i++)
        if (c <= spans[i].last)
            return true;
    return false;
}

/* ---- Classes ---- */

bool infer_jinja_is_in_class(int32_t c, character_class wanted) {
    utf8proc_category_t category = utf8proc_category(c);
    switch (wanted) {
    case CLASS_ASCII: return c >= 0 && c < 0x80;
    case CLASS_SPACE:
        return (c >= '\t' && c <= '\r') || (c >= 0x1C && c <= 0x1F) || c == 0x85 ||
               (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
    case CLASS_PRINTABLE:
        return c == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
    case CLASS_LETTER: return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO;
    case CLASS_DECIMAL: return category == UTF8PROC_CATEGORY_ND;
    case CLASS_DIGIT:
        return category == UTF8PROC_CATEGORY_ND || is_listed(c, other_digits, COUNT(other_digits));
    case CLASS_NUMERIC:
        return (category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO) ||
               is_listed(c, numerals, COUNT(numerals));
    case CLASS_ALPHANUMERIC:
        return infer_jinja_is_in_class(c, CLASS_LETTER) || infer_jinja_is_in_class(c, CLASS_NUMERIC);
    case CLASS_WORD: return c == '_' || infer_jinja_is_in_class(c, CLASS_ALPHANUMERIC);
    case CLASS_LOWER:
        return category == UTF8PROC_CATEGORY_LL || is_listed(c, other_lowercase, COUNT(other_lowercase));
    case CLASS_UPPER:
        return category == UTF8PROC_CATEGORY_LU || is_listed(c, other_uppercase, COUNT(other_uppercase));
    case CLASS_CASED:
        return category == UTF8PROC_CATEGORY_LT || infer_jinja_is_in_class(c, CLASS_LOWER) ||
               infer_jinja_is_in_class(c, CLASS_UPPER);
    case CLASS_CASE_IGNORABLE:
        return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
               category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
               category == UTF8PROC_CATEGORY_SK || is_listed(c, inner_punctuation, COUNT(inner_punctuation));
    }
    return false;
}

/* Unicode gives each script's ten digits in a row, and some rows adjoin. */
int infer_jinja_decimal_value(int32_t c) {
    int n_before = 0;
    while (infer_jinja_is_in_class(c - n_before - 1, CLASS_DECIMAL))
        n_before++;
    return n_before % 10;
}
