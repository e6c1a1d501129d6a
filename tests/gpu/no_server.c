/* Takes the place of the server in the bundle's `infer`, as libmicrohttpd needs GnuTLS. */
#include <stdlib.h>

#include "infer/command.h"
#include "infer/output.h"

int serve_main(int argc, char **argv) {
    (void)argc, (void)argv;
    output_note("this build has no server");
    return EXIT_FAILURE;
}
