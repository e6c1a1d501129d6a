/* Recursive descent with one lexeme of lookahead. */
#include "text/jinja/parser.h"

#include "text/jinja/builtins.h"
#include "text/jinja/lexer.h"

typedef struct parser {
    jinja *j;
    lexer lexer;
    lexeme current, next;
    node *macro; /* whose body is being read */
    bool in_loop;
    size_t n_mentions_of_loop;
} parser;

static void advance(parser *p) {
    p->current = p->next;
    p->next = infer_jinja_lex(&p->lexer);
    p->j->line = p->current.line;
}

static bool spells(const lexeme *l, const char *word) {
    return (l->kind == LEXEME_NAME || l->kind == LEXEME_SYMBOL) && str_is(l->spelling, word);
}

static bool sees(const parser *p, const char *word) {
    return spells(&p->current, word);
}

static bool accept(parser *p, const char *word) {
    bool found = sees(p, word);
    if (found)
        advance(p);
    return found;
}

static _Noreturn void fail_expected(const parser *p, const char *quote, const char *expected) {
    if (p->current.kind == LEXEME_END)
        infer_jinja_fail(p->j, "expected %s%s%s, found the end of the template", quote, expected, quote);
    infer_jinja_fail(p->j, "expected %s%s%s, found '%.*s'", quote, expected, quote,
                     STR_ARGS(p->current.spelling));
}

static void expect(parser *p, const char *word) {
    if (!accept(p, word))
        fail_expected(p, "'", word);
}

static void expect_close(parser *p, lexeme_kind kind) {
    if (p->current.kind != kind)
        fail_expected(p, "'", kind == LEXEME_TAG_CLOSE ? "%}" : "}}");
    advance(p);
}

static node *new_node(const parser *p, node_kind kind, node *subject) {
    node *n = infer_jinja_alloc(p->j, 1, sizeof *n);
    n->kind = kind;
    n->line = p->current.line;
    n->subject = subject;
    return n;
}

/* A node that holds the name at hand. */
static node *take_name(parser *p, node_kind kind, node *subject) {
    if (p->current.kind != LEXEME_NAME)
        fail_expected(p, "", "a name");
    node *n = new_node(p, kind, subject);
    n->value = p->current.value;
    advance(p);
    return n;
}

/* Adds to a chain, and returns the chain's new end. */
static node **attach(node **end, node *n) {
    *end = n;
    return &n->next;
}

/* Whether another item precedes the closing bracket. A comma may follow the last. */
static bool has_item(parser *p, bool is_first, const char *bracket) {
    if (!is_first && !accept(p, ",")) {
        expect(p, bracket);
        return false;
    }
    return !accept(p, bracket);
}

/* ---- Expressions ---- */

typedef enum precedence {
    BINDS_OR,
    BINDS_AND,
    BINDS_NOT,
    BINDS_COMPARISON,
    BINDS_SUM,
    BINDS_CONCATENATION,
    BINDS_PRODUCT,
    BINDS_POWER
} precedence;

static node *parse_expression(parser *p);

/* One item, or several with commas between them, which make a tuple. */
static node *parse_tuple(parser *p, node *(*parse_item)(parser *)) {
    node *first = parse_item(p);
    if (!sees(p, ","))
        return first;
    node *tuple = new_node(p, NODE_TUPLE, NULL);
    node **end = attach(&tuple->items, first);
    while (accept(p, ",") && p->current.kind != LEXEME_PRINT_CLOSE && p->current.kind != LEXEME_TAG_CLOSE &&
           !sees(p, ")") && !sees(p, "in"))
        end = attach(end, parse_item(p));
    return tuple;
}

static node *parse_name(parser *p) {
    node *n = take_name(p, NODE_NAME, NULL);
    value name = n->value;
    if (is_text(name, "true") || is_text(name, "True"))
        n->value = boolean_value(true);
    else if (is_text(name, "false") || is_text(name, "False"))
        n->value = boolean_value(false);
    else if (is_text(name, "none") || is_text(name, "None"))
        n->value = NONE;
    if (n->value.kind != VALUE_STRING)
        n->kind = NODE_LITERAL;
    p->n_mentions_of_loop += is_text(name, "loop");
    if (p->macro) {
        p->macro->takes_varargs |= is_text(name, "varargs");
        p->macro->takes_kwargs |= is_text(name, "kwargs");
        p->macro->takes_caller |= is_text(name, "caller");
    }
    return n;
}

