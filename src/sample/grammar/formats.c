#include "sample/grammar/formats.h"

#include "base/memory.h"

#define FOURTH    "(0[48]|[2468][048]|[13579][26])" /* of the numbers from 01 to 99 */
#define LEAP_DAY  "(\\d\\d" FOURTH "|" FOURTH "00)-02-29"
#define OTHER_DAY "\\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE      "(?!0000)(" OTHER_DAY "|" LEAP_DAY ")"
#define CLOCK     "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME      CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[-+]" CLOCK ")"
#define COUNT_OF  "\\d{1,9}"
#define HOURS     "T(" COUNT_OF "H(" COUNT_OF "M(" COUNT_OF "S)?)?|" COUNT_OF "M(" COUNT_OF "S)?|" COUNT_OF "S)"
#define DAYS      "(" COUNT_OF "Y(" COUNT_OF "M(" COUNT_OF "D)?)?|" COUNT_OF "M(" COUNT_OF "D)?|" COUNT_OF "D)"

#define HEX           "[0-9a-fA-F]"
#define UUID(version) HEX "{8}-" HEX "{4}-" version HEX "{3}-[89abAB]" HEX "{3}-" HEX "{12}"
#define OCTET         "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4          OCTET "(\\." OCTET "){3}"
#define GROUP         HEX "{1,4}"
#define GROUPS(more)  "(" GROUP "(:" GROUP "){0," #more "})?" /* at most one more than that */
// clang-format off
#define IPV6 "(" GROUP "(:" GROUP "){7}"    \
             "|::"                GROUPS(6) \
             "|(" GROUP ":){1}:"  GROUPS(5) \
             "|(" GROUP ":){2}:"  GROUPS(4) \
             "|(" GROUP ":){3}:"  GROUPS(3) \
             "|(" GROUP ":){4}:"  GROUPS(2) \
             "|(" GROUP ":){5}:"  GROUPS(1) \
             "|(" GROUP ":){6}:"  GROUPS(0) \
             "|(" GROUP ":){7}:"            \
             "|::(ffff:)?" IPV4 ")"
// clang-format on

/* Short labels and few of them keep a name within its 253 characters. */
#define LABEL      "[a-zA-Z0-9]([a-zA-Z0-9-]{0,38}[a-zA-Z0-9])?"
#define ATOM       "[\\w!#$%&'*+/=?^`{|}~-]+"
#define EMAIL      ATOM "(\\." ATOM ")*@([a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?\\.)+[a-zA-Z]{2,}"
#define HOSTNAME   "(" LABEL "\\.){0,5}" LABEL
#define URI_UNIT   "([\\w.~!$&'()*+,;=:@-]|%" HEX HEX ")"
#define URI_ENDING "(\\?(" URI_UNIT "|[/?])*)?(#(" URI_UNIT "|[/?])*)?"
#define URI_PATH   "(/" URI_UNIT "*)*"
#define URL        "[a-zA-Z][a-zA-Z0-9+.-]*://([\\w.~-]+@)?[\\w.~-]+(:\\d{1,5})?" URI_PATH URI_ENDING
#define URI        "(" URL "|[a-zA-Z][a-zA-Z0-9+.-]*:(///|/)?" URI_UNIT "+" URI_PATH URI_ENDING ")"
#define REFERENCE  "(" URI "|(/?[\\w.~-]+" URI_PATH "|/)?" URI_ENDING ")"

#define PADDED(digit) "(" digit "{4})*(" digit "{2}==|" digit "{3}=)?"
#define BASE64        PADDED("[a-zA-Z0-9+/]")

static const struct {
    const char *name, *pattern;
} formats[] = {
    {"date", "^" DATE "$"},
    {"time", "^" TIME "$"},
    {"date-time", "^" DATE "T" TIME "$"},
    {"duration", "^P(" DAYS "(" HOURS ")?|" HOURS "|" COUNT_OF "W)$"},
    {"email", "^" EMAIL "$"},
    {"idn-email", "^" EMAIL "$"},
    {"hostname", "^" HOSTNAME "$"},
    {"idn-hostname", "^(?!(.*\\.)?..--)" HOSTNAME "$"}, /* IDNA reserves such labels */
    {"ipv4", "^" IPV4 "$"},
    {"ipv6", "^" IPV6 "$"},
    {"ipvanyaddress", "^(" IPV4 "|" IPV6 ")$"},
    {"uuid", "^" HEX "{8}(-" HEX "{4}){3}-" HEX "{12}$"},
    {"uuid1", "^" UUID("1") "$"},
    {"uuid3", "^" UUID("3") "$"},
    {"uuid4", "^" UUID("4") "$"},
    {"uuid5", "^" UUID("5") "$"},
    {"uuid6", "^" UUID("6") "$"},
    {"uuid7", "^" UUID("7") "$"},
    {"uuid8", "^" UUID("8") "$"},
    {"url", "^" URL "$"},
    {"uri", "^" URI "$"},
    {"iri", "^" URI "$"},
    {"uri-reference", "^" REFERENCE "$"},
    {"iri-reference", "^" REFERENCE "$"},
    {"json-pointer", "^(/([^/~]|~[01])*)*$"},
    {"byte", "^" BASE64 "$"},
    {"base64", "^" BASE64 "$"},
    {"base64url", "^" PADDED("[\\w-]") "$"},
    {"binary", ""},
    {"password", ""},
    {"path", ""},
    {"file-path", ""},
    {"directory-path", ""},
};

/* Zod's names for patterns that it writes beside them. */
static const char *const labels[] = {"base64", "base64url",   "cidrv4",    "cidrv6", "cuid",      "cuid2",
                                     "e164",   "ends_with",   "includes",  "ksuid",  "lowercase", "nanoid",
                                     "ulid",   "starts_with", "uppercase", "xid"};

const char *infer_format_pattern(str name, bool has_pattern) {
    for (size_t i = 0; has_pattern && i < COUNT(labels); i++)
        if (str_is(name, labels[i]))
            return "";
    for (size_t i = 0; i < COUNT(formats); i++)
        if (str_is(name, formats[i].name))
            return formats[i].pattern;
    return NULL;
}
