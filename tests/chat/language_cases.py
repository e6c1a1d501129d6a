"""Small templates that between them use the whole supported language. make_answers.py asks jinja2 for each
one's output. Keep an expression that should fail in a template of its own."""

from typing import Any

VARIABLES: dict[str, Any] = {
    "messages": [],
    "people": [
        {"name": "ada", "age": 36, "city": "London", "tags": ["x", "y"]},
        {"name": "Bob", "age": 25, "city": "paris", "pet": {"kind": "cat"}},
        {"name": "Éva", "age": 36, "city": "london", "pet": None},
    ],
    "schema": {"type": "array", "items": {"type": "string"}, "Default": None, "min": 1.5, "ok": True},
    "tree": [{"v": 1, "kids": [{"v": 2, "kids": [{"v": 3}]}, {"v": 4}]}, {"v": 5}],
    "word": "añb€c😀d",
    "prose": "A well-known, so-called fact--or not: x-ray co-op-eration takes 12-15 days.\n\n"
    "  Supercalifragilistic words\tdon't fit -- at all, --ever, and so this line of prose runs on and on.",
    "odd": "q\"'\\/\b\f\n\r\t\x00\x1f\x7f\x85\xa0é\u2028\u200b😀<&>",
    "floats": [0.0, -0.0, 1.0, 0.1, 1e-4, 1e-5, 1e15, 1e16, 1.5e300, 5e-324, 123456.789, 1 / 3, -2.5e-7],
}

WHITESPACE = [
    "",
    "\n",
    "a\n\n",
    "a\r\nb\rc\r\n",
    "{ a } {a} }} %} #} {",
    "  {% if true %}\n  a\n  {% endif %}\n  b",
    "a  {% if true %}  b  {% endif %}  \nc",
    "a \n {%- if true -%} \n b \n {{- 1 -}} \n c {%- endif %}",
    "  {%+ if true +%}\n  a\n\t{%+ endif %}\nb",
    "  {{ 1 }}\n  {{+ 2 }}\n",
    "{{ 1 }}  {% if true %}a{% endif %}",
    "{% if true %}\n  {% if true %}\n\n  {% endif %}{% endif %}x",
    "a\n  {# note #}\nb {#- note -#} c {# {{ #}d\n {#+ e +#}\nf{##}{#-#} g",
    "a\u00a0\u2003{{- 1 -}}\u3000\x1cb\n\u00a0{% if true %}c{% endif %}",
    "{% if true %}\r\n  a\r\n{% endif %}\r\n{{ 'x\r\ny' }}",
    "  {% raw %}\n{{ a }}{% if %}{# b #}\n  {% endraw %}\nc",
    "a {%- raw -%} \n b {%- endraw -%} c{%raw%}{%endraw%}",
    "{{ {'a': {'b': 1}} }}{{ '}}' }}{{ 5 -}} {{ 5 % 3 }}{% set x = '%}' %}{{ x }}",
]

