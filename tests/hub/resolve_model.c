/* Prints the path that a repository name resolves to, so that the tests need not serve models that run. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/resolve.h"

int main(int argc, char **argv) {
    static const struct option flags[] = {{"source", no_argument, NULL, 's'},
                                          {"offline", no_argument, NULL, 'o'},
                                          {"file", required_argument, NULL, 'f'},
                                          {"token", required_argument, NULL, 't'},
                                          {0}};
    hub_options options = {.n_threads = 1};
    bool wants_source = false;
    for (int flag; (flag = getopt_long(argc, argv, "", flags, NULL)) != -1;) {
        switch (flag) {
        case 's': wants_source = true; break;
        case 'o': options.offline = true; break;
        case 'f': options.file = optarg; break;
        case 't': options.token = optarg; break;
        default: return 2;
        }
    }
    if (optind != argc - 1)
        return 2;

    char *path;
    infer_error error;
    if ((wants_source ? infer_resolve_source : infer_resolve_gguf)(&path, argv[optind], &options, &error) !=
        INFER_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    printf("%s", path);
    free(path);
    return 0;
}