static node *parse_literal(parser *p) {
    node *n = new_node(p, NODE_LITERAL, NULL);
    n->value = p->current.value;
    advance(p);
    while (n->value.kind == VALUE_STRING && p->current.kind == LEXEME_LITERAL &&
           p->current.value.kind == VALUE_STRING) {
        infer_jinja_append(p->j, &n->value.string, p->current.value.string);
        advance(p);
    }
    return n;
}

static node *parse_collection(parser *p, node_kind kind, const char *bracket) {
    node *n = new_node(p, kind, NULL);
    node **end = &n->items;
    for (bool is_first = true; has_item(p, is_first, bracket); is_first = false) {
        end = attach(end, parse_expression(p));
        if (kind == NODE_DICT) {
            expect(p, ":");
            end = attach(end, parse_expression(p));
        }
    }
    return n;
}

static node *parse_primary(parser *p) {
    if (p->current.kind == LEXEME_NAME)
        return parse_name(p);
    if (p->current.kind == LEXEME_LITERAL)
        return parse_literal(p);
    if (accept(p, "["))
        return parse_collection(p, NODE_LIST, "]");
    if (accept(p, "{"))
        return parse_collection(p, NODE_DICT, "}");
    if (!accept(p, "("))
        fail_expected(p, "", "an expression");
    node *inner = sees(p, ")") ? new_node(p, NODE_TUPLE, NULL) : parse_tuple(p, parse_expression);
    expect(p, ")");
    return inner;
}

/* After the opening parenthesis. */
static node *parse_arguments(parser *p) {
    node *first = NULL;
    bool saw_name = false;
    for (node **end = &first; has_item(p, !first, ")");) {
        node *argument;
        if (p->current.kind == LEXEME_NAME && spells(&p->next, "=")) {
            argument = take_name(p, NODE_ARGUMENT, NULL);
            advance(p);
            saw_name = true;
        } else if (accept(p, "**")) {
            argument = new_node(p, NODE_SPREAD_DICT, NULL);
            saw_name = true;
        } else if (saw_name) {
            fail_expected(p, "", "a named argument");
        } else {
            argument = new_node(p, accept(p, "*") ? NODE_SPREAD : NODE_ARGUMENT, NULL);
        }
        argument->subject = parse_expression(p);
        end = attach(end, argument);
    }
    return first;
}

static node *parse_call(parser *p, node *callee) {
    node *n = new_node(p, NODE_CALL, callee);
    n->items = parse_arguments(p);
    return n;
}

static node *parse_slice_bound(parser *p) {
    return sees(p, ":") || sees(p, "]") ? new_node(p, NODE_LITERAL, NULL) : parse_expression(p);
}

static node *parse_subscript(parser *p, node *subject) {
    node *n = new_node(p, NODE_ITEM, subject);
    n->items = sees(p, ":") ? parse_slice_bound(p) : parse_tuple(p, parse_expression);
    if (accept(p, ":")) {
        n->kind = NODE_SLICE;
        node *stop = n->items->next = parse_slice_bound(p);
        if (!sees(p, "]"))
            expect(p, ":");
        stop->next = parse_slice_bound(p);
    }
    expect(p, "]");
    return n;
}

static node *parse_postfix(parser *p, node *n) {
    for (;;) {
        if (accept(p, "(")) {
            n = parse_call(p, n);
        } else if (accept(p, "[")) {
            n = parse_subscript(p, n);
        } else if (!accept(p, ".")) {
            return n;
        } else if (p->current.value.kind == VALUE_INTEGER) {
            n = new_node(p, NODE_ITEM, n);
            n->items = parse_literal(p);
        } else {
            n = take_name(p, NODE_ATTRIBUTE, n);
        }
    }
}

