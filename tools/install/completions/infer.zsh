#compdef infer quantize
# Completes infer and quantize by asking the program. Where it offers nothing, zsh offers files.
local -a offers
offers=(${(f)"$(${~words[1]} --complete "${(@Q)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)"})
offers=("${(@)${(@)offers//:/\\:}%$'\t'}")
offers=("${(@)offers/$'\t'/:}")
if [[ -n $offers ]]; then
    _describe argument offers
else
    _files
fi
