/* Gathers the __shared__ variables, which builtins.h tags, so that they can be filled with garbage. */
SECTIONS {
    .shared : ALIGN(1024) {
        HIDDEN(static_shared_start = .);
        *(.bss.*B6shared*)
        . = ALIGN(64);
        HIDDEN(static_shared_end = .);
    }
} INSERT BEFORE .bss;