/* An unknown filter or test is a fault only when it is reached: templates guard them with conditions. */
static node *parse_filter(parser *p, node *subject) {
    node *n = take_name(p, NODE_FILTER, subject);
    n->function = infer_jinja_find_filter(bytes_of(n->value.string));
    if (accept(p, "("))
        n->items = parse_arguments(p);
    return n;
}

static bool sees_bare_argument(const parser *p) {
    if (p->current.kind == LEXEME_NAME)
        return !sees(p, "else") && !sees(p, "or") && !sees(p, "and");
    return p->current.kind == LEXEME_LITERAL || sees(p, "[") || sees(p, "{");
}

static node *parse_test(parser *p, node *subject) {
    bool is_negated = accept(p, "not");
    node *n = take_name(p, NODE_TEST, subject);
    n->function = infer_jinja_find_test(bytes_of(n->value.string));
    if (accept(p, "("))
        n->items = parse_arguments(p);
    else if (sees_bare_argument(p))
        n->items = new_node(p, NODE_ARGUMENT, parse_postfix(p, parse_primary(p)));
    return is_negated ? new_node(p, NODE_NOT, n) : n;
}

static node *parse_signed(parser *p) {
    if (!sees(p, "-") && !sees(p, "+"))
        return parse_postfix(p, parse_primary(p));
    node *n = new_node(p, NODE_SIGN, NULL);
    n->op = sees(p, "-") ? OPERATION_SUBTRACT : OPERATION_ADD;
    advance(p);
    descend(p->j);
    n->subject = parse_signed(p);
    ascend(p->j);
    return n;
}

/* Filters and tests bind more tightly than any binary operator. */
static node *parse_operand(parser *p) {
    for (node *n = parse_signed(p);;) {
        if (accept(p, "|"))
            n = parse_filter(p, n);
        else if (accept(p, "is"))
            n = parse_test(p, n);
        else if (accept(p, "("))
            n = parse_call(p, n);
        else
            return n;
    }
}

/* N_OPERATIONS if the lexeme at hand is no binary operator. */
static operation operation_at_hand(const parser *p) {
    operation op = 0;
    while (op < N_OPERATIONS && !sees(p, infer_jinja_spelling(op)))
        op++;
    return op == OPERATION_NOT_IN && !spells(&p->next, "in") ? N_OPERATIONS : op;
}

static precedence precedence_of(operation op) {
    switch (op) {
    case OPERATION_OR: return BINDS_OR;
    case OPERATION_AND: return BINDS_AND;
    case OPERATION_ADD:
    case OPERATION_SUBTRACT: return BINDS_SUM;
    case OPERATION_CONCATENATE: return BINDS_CONCATENATION;
    case OPERATION_POWER: return BINDS_POWER;
    default: return op <= OPERATION_NOT_IN ? BINDS_COMPARISON : BINDS_PRODUCT;
    }
}

/* Takes the operators that bind at least as tightly as `loosest`. All group from the left, even **. */
static node *parse_binary(parser *p, precedence loosest) {
    descend(p->j);
    node *left = loosest <= BINDS_NOT && accept(p, "not") ? new_node(p, NODE_NOT, parse_binary(p, BINDS_NOT))
                                                          : parse_operand(p);
    node **comparisons_end = NULL;
    for (operation op; (op = operation_at_hand(p)) != N_OPERATIONS && precedence_of(op) >= loosest;) {
        node *n = new_node(p, NODE_BINARY, NULL);
        n->op = op;
        advance(p);
        if (op == OPERATION_NOT_IN)
            advance(p);
        n->items = parse_binary(p, precedence_of(op) + 1);
        if (precedence_of(op) != BINDS_COMPARISON) {
            n->subject = left;
            left = n;
            continue;
        }
        if (!comparisons_end) {
            left = new_node(p, NODE_COMPARISON, left);
            comparisons_end = &left->items;
        }
        comparisons_end = attach(comparisons_end, n);
    }
    ascend(p->j);
    return left;
}

/* An expression that stops before `if`. */
static node *parse_condition(parser *p) {
    return parse_binary(p, BINDS_OR);
}