# Each is printed on its own.
EXPRESSIONS = r"""
true, True, false, none, None, missing
1_000, 0x1F, 0o17, 0b11, 1.5, 1e3, 2.5E-3, 1_0.0_1, 9223372036854775807
'a' "b" 'c', '\n\t\\\'\"\x41\u00e9\U0001F600\101\0\q\a', "é"
[], [1,], (), (1,), (1, 2), {}, {'a': 1, 2: [none], 'a': 3,}
floats
floats | tojson
2.0 ** 89, 2.0 ** -24, 'ᾀ'.title(), 'ǆ'.title()
[odd, "it's", 'say "x"', word]
people
1 + 2 * 3 - 4, (1 + 2) * 3, 2 ** 3 ** 2, -2 ** 2, 2 ** -1, 7 / 2, 6 / 3, +3, - -3, true + true
7 // 2, -7 // 2, 7 // -2, 7 % 3, -7 % 3, 7 % -3, 7.5 // 2, -7.5 % 2, 7 // -1, 0.1 + 0.2, 1 // 0.1
1e16 // 3, 1e16 // -3, 0.0 // -1, -0.5 // -2
1 ~ 2 * 3 ~ none ~ missing ~ [1], 'a' + 'b' ~ 1, 'ab' * 2, 2 * [1], 'a' * -1, [1] + [2], (1,) + (2,)
1 < 2 < 3, 1 < 3 < 2, 1 == 1.0, true == 1, 'a' < 'é', [1, 2] < [1, 3], (1,) <= (1, 0), 2 >= 2, 1 != '1'
[1] == (1,), {'a': 1, 'b': 2} == {'b': 2, 'a': 1}, none == missing, missing == missing, '' == none
9007199254740993 == 9007199254740992.0, 9007199254740993 > 9007199254740992.0
'€c' in word, '' in '', 1 in [1.0], 'type' in schema, 1 not in (1,), 1 in missing, not 1 in [2]
0 or 'a', 1 and 'b', '' and 1, none or missing, not 0 and not [], not 1 == 2, 1 or 1 / 0
'a' if 0 else 'b' if 0 else 'c', 'a' if 0, ('a' if 0) is defined, 1 if 1 if 0 else 2
not missing is defined, 1 + 2 | string | length, -1 | abs, 'a' ~ 'b' | upper, 3 is odd and 1
word[1], word[-2], word[7], word[1:4], word[::-1], word[-3:], word[::2], word[5:1:-2], word[9:], word[:-9]
[1, 2, 3, 4][1:][::-1], [1, 2, 3][-1], [1][5], (1, 2, 3)[:2], [1, 2, 3][none:none], [1, 2][::99], [1][true]
people.0.tags.1, people[1]['pet'].kind, people[2].pet.kind, schema.nothing, (1).a, none[0], 'a'['b']
schema['items'], schema.items() | list | length, people[0]['items'] is callable, schema.get('no', 1)
range(3) | list, range(5, 0, -2) | list, range(2, 1) | list, range(9)[2::3] | list, 2 in range(3)
dict(a=1), dict([('a', 1)], b=2), dict(schema, type=0), dict(**{'a': 1}), range(*[1, 3]) | list
namespace(a=1), namespace({'a': 2}).a, namespace(a=1)['a'], namespace().a
strftime_now('%Y-%m-%d %H:%M:%S|%d %b %Y|%B %-d, %y|%A %a %j %I%p %e %F %T %D %%%z')
missing | default('a'), none | default('a'), '' | d('a', true), 0 | default(1, boolean=true), missing | d
'aÉß ǆ ﬁ' | upper, 'AÉİ ΟΔΟΣ Σ' | lower, 'éA b' | capitalize, "it's a-b (cD) x_y" | title, 1 | upper
' \u00a0\x1c a b\u3000\n' | trim, '\u200ba' | trim, 'éxaxé' | trim('xé'), none | trim, missing | trim
'aaa' | replace('a', 'bb', 2), 'aé' | replace('', '-'), 121 | replace(1, 3), 'aaa' | replace('aa', '')
'a' | center(4), 'ab' | center(5), 'é' | center(3), 'abc' | center(2)
'a\n\nb\r\nc\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('> ', first=true), '' | indent
'foo bar baz qux' | truncate(9), 'foo bar baz qux' | truncate(9, true), 'foo bar baz' | truncate(9)
'foo bar baz qux' | truncate(11, false, '…', 0), 'a b_c, é1' | wordcount
odd | e, odd | safe | e | length, '<' | safe | forceescape, '<' + '<' | safe + '>', '<' ~ '<' | safe
'<' + ' < ' | safe | trim | string, 'a' | safe is escaped, 'a' is escaped, 'a' | safe == 'a'
'12' | int, ' -1_2 ' | int, '1.9' | int, 'x' | int, 'x' | int(7), '0x1f' | int(base=16), -1.9 | int
none | int, true | int, [] | int, '' | int, 'nan' | int, '1e2' | int, '11' | int(0, 2), '1__2' | int
'1.5' | float, '.5' | float, '5.' | float, '-1e-2' | float, 2 | float, 'x' | float, '-Inf' | float
2.5 | round, 3.5 | round, 2.675 | round(2), 1.21 | round(1, 'ceil'), -1.5 | round(0, 'floor'), 3 | round
1e22 | round(-21), 9007199254740997 | round(-1), -0.4 | round(-400), 5 | round(-30), 1e308 | round(-309)
-9007199254740993 / 3, 0 / -9007199254740993, 1 / 9007199254740993, (-9223372036854775807 - 1) / 7
0x_1f, '0b_1' | int(base=2), '0x__1' | int(base=16), '0x_' | int(base=16)
1250 | round(-2), 1350.0 | round(-2), -0.2 | round(0, 'ceil'), -2.5 | abs, -0.0 | abs, true | abs
'%s|%5s|%-5s|%.2s|%r|%%|%c%c' % ('é', 'é', none, word, 'a', 65, 'b'), '%s' % [1], '%(a)s' % {'a': 1}
'%d|%05d|%+d|% d|%x|%X|%o|%.3d|%i' % (1.9, -42, 1, 1, 255, 255, 8, 5, true)
'%f|%.2f|%8.1f|%e|%g|%g|%.0f' % (1, -2.675, 0.25, 1234.5, 1e20, 0.5, 2.5)
'%s-%s' | format(1, 'a'), '%(a)d' | format(a=1)
'{} {}{{}}'.format(1, [2]), '{1}{0}{a!r}'.format('x', 'y', a='z'), '{}'.format(missing)
'{:>4}|{:é^6}|{:4}|{:4}|{:03d}|{:+.1f}|{:,}|{:.1%}|{:x}'.format('a', 'b', 'c', 1, -5, 2, 1234567, 0.5, 255)
odd | tojson
odd | tojson(ensure_ascii=true)
people | tojson(indent=2)
schema | tojson(sort_keys=true, separators=(',', ':')), [[], {}, [1]] | tojson(indent='\t')
{1: (2,), none: true, 1.5: 'inf' | float, false: none} | tojson, [1, 2] | tojson(indent=0)
word | length, schema | count, missing | length, word | list, schema | list, missing | list
word | first, word | last, schema | first, schema | last, [] | first, people | map('length') | first
word | reverse, [1, 2] | reverse | list, schema | items | list, missing | items | list
[1, none, 'a'] | join, people | join(', ', attribute='name'), word | join('-'), schema | join(1)
[1, 2.5] | sum, people | sum('age', 1), [[1], [2]] | sum(start=[])
people | map(attribute='pet.kind', default='-') | list, people | map(attribute='tags') | list
['a', 'b'] | map('replace', 'a', 'c') | map('upper') | list, none | map('upper') | list
[0, 1, 2, 3] | select | list, [1, 2, 3] | reject('odd') | list, [1, 2, 3] | select('>', 1) | list
people | selectattr('pet') | list | length, people | rejectattr('pet', 'defined') | join(attribute='name')
people | selectattr('age', 'equalto', 36) | selectattr('name', 'in', ['ada']) | map(attribute='city') | list
1 if [] | select else 0, [] | select is sequence, [] | select is iterable, ([1] | select)[0]
['b', 'A', 'a', 'C'] | sort, ['b', 'A', 'a', 'C'] | sort(true), ['b', 'C'] | sort(case_sensitive=true)
people | sort(attribute='age,name', reverse=true) | join(attribute='name'), [3, 1.5, 2] | sort
schema | dictsort, {'b': 1, 'A': 2} | dictsort(by='value'), {'a': 1, 'B': 2} | dictsort(true, reverse=true)
['a', 'A', 1, 1.0] | unique | list, people | unique(attribute='age') | list | length
[2, 1, 3] | min, ['a', 'B'] | max, (people | max(attribute='age')).name, [] | min
range(5) | batch(2) | list, range(5) | batch(3, 0) | list, [] | batch(2) | list
range(7) | slice(3) | list, range(7) | slice(3, 0) | list, range(2) | slice(2, 0) | list
people | groupby('city') | map(attribute='grouper') | list, (people | groupby('age'))[1].list | length
schema | attr('type'), namespace(a=1) | attr('a'), ('a' | attr('upper'))()
4 is divisibleby 2, 4 is divisibleby(3), 2 is even, 1 is not odd, 1 is eq 1, 1 is ne 1, 1 is lt 2, 1 is ge 2
1 is in [1], 1 is le 1, 2 is greaterthan 1, 'a1' is lower, 'Aa' is upper, '1' is lower
none is sameas none, 0 is sameas false, people is sameas people, [] is sameas []
schema.get == schema.get, schema.get == schema.copy().get, 'a'.upper == 'b'.upper, joiner() == joiner()
'trim' is filter, 'odd' is test, 'nope' is filter, range is callable, strftime_now is defined
' a  b\u3000c '.split(), ' a b c '.split(none, 1), ' a b c '.rsplit(none, 1), ''.split(), ''.split(',')
'a,b,,c'.split(','), 'a,b,c'.split(',', maxsplit=1), 'aaa'.rsplit('aa'), 'a€b€c'.rsplit('€', 1)
'a\nb\r\nc\rd\u2028e\n\n'.splitlines(), 'a\r\nb'.splitlines(true), ''.splitlines()
'a=b=c'.partition('='), 'a=b=c'.rpartition('='), 'a'.partition('='), 'a'.rpartition('=')
' a '.strip(), ' a '.lstrip(), ' a '.rstrip(), '\n a\n'.strip('\n'), 'a'.strip(''), ' a'.strip(none)
word.startswith('añ'), word.endswith(('x', 'd')), word.startswith('b', 2), 'a'.startswith('', 2)
word.find('c'), word.find('z'), 'abab'.rfind('a'), 'abab'.find('a', 1), 'abab'.rindex('b', 0, -1)
'abab'.index('b', -2), 'aaaa'.count('aa'), word.count(''), 'abab'.count('a', 1), 'a'.find('', 2)
'ab'.removeprefix('a'), 'ab'.removesuffix('b'), 'ab'.removeprefix('b'), 'aXa'.replace('a', 'b', 1)
"it's ßa".title(), 'aB'.swapcase(), 'aB'.capitalize(), 'É'.lower(), 'é'.upper(), '-'.join(['a', 'b'])
'é'.ljust(3, '.'), 'é'.rjust(3), 'ab'.center(5, '*'), '-5'.zfill(4), '5'.zfill(0)
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ' \n'.isspace(), 'é'.isascii(), '½'.isnumeric()
'a'.islower(), 'A1'.isupper(), '1.'.isdecimal(), [1, 2, 1].count(1), (1, 2).index(2), [1].copy()
schema.keys() | list, schema.values() | list, schema.get('no'), schema.copy() == schema, 'ok' in schema.keys()
schema.pop is defined, schema['update'] is defined, people.append is defined
schema.clear is defined, {'pop': 1}.pop, {'pop': 1}['pop'], people.sort is defined, 'a'.casefold is defined
'\é\€\😀', strftime_now('%c|%x|%X|%r|%P'), 2.0.is_integer(), 2.5.is_integer(), 2.5 | round(none)
'²'.isdigit(), '²'.isdecimal(), '三'.isnumeric(), 'ª'.islower(), 'Ⅷ'.isupper(), '٤٢' | int, '１.５' | float
'ŉ'.title(), 'ᾲ'.title(), 'ǅa'.swapcase(), "Α'Σ ΑΣ'Α".lower(), 'ΑΣ ΟΔΟΣ' | title, 'Straße ΑΣ'.casefold()
'Ab C'.istitle(), 'AB'.istitle(), 'a'.istitle(), '1'.istitle(), 'a b'.isprintable(), '\n'.isprintable()
'_a1'.isidentifier(), '1a'.isidentifier(), ''.isidentifier(), 'a-b'.isidentifier(), ''.isprintable()
'é\tb\t\n\tc'.expandtabs(), 'abc\td'.expandtabs(tabsize=2), 'a\tb'.expandtabs(0)
'{0.name}|{0[tags][1]}|{1:{2}b}|{1:>{w}}'.format(people[0], 5, '04', w=3), '{type}'.format_map(schema)
'a' % missing, '%.0c' % 'a', [[1]] | join(attribute='0_0'), [1, 2, 1].index(1, 1)
(1, 2, 1).index(1, -1, 9), dict.fromkeys(['b', 'a', 'b']), {}.fromkeys('ab', 0)
schema.keys(), {'a': 1}.values(), {'a': 1}.items(), schema.values() == schema.values()
{'a': 1, 'b': 2}.keys() == {'b': 0, 'a': 0}.keys(), {'a': 1, 'b': 2}.items() == {'b': 2, 'a': 1}.items()
people | map(attribute='tags.0') | first, [1, 'a'] | select('>', 0) | first, 1 in [1, 'a'] | map('abs')
('a<b' | safe).replace('a', '>'), ('a b' | safe).split(), ('a\nb' | safe).splitlines(), 'a' | safe | title
('<' | safe).join(['>', 1]), ('a=b' | safe).partition('='), ('a' | safe).rjust(2), ('1' | safe).zfill(2)
('ab' | safe).removeprefix('a'), 'ab' | safe | first, 'ab' | safe | last, '<%s' | safe | format('>')
'<%3s%r' | safe % ('>', '&'), ('<{}{}' | safe).format('>', '>' | safe)
prose | wordwrap, prose | wordwrap(1), prose | wordwrap(7), prose | wordwrap(12, false), '' | wordwrap
prose | wordwrap(9, wrapstring='|', break_on_hyphens=false), word | wordwrap(2), '--ab 12-3456' | wordwrap(4)
people | pprint, schema | pprint, prose | pprint, ('a' * 90) | pprint, {'b': 1, 'a': missing} | pprint
{'k': [(prose,), (1, floats)], 'a': ''} | pprint
' <p>a  <b\n>b</b><!-- <c> -->\n &lt;&amp;&#233;&#x41; R&D & < d' | striptags, 1 | striptags
'a b/é?~_' | urlencode, {'a b': 'c/d', 1: none} | urlencode, [('a', 1), ('a', 2)] | urlencode, 1.5 | urlencode
{'a': '<"', 'b': none, 'c': missing, 'd': [1]} | xmlattr, {'a': 1} | xmlattr(false), {} | xmlattr
[0, 1, 999, 1000, '1250000', 1e30] | map('filesizeformat') | list, 1536 | filesizeformat(binary=true)
'random' is filter, 'urlize' is filter, lipsum is defined
{'a b': 1} | xmlattr
'a' | wordwrap(0)
'a' | filesizeformat
'{:,x}'.format(4096)
[1].index(1, 1)
cycler()
missing.a
missing[0]
missing + 1
missing()
missing | int
missing | tojson
missing < 1
schema.nothing.deeper
people[2].pet[1:]
'a' + 1
'a' + none
'a' + ['b']
[1] + (2,)
-'a'
1 / 0
1 % 0
1 < 'a'
1 in 'a'
1 in none
1 | length
none | list
[1] | items | list
[1, 'a'] | sort
[1][::0]
'a'.nothing()
'a'.split('')
'a'.index('b')
'-'.join([1])
'a' | nothing
1 is nothing
'a' | trim(1, 2)
'a' | replace('a')
'a' | indent(depth=1)
'%s %s' % 1
'%s' % (1, 2)
'%d' % 'a'
'{}'.format()
range(100001)
range(1, 2, 0)
range(1.5)
namespace() | tojson
raise_exception('no')
1 +
(1
[1 2]
'a
'\x4'
a b
a ? b
f(a=1, 2)
""".strip().split("\n")

