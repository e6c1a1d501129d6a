# shellcheck shell=bash
# Completes infer and quantize by asking the program. Where it offers nothing, bash offers files.
_infer() {
    local program=${1/#\~\//$HOME/} words=("${COMP_WORDS[@]:1:COMP_CWORD}")
    mapfile -t COMPREPLY < <("$program" --complete "${words[@]}" 2>/dev/null | cut -f 1)
}
complete -o default -F _infer infer quantize