static node *parse_expression(parser *p) {
    descend(p->j);
    node *n = parse_condition(p);
    while (accept(p, "if")) {
        n = new_node(p, NODE_CHOICE, n);
        n->condition = parse_condition(p);
        if (accept(p, "else"))
            n->otherwise = parse_expression(p);
    }
    ascend(p->j);
    return n;
}

/* ---- Statements ---- */

static node *parse_statements(parser *p);

/* Closes the tag at hand, and reads up to the word of the tag that ends the body. */
static node *parse_body(parser *p) {
    accept(p, ":");
    expect_close(p, LEXEME_TAG_CLOSE);
    return parse_statements(p);
}

static node *parse_target(parser *p) {
    if (accept(p, "(")) {
        descend(p->j);
        node *inner = parse_tuple(p, parse_target);
        ascend(p->j);
        expect(p, ")");
        return inner;
    }
    node *n = parse_name(p);
    if (n->kind != NODE_NAME)
        infer_jinja_fail(p->j, "cannot assign to a constant");
    return accept(p, ".") ? take_name(p, NODE_ATTRIBUTE, n) : n;
}

static void parse_if(parser *p, node *n) {
    for (;; n = n->otherwise) {
        n->condition = parse_tuple(p, parse_condition);
        n->body = parse_body(p);
        if (!accept(p, "elif"))
            break;
        n->otherwise = new_node(p, NODE_IF, NULL);
    }
    if (accept(p, "else"))
        n->otherwise = parse_body(p);
}

static void parse_for(parser *p, node *n) {
    n->value = infer_jinja_text(p->j, "loop");
    n->target = parse_tuple(p, parse_target);
    expect(p, "in");
    n->subject = parse_tuple(p, parse_condition);
    if (accept(p, "if"))
        n->condition = parse_expression(p);
    n->is_recursive = accept(p, "recursive");
    bool was_in_loop = p->in_loop;
    size_t n_mentions = p->n_mentions_of_loop;
    p->in_loop = true;
    n->body = parse_body(p);
    n->names_loop = p->n_mentions_of_loop > n_mentions;
    p->in_loop = was_in_loop;
    if (accept(p, "else"))
        n->otherwise = parse_body(p);
}

static void parse_filtered_body(parser *p, node *n) {
    while (accept(p, "|"))
        n->subject = parse_filter(p, n->subject);
    n->body = parse_body(p);
}

static void parse_set(parser *p, node *n) {
    n->target = parse_tuple(p, parse_target);
    if (accept(p, "=")) {
        n->subject = parse_tuple(p, parse_expression);
        return;
    }
    n->kind = NODE_BLOCK;
    parse_filtered_body(p, n);
    expect(p, "endset");
}

static void parse_filter_block(parser *p, node *n) {
    n->subject = parse_filter(p, NULL);
    parse_filtered_body(p, n);
}

static void parse_with(parser *p, node *n) {
    for (node **end = &n->items; p->current.kind != LEXEME_TAG_CLOSE;) {
        if (n->items)
            expect(p, ",");
        node *set = new_node(p, NODE_SET, NULL);
        set->target = parse_tuple(p, parse_target);
        expect(p, "=");
        set->subject = parse_expression(p);
        end = attach(end, set);
    }
    n->body = parse_body(p);
}

/* Marks the assistant's text for training, and otherwise only opens a scope. */
static void parse_generation(parser *p, node *n) {
    n->body = parse_body(p);
}

static void parse_parameters(parser *p, node *n) {
    node **end = &n->items;
    for (bool is_first = true; has_item(p, is_first, ")"); is_first = false) {
        node *parameter = take_name(p, NODE_ARGUMENT, NULL);
        if (accept(p, "="))
            parameter->subject = parse_expression(p);
        end = attach(end, parameter);
    }
}

static void parse_macro_body(parser *p, node *n) {
    node *outer = p->macro;
    bool was_in_loop = p->in_loop;
    p->macro = n;
    p->in_loop = false;
    n->body = parse_body(p);
    p->macro = outer;
    p->in_loop = was_in_loop;
    if (outer) {
        outer->takes_varargs |= n->takes_varargs;
        outer->takes_kwargs |= n->takes_kwargs;
        outer->takes_caller |= n->takes_caller;
    }
}