KIND_TESTS = [
    "{% for v in [missing, none, true, false, 0, 1.0, '', [], (), {}, range(1), {}.keys(), namespace()] %}"
    f"{{{{ (v is {test}) | int }}}}{{% endfor %}}"
    for test in [
        *["defined", "undefined", "none", "boolean", "true", "false", "integer", "float", "number"],
        *["string", "sequence", "mapping", "iterable", "callable"],
    ]
]

STATEMENTS = [
    "{% for n in range(4) %}{% if n == 0 %}a{% elif n == 1 %}b{% elif n == 2 %}c{% else %}d{% endif %}"
    "{% endfor %}",
    "{% if 0 %}{% else %}{% if 0 %}a{% endif %}b{% endif %}{% if 1: %}c{% endif %}{% print 1 %}",
    "{% for x in 'abc' %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last, "
    "loop.length, loop.previtem, loop.nextitem, loop.depth, loop.cycle('x', 'y') }}{% endfor %}",
    "{% for x in [1, 1, 2] %}{{ loop.changed(x) }}{% endfor %}",
    "{% for x in range(9) if x is odd %}{{ x, loop.index, loop.last, loop.length }}{% endfor %}",
    "{% set n = namespace(go=1) %}{% for x in range(5) if n.go %}{{ x }}{% set n.go = x < 2 %}{% endfor %}",
    "{% for a in 'ab' %}{% set outer = loop %}{% for b in 'cd' if loop.first %}{{ outer.index, loop.index }}"
    "{% endfor %}{{ loop.index }}{% endfor %}{{ a }}{{ loop }}",
    "{% for k, v in schema.items() %}{{ k }}={{ v }};{% endfor %}{% for k in schema %}{{ k }}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %}{% for x in 1, 2 %}{{ x }}{% endfor %}",
    "{% for x in [] %}a{% else %}b{% endfor %}{% for x in missing %}{% else %}c{% endfor %}",
    "{% for x in [1] if 0 %}a{% else %}b{% endfor %}{% for x in [1] %}c{% else %}d{% endfor %}",
    "{% for x in range(9) %}{% if x == 1 %}{% continue %}{% elif x == 3 %}{% break %}{% endif %}{{ x }}"
    "{% endfor %}",
    "{% for x in [1] %}{% break %}{% else %}a{% endfor %}{% for x in [1] %}{% continue %}{% else %}b"
    "{% endfor %}",
    "{% for x in 'ab' %}{% for y in 'cd' %}{{ x ~ y }}{% break %}{% endfor %}{% endfor %}",
    "{% for x in 'ab' %}{% filter upper %}{{ x }}{% break %}{% endfilter %}{% endfor %}.",
    "{% for n in tree recursive %}{{ n.v }}@{{ loop.depth }}({{ loop(n.kids) }}){% else %}-{% endfor %}",
    "{% for city, group in people | groupby('city') %}{{ city }}:{{ group | length }}{% endfor %}",
    "{% set g = [1, 2, 3] | select %}{{ g | first }}{{ g | list }}{{ g | list }}",
    "{% set x = 1 %}{% for i in [1, 2] %}{{ x }}{% set x = x + i %}{{ x }}{% endfor %}{{ x }}",
    "{% for i in [1, 2] %}{% if i == 1 %}{% set y = 5 %}{% endif %}[{{ y }}]{% endfor %}",
    "{% if true %}{% set x = 1 %}{% endif %}{{ x }}{% set a, b = 1, 2 %}{% set a, b = b, a %}{{ a, b }}",
    "{% set n = namespace(a=0) %}{% for i in range(3) %}{% set n.a = n.a + i %}{% endfor %}{{ n.a }}",
    "{% set a = 'x' ~ 1 %}{% set b = a + 'b' %}{% set c = a + 'c' %}{% set d = '<' + b %}"
    "{% set e = '[' + d %}{{ a, b, c, d, e, '(' + d, e + e }}",
    "{% set a = [1] %}{% set b = a + [2] %}{% set c = a + [3] %}{{ a, b, c, b[:1] + [4], b + b }}",
    "{% set x %} a{{ 1 }} {% set y = 1 %}{% endset %}[{{ x }}{{ y }}]",
    "{% set n = namespace() %}{% set n.x | trim | upper %} a {% endset %}{{ n.x }}",
    "{% filter replace('a', 'b') | upper %}a{{ 'c' }}{% endfilter %}",
    "{% set a = 1 %}{% with a = 2, b = a %}{{ a, b }}{% set c = 3 %}{% endwith %}{{ a, b, c }}",
    "{% generation %}\n a{% set x = 1 %}\n{% endgeneration %}{{ x }}",
    "{% macro m(a, b=2, c=b + 1) %}{{ a, b, c }}{% endmacro %}{{ m(1) }}{{ m(1, c=5) }}{{ m() }}"
    "{{ m(*[7, 8], **{'c': 9}) | length }}",
    "{% macro m(word) %}[{{ word }}]{% endmacro %}{{ m() }}{{ m(none) }}",
    "{% macro m(a) %}{{ varargs, kwargs }}{% endmacro %}{{ m(1, 2, 3, x=4) }}{{ m() }}",
    "{% macro f(n) %}{{ 1 if n < 2 else n * f(n - 1) | int }}{% endmacro %}{{ f(20) }}",
    "{% macro a() %}{{ b() }}{{ x }}{{ i }}{% set x = 0 %}{% endmacro %}{% macro b() %}b{% endmacro %}"
    "{% set x = 1 %}{% for i in [1] %}{% set x = 2 %}{{ a() }}{% endfor %}{{ x }}",
    "{% for i in 'ab' %}{% macro m() %}{{ i }}{% endmacro %}{{ m() }}{% endfor %}",
    "{% macro m(t) %}<{{ t }}>{{ caller(1) }}{{ caller(2, 3) }}{% endmacro %}"
    "{% for i in 'a' %}{% call(x, y=0) m('b') %}{{ i, x, y }}{% endcall %}{% endfor %}",
    "{% macro m() %}{{ caller() if caller else '-' }}{% endmacro %}{{ m() }}{% call m() %}a{% endcall %}",
    "{% set caller = 1 %}{% macro m() %}{{ caller is defined }}{% endmacro %}{{ m() }}",
    "{% macro a() %}{% macro b() %}{{ caller is defined }}{% endmacro %}{{ b() }}{% endmacro %}"
    "{% call a() %}{% endcall %}",
    "{% macro m(caller=2) %}{{ caller }}{% endmacro %}{{ m() }}",
    "{% set n = namespace(all=[]) %}{% for i in 'ab' %}{% macro m() %}{% endmacro %}"
    "{% set n.all = n.all + [m] %}{{ m == n.all[0] }}{% endfor %}",
    "{% for a in 'abc' if a != 'b' %}{{ loop | length }}{% endfor %}",
    "{% for a in 'ab' %}{% for b in 'c' if loop.first %}{% else %}{{ loop.index }}{% endfor %}{% endfor %}",
    "{% set n = namespace() %}{% for a in 'abc' %}{% set n.kept = loop %}{% endfor %}"
    "{% for a in 'd' %}{{ n.kept.index }}{% endfor %}",
    "{% if false %}{{ 1 | nothing }}{% endif %}ok",
    "{% set é_1 = 1 %}{{ é_1 }}{% set range = 2 %}{{ range }}",
    "{% set c = cycler('a', 'b') %}{{ c.next(), c.current, c.next(), c.next(), c.pos, c.reset(), c.next() }}",
    "{% set j = joiner() %}{% set k = joiner(sep='|') %}{% for x in 'abc' %}{{ j() }}{{ k() }}{{ x }}"
    "{% endfor %}{{ k.sep, k.used }}",
    "{% set g = range(1, 9) | select %}{{ g | map('string') | first }}{{ g | unique | first }}"
    "{% for x in g %}{{ x }}{% break %}{% endfor %}{% for x in g %}{{ x, loop.last }}{% break %}{% endfor %}"
    "{{ 6 in g }}{{ g | list }}",
    "{% filter replace('a', x) %}a{% set x = 'b' %}{% endfilter %}",
    "{% for a, b in [[1]] %}{% endfor %}",
    "{% for x in none %}{% endfor %}",
    "{% set a, b = 1, 2, 3 %}",
    "{% set schema.a = 1 %}",
    "{% set true = 1 %}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(b=1) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, a=1) }}",
    "{% macro m() %}{% endmacro %}{% call m() %}{% endcall %}",
    "{% for x in [1] %}{{ loop([]) }}{% endfor %}",
    "{% break %}",
    "{% for x in [1] %}{% macro m() %}{% break %}{% endmacro %}{% endfor %}",
    "{% if true %}",
    "{% if true %}{% endfor %}",
    "{% endif %}",
    "{% nothing %}",
    "{% include 'other' %}",
    "{% raw %}a",
    "{# note",
    "{{ 1",
    "{{ }}",
]

