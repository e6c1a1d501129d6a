# Completes infer and quantize by asking the program. Where it offers nothing, fish offers files.
function __infer_offers
    set -l words (commandline --current-process --tokenize --cut-at-cursor)
    set -l typed (commandline --current-token --cut-at-cursor)
    set -l program (string replace --regex '^~/' "$HOME/" -- $words[1])
    command --query $program; and $program --complete $words[2..] "$typed" 2>/dev/null | string match '*'
end

complete --command (status basename | string replace .fish '') --no-files \
    --condition '__infer_offers >/dev/null' --arguments '(__infer_offers)'
