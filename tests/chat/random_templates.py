"""Makes up templates for compare.py. They read the variables of language_cases.py.

A form is Jinja with slots such as $text, each filled by a form of that kind. Now and then a slot takes
another kind, since mistaken types are where two interpreters part.
"""

import re
from random import Random

LEAVES = {
    "text": r"""
        word ¦ odd ¦ prose ¦ '' ¦ ' ' ¦ 'a' ¦ 'b' ¦ ',' ¦ '\n' ¦ 'name' ¦ 'items' ¦ 'pop' ¦ 'Ab cD-e_f' ¦ '12'
        ' -1.5 ' ¦ 'a,b,,a' ¦ '<i>a</i> &amp; b' ¦ 'a\tb\n\n c\r\n' ¦ 'ß İ ǅ ΑΣ.' ¦ '²' ¦ '٣' ¦ people[1].name
    """,
    "count": "0 ¦ 1 ¦ 2 ¦ 3 ¦ 5 ¦ 12 ¦ (-1) ¦ (-3) ¦ people[0].age",
    "number": "$count ¦ $count ¦ 0.5 ¦ 2.5 ¦ 1.0 ¦ (-7.25) ¦ 1e-7 ¦ 1234567 ¦ 1e16 ¦ schema.min",
    "truth": "true ¦ false",
    "list": """
        people ¦ tree ¦ floats ¦ [] ¦ [3, 1, 2, 1] ¦ ['b', 'A', 'a'] ¦ (1, 'a') ¦ range(4) ¦ people[0].tags
    """,
    "dict": "schema ¦ people[0] ¦ people[1] ¦ {} ¦ {'b': 1, 'a': 2} ¦ {'a': 2, 'b': 1} ¦ {'pop': 1, 2: none}",
    "any": "$text ¦ $number ¦ $truth ¦ $list ¦ $dict ¦ none ¦ missing",
    "key": "'name' ¦ 'age' ¦ 'city' ¦ 'pet' ¦ 'pet.kind' ¦ 'tags.0' ¦ 'v' ¦ 0",
    "name": "x ¦ x ¦ y ¦ word ¦ word",
    "test": """
        defined ¦ none ¦ string ¦ number ¦ integer ¦ float ¦ boolean ¦ true ¦ mapping ¦ sequence ¦ iterable
        callable ¦ odd ¦ even ¦ lower ¦ upper ¦ escaped
    """,
    "body": """
        {{ $name }} ¦ {{ $name }}; ¦ {% set $name = $count %} ¦ {{ n.a }} ¦ {{ loop.index if loop }} ¦ .
    """,
    "gap": r" ¦ a ¦ \s ¦ \n ¦ \n\s\s ¦ \s\n\n ¦ a\s\n\t ¦ \r\n",
    "bare": "0 ¦ 1 ¦ 2 ¦ 3 ¦ 7",
    "operator": "+ ¦ - ¦ * ¦ // ¦ % ¦ ~ ¦ < ¦ == ¦ and ¦ or",
    "sign": " ¦ ¦ - ¦ +",
}