# Whether a scope that sets a name later hides the request's variable from the scopes within it.
READ = "{% for i in [1] %}[{{ word }}]{% endfor %}"
SET = "{% set word = 1 %}"
HIDING = [
    READ + SET + READ,
    "{{ word }}" + READ + SET,
    READ + "{% set word = word ~ 1 %}",
    READ + "{% if true %}" + SET + "{% else %}" + SET + "{% endif %}",
    READ + "{% set a, word = 1, 2 %}",
    READ + "{% macro word() %}{% endmacro %}",
    "{% set word %}[{{ word }}]{% endset %}{{ word }}",
    "{% macro m() %}[{{ word }}]{% endmacro %}{{ m() }}" + SET + "{{ m() }}",
    "{% macro m() %}" + READ + SET + "{% endmacro %}{{ m() }}",
    "{% macro m() %}" + READ + SET + "{% endmacro %}{{ m() }}{{ word }}",
    "{% macro m(word=2) %}" + READ + SET + "{% endmacro %}{{ m() }}",
    "{% for word in [2] %}" + READ + SET + "{% endfor %}",
    "{% with word = 2 %}" + READ + SET + "{% endwith %}",
    "{% if false %}{% elif true %}{% with %}" + READ + SET + "{% endwith %}{% endif %}",
]