static void parse_macro(parser *p, node *n) {
    n->value = take_name(p, NODE_NAME, NULL)->value;
    expect(p, "(");
    parse_parameters(p, n);
    parse_macro_body(p, n);
}

static void parse_call_block(parser *p, node *n) {
    n->value = infer_jinja_text(p->j, "caller");
    if (accept(p, "("))
        parse_parameters(p, n);
    n->subject = parse_expression(p);
    if (n->subject->kind != NODE_CALL)
        infer_jinja_fail(p->j, "'call' needs a call of a macro");
    parse_macro_body(p, n);
}

static void parse_loop_control(parser *p, node *n) {
    if (!p->in_loop)
        infer_jinja_fail(p->j, "'%s' is outside a loop", n->kind == NODE_BREAK ? "break" : "continue");
}

static void parse_print(parser *p, node *n) {
    n->subject = parse_expression(p);
}

static void parse_do(parser *p, node *n) {
    n->subject = parse_tuple(p, parse_expression);
}

static node *parse_tag(parser *p) {
    static const struct {
        const char *word, *end_word;
        node_kind kind;
        void (*parse)(parser *p, node *n);
    } tags[] = {
        {"if", "endif", NODE_IF, parse_if},
        {"for", "endfor", NODE_FOR, parse_for},
        {"set", NULL, NODE_SET, parse_set},
        {"filter", "endfilter", NODE_BLOCK, parse_filter_block},
        {"with", "endwith", NODE_WITH, parse_with},
        {"generation", "endgeneration", NODE_WITH, parse_generation},
        {"macro", "endmacro", NODE_MACRO, parse_macro},
        {"call", "endcall", NODE_CALL_BLOCK, parse_call_block},
        {"break", NULL, NODE_BREAK, parse_loop_control},
        {"continue", NULL, NODE_CONTINUE, parse_loop_control},
        {"print", NULL, NODE_PRINT, parse_print},
        {"do", NULL, NODE_DO, parse_do},
    };
    for (size_t i = 0; i < COUNT(tags); i++) {
        if (!accept(p, tags[i].word))
            continue;
        node *n = new_node(p, tags[i].kind, NULL);
        tags[i].parse(p, n);
        if (tags[i].end_word)
            expect(p, tags[i].end_word);
        expect_close(p, LEXEME_TAG_CLOSE);
        return n;
    }
    if (p->current.kind != LEXEME_NAME)
        fail_expected(p, "", "the name of a tag");
    infer_jinja_fail(p->j, "the tag '%.*s' is not supported", STR_ARGS(p->current.spelling));
}

static bool sees_end_of_body(const parser *p) {
    return sees(p, "elif") || sees(p, "else") ||
           (p->current.kind == LEXEME_NAME && str_starts_with(p->current.spelling, str_from("end")));
}

static node *parse_statements(parser *p) {
    descend(p->j);
    node *first = NULL, **end = &first;
    while (p->current.kind != LEXEME_END) {
        lexeme_kind kind = p->current.kind;
        if (kind == LEXEME_TEXT) {
            if (p->current.value.string.length > 0) {
                node *text = new_node(p, NODE_LITERAL, NULL);
                text->value = p->current.value;
                end = attach(end, new_node(p, NODE_PRINT, text));
            }
            advance(p);
            continue;
        }
        advance(p);
        if (kind == LEXEME_PRINT_OPEN) {
            end = attach(end, new_node(p, NODE_PRINT, parse_tuple(p, parse_expression)));
            expect_close(p, LEXEME_PRINT_CLOSE);
        } else if (sees_end_of_body(p)) {
            break;
        } else {
            end = attach(end, parse_tag(p));
        }
    }
    ascend(p->j);
    return first;
}

const node *infer_jinja_parse(jinja *j, str source) {
    parser p = {j, infer_jinja_lexer(j, source)};
    p.next = infer_jinja_lex(&p.lexer);
    advance(&p);
    node *statements = parse_statements(&p);
    if (p.current.kind != LEXEME_END)
        infer_jinja_fail(j, "'%.*s' has no block to end", STR_ARGS(p.current.spelling));
    infer_jinja_settle_scopes(j, &statements);
    return statements;
}