BRANCHES = {
    "text": """
        ($text + $text) ¦ ($any ~ $any) ¦ ($text * $count) ¦ $text[$count] ¦ $text[$count:] ¦ $text[:$count]
        $text[$count:$count:$count] ¦ ($any|string) ¦ ($text|safe) ¦ ($text|safe) ¦ ($any|e)
        ($text|forceescape) ¦ ($text|upper) ¦ ($text|lower) ¦ ($text|title) ¦ ($text|capitalize)
        ($text|trim) ¦ ($text|trim($text)) ¦ ($text|center($count))
        ($text|indent($count, $truth, blank=$truth)) ¦ ($text|indent($text)) ¦ ($text|replace($text, $text))
        ($text|replace($text, $text, count=$count)) ¦ ($text|reverse)
        ($text|truncate($count, $truth, $text, $count)) ¦ ($text|truncate(9)) ¦ ($text|first) ¦ ($text|last)
        ($text|wordwrap($count)) ¦ (prose|wordwrap($count, $truth, $text, $truth)) ¦ ($text|striptags)
        ($text|urlencode) ¦ ($dict|urlencode) ¦ ($dict|xmlattr($truth)) ¦ ($number|filesizeformat($truth))
        ($any|pprint) ¦ ([$any, {'k': ($any,), 'a': $any}]|pprint) ¦ ($any|tojson) ¦ ($list|join($text))
        ($any|tojson(indent=$count, sort_keys=$truth, ensure_ascii=$truth)) ¦ ($list|join(attribute=$key))
        ('%s|%5s|%-4r' % ($any, $any, $any)) ¦ ('%03d|%+.2f|%g' % ($number, $number, $number))
        ($text % $any) ¦ ('%s'|format($any)) ¦ ('<%s'|safe % $any) ¦ '{}{!r}'.format($any, $any)
        '{a}'.format_map({'a': $any}) ¦ '{:>6}|{:^5}'.format($any, $any)
        '{:08.2f}|{:,}|{: }'.format($number, $number, $number)
        '{0.name}|{0[age]}|{1[0]}'.format($dict, $list) ¦ '{:{}b}|{:+x}'.format($count, $count, $count)
        $text.strip() ¦ $text.lstrip($text) ¦ $text.rstrip($text) ¦ $text.title() ¦ $text.capitalize()
        $text.swapcase() ¦ $text.casefold() ¦ $text.expandtabs($count) ¦ $text.replace($text, $text)
        $text.join($list) ¦ $text.zfill($count) ¦ $text.center($count, $text) ¦ $text.rjust($count)
        $text.removeprefix($text) ¦ $text.removesuffix($text)
    """,
    "count": """
        ($count + $count) ¦ ($count - $count) ¦ ($count // $count) ¦ ($count % $count) ¦ ($any|length)
        ($any|int) ¦ ($text|int($count, base=16)) ¦ ($text|wordcount) ¦ $text.find($text, $count)
        $text.rfind($text, $count, $count) ¦ $text.count($text) ¦ $list.count($any)
        $list.index($any, $count)
    """,
    "number": """
        ($number + $number) ¦ ($number * $number) ¦ ($number / $number) ¦ ($number // $number) ¦ (-$number)
        ($number % $number) ¦ (($number|abs) ** 2) ¦ ($any|float) ¦ ($number|round) ¦ ($number|round($count))
        ($number|round($count, 'ceil')) ¦ ($list|sum) ¦ ($list|sum($key, $number))
    """,
    "truth": """
        ($any == $any) ¦ ($list != $list) ¦ ($text < $text) ¦ ($list <= $list)
        ($number > $number >= $number) ¦ ($any in $list) ¦ ($text not in $text) ¦ ($any in $dict) ¦ (not $any)
        ($any is $test) ¦ ($any is not $test) ¦ ($number is divisibleby $count)
        ($dict.keys() == $dict.keys()) ¦ ($dict.items() == $dict.items()) ¦ ($dict.values() == $dict.values())
        $text.startswith($text, $count) ¦ $text.endswith(($text, $text)) ¦ $text.isdigit() ¦ $text.isnumeric()
        $text.isalnum() ¦ $text.istitle() ¦ $text.islower() ¦ $text.isspace() ¦ $text.isprintable()
        $text.isidentifier() ¦ $number.is_integer()
    """,
    "list": """
        [$any, $any] ¦ ($any, $any) ¦ ($list + $list) ¦ ($list * $count) ¦ $list[$count:$count]
        $list[::$count] ¦ ($any|list) ¦ ($list|reverse) ¦ ($list|sort($truth, $truth))
        ($list|sort(attribute=$key)) ¦ ($list|unique) ¦ ($list|map('string'))
        ($list|map(attribute=$key, default=$any)) ¦ ($list|select) ¦ ($list|reject('$test'))
        ($list|selectattr($key)) ¦ ($list|rejectattr($key, 'eq', $any)) ¦ ($list|batch($count, $any))
        ($list|slice($count, $any)) ¦ ($list|groupby($key, $any)) ¦ ($dict|items)
        ($dict|dictsort(reverse=$truth)) ¦ $dict.items() ¦ $dict.keys() ¦ $dict.values() ¦ $text.split()
        $text.split($text, $count) ¦ $text.rsplit(maxsplit=$count) ¦ $text.splitlines($truth)
        $text.partition($text) ¦ $text.rpartition($text) ¦ range($count, $count, $count)
    """,
    "dict": "{$text: $any, $count: $any} ¦ dict($dict, a=$any) ¦ dict($list) ¦ dict.fromkeys($list, $any)",
    "any": """
        $text ¦ $text ¦ $text ¦ $number ¦ $count ¦ $truth ¦ $list ¦ ($list|list) ¦ $dict ¦ ($any or $any)
        ($any and $any) ¦ ($any if $any else $any) ¦ ($any if $any) ¦ ($any|default($any, $truth))
        $list[$count] ¦ $dict[$text] ¦ $dict.get($text, $any) ¦ $any.name ¦ $any.pop ¦ ($any|attr($text))
        ($list|first) ¦ ($list|last) ¦ ($list|min) ¦ ($list|max(attribute=$key))
    """,
    "body": """
        $body$body ¦ $body$body ¦ $body$body$body ¦ {% set $name = $name ~ 'a' %}
        {% set x, y = $name, $count %} ¦ {% set n.a = $name %} ¦ {% if $truth %}$body{% endif %}
        {% if $name %}$body{% elif $truth %}$body{% else %}$body{% endif %}
        {% for $name in [1, 2] %}$body{% endfor %}
        {% for i in range($count) %}$body{% else %}$body{% endfor %}
        {% for $name in 'abc' if $name != 'b' %}$body{{ loop.last }}{% endfor %}
        {% for i in [1, 2] %}$body{% if $truth %}{% break %}{% endif %}$body{% endfor %}
        {% for i in [1, 2] %}{% if $name %}{% continue %}{% endif %}$body{% endfor %}
        {% for i in tree recursive %}$body{{ loop(i.kids) if i.kids }}{% endfor %}
        {% for i in g %}{{ i, $name }}{% break %}{% endfor %} ¦ {{ g|map('string')|first }} ¦ {{ g|list }}
        {% set $name %}$body{% endset %} ¦ {% filter replace('1', $name) %}$body{% endfilter %}
        {% with $name = $name %}$body{% endwith %} ¦ {% generation %}$body{% endgeneration %}
        {% macro m($name=$name) %}$body{% endmacro %}$body{{ m() }}$body{{ m(7) }}
        {% macro c() %}$body{{ caller(8) }}{% endmacro %}{% call($name) c() %}$body{% endcall %}
    """,
    "gap": """
        $gap$gap$gap ¦ $gap{{$sign 1 }}$gap ¦ $gap{{ 1 -}}$gap ¦ $gap{#$sign c $sign#}$gap
        $gap{%$sign if 1 $sign%}$gap{%$sign endif $sign%}$gap ¦ $gap{%$sign set a = 1 $sign%}$gap
        $gap{%$sign raw %}$gap{%$sign endraw $sign%}$gap ¦ {% raw -%}$gap{% endraw %}
    """,
    "bare": """
        $bare $operator $bare ¦ $bare $operator $bare ¦ not $bare ¦ -$bare ¦ $bare|abs ¦ $bare is odd
        $bare if $bare else $bare ¦ $bare is eq $bare ¦ ($bare)
    """,
}