# Transformers' sandbox refuses these, so their answers come from the oracle's extended one.
EXTENSIONS = [
    "{% set a = [1] %}{% set b = a %}{% set c = a[:] %}{{ a.append(2) }}{{ c.append(3) }}{{ a, b, c }}",
    "{% set a = [1, 2, 3, 4] %}{{ a.pop(), a.pop(0), a.append(5), a.pop(1), a.insert(-1, 0), a }}",
    "{% set a = [1, 2] %}{{ a.extend(a), a.remove(2), a.reverse(), a.insert(9, 7), a }}",
    "{% set d = {'a': 1} %}{{ d.update({'b': 2}, c=3), d.pop('a'), d.pop('a', 0), d.setdefault('e', 5), d }}",
    "{% set a = [3, 1, 2] %}{% do a.sort() %}{{ a }}{% do a.sort(reverse=true), a.append(0) %}{{ a }}"
    "{% set b = a[:] %}{% do a.clear() %}{% do a.append(9) %}{{ a, b }}",
    "{% set d = {'a': 1, 'b': 2} %}{{ d.popitem() }}{{ d }}{{ d.clear() }}{{ d }}",
    "{{ '[1, {}]' | from_json, 'null' | fromjson }}",
    "{{ {}.popitem() }}",
    "{% set a = [3] %}{% for x in a %}{{ x }}{% do a.append(x - 1) if x %}{% endfor %}",
    "{% set a = [1, 2, 3, 4] %}{% for x in a %}{{ x }}{% do a.remove(x) %}{% endfor %}{{ a }}",
    "{{ [].pop() }}",
    "{{ {}.pop('a') }}",
]

PRINTS = [f"{{{{ {line} }}}}" for line in EXPRESSIONS]
TEMPLATES = WHITESPACE + PRINTS + KIND_TESTS + STATEMENTS + HIDING + EXTENSIONS