VALUES = ["text", "count", "number", "truth", "list", "dict"]
STRAYS = [*"-+,.:*()[] \n", " not ", " is ", " in ", " if "]
WHOLES = ["{{ [$any] }}"] * 4 + ["{{ $text }}", "{{ $bare }}", "$gap"]
WHOLES += ["{% set n = namespace(a=0) %}{% set g = range(1, 5)|select %}$body$body"] * 2


def forms_of(table: dict[str, str]) -> dict[str, list[str]]:
    """Forms stand between ¦ or on lines of their own."""
    return {kind: [form.strip() for form in re.split("[¦\n]", text.strip())] for kind, text in table.items()}


class Generator:
    def __init__(self, seed: int) -> None:
        self.chance = Random(seed)
        self.leaves, self.branches = forms_of(LEAVES), forms_of(BRANCHES)
        self.leaves["gap"] = [
            gap.replace(r"\s", " ").encode().decode("unicode_escape") for gap in self.leaves["gap"]
        ]

    def template(self) -> str:
        source = self.fill(self.chance.choice(WHOLES), self.chance.randint(2, 4))
        return self.damage(source) if source and self.chance.random() < 0.2 else source

    def damage(self, source: str) -> str:
        """Drops a token, or puts another in its place or before it."""
        tokens = re.findall(r"\w+|\W", source)
        at = self.chance.randrange(len(tokens))
        tokens[at] = self.chance.choice(["", *tokens, *STRAYS]) + self.chance.choice(["", tokens[at]])
        return "".join(tokens)

    def fill(self, form: str, depth: int) -> str:
        return re.sub(r"\$([a-z]+)", lambda slot: self.make(slot[1], depth), form)

    def make(self, kind: str, depth: int) -> str:
        if kind in VALUES and depth > 0 and self.chance.random() < 0.04:
            kind = "any"
        branches = kind in self.branches and self.chance.random() < depth * 0.3
        return self.fill(self.chance.choice((self.branches if branches else self.leaves)[kind]), depth - 1)
