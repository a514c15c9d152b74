//! The SQL that code builds and runs, as templates: constant text, with a mark for each hole.

use std::collections::HashMap;

use super::lexer::{Lexer, Strings};
use super::routines::unquoted;
use super::token::{Kind, Token};

/// Marks a hole that can only be a name or a number. Like [`ANY_TEXT`], it lexes as part of a word.
pub(super) const ANY_NAME: &str = "_$n_";
/// Marks a hole that can be any text.
pub(super) const ANY_TEXT: &str = "_$t_";

/// Routines that run their arguments as SQL, each with the positions of those arguments.
const RUNNERS: [(&str, &[usize]); 10] = [
    ("query_to_xml", &[0]),
    ("query_to_xml_and_xmlschema", &[0]),
    ("ts_stat", &[0]),
    ("ts_rewrite", &[1]),
    ("crosstab", &[0, 1]),
    ("crosstab2", &[0]),
    ("crosstab3", &[0]),
    ("crosstab4", &[0]),
    ("connectby", &[0, 1, 2]),
    ("xpath_table", &[0, 1, 2, 4]),
];

/// Types, functions and variables whose text is a name, a number or a time.
const PLAIN_TYPES: &str = "bigint bool boolean date decimal int int2 int4 int8 integer interval \
    numeric oid regclass regnamespace regrole regtype smallint timestamp timestamptz uuid";
const PLAIN_FUNCTIONS: &str = "count current_schema date_part date_trunc extract floor format_type \
    length md5 mod nextval now pg_backend_pid pg_typeof to_char to_regclass txid_current";
/// The catalog's reading looks into a trigger's arguments.
const PLAIN_VARIABLES: &str = "current_date current_schema current_user session_user tg_argv \
    tg_name tg_op tg_relid tg_relname tg_table_name tg_table_schema";

const MAX_ALTERNATIVES: usize = 32;
const MAX_NESTING: usize = 32;
const MAX_PASSES: usize = 8;

/// The texts that an expression can have.
type Texts = Vec<Vec<u8>>;

/// Whether a routine of this name runs an argument as SQL.
pub(super) fn runs_sql(name: &[u8]) -> bool {
    RUNNERS.iter().any(|(runner, _)| name.eq_ignore_ascii_case(runner.as_bytes()))
}

/// Whether a statement starts after this token, in SQL or PL/pgSQL.
pub(super) fn precedes_statement(token: &Token<'_>) -> bool {
    token.is_any(&[";", "BEGIN", "THEN", "ELSE", "LOOP"])
}

/// Follows the text variables of one routine.
pub(super) struct Templates<'f> {
    variables: HashMap<Vec<u8>, Variable>,
    strings: Strings,
    /// Which reading of the routine this is, from 0.
    pass: usize,
    /// The latest one in which any variable has changed.
    changed_in: Option<usize>,
    /// How many more tokens and bytes may be handled. Without it, time would not be linear.
    fuel: &'f mut usize,
}

struct Variable {
    has_plain_type: bool,
    texts: Texts,
    /// The latest pass in which it has taken on text from elsewhere, and in which that replaced it.
    changed_in: usize,
    replaced_in: usize,
}

impl<'f> Templates<'f> {
    /// `arguments` is as in [`Source`](super::source::Source).
    pub(super) fn new(arguments: &[u8], strings: Strings, fuel: &'f mut usize) -> Self {
        let mut templates =
            Self { variables: HashMap::new(), strings, pass: 0, changed_in: None, fuel };
        let tokens: Vec<_> = Lexer::new(arguments, strings).filter(|t| !t.is_blank()).collect();
        for (at, argument) in split(&tokens, ",").into_iter().enumerate() {
            let has_mode = argument.first().is_some_and(|t| t.is_any(&["IN", "OUT", "INOUT"]));
            let argument = &argument[usize::from(has_mode)..];
            let kind = argument.get(1..).filter(|kind| !kind.is_empty());
            let is_plain = is_plain_type(kind.unwrap_or(argument));
            templates.declare(format!("${}", at + 1).into_bytes(), is_plain, any_text());
            if kind.is_some() {
                templates.declare(key(&argument[0]), is_plain, any_text());
            }
        }
        templates
    }

    /// All SQL that these tokens run from a string. In a client's SQL, which is not `code`, that is
    /// only what it passes to a routine that [runs SQL](runs_sql).
    pub(super) fn run_by(mut self, tokens: &[Token<'_>], is_code: bool) -> Texts {
        let mut found = Texts::new();
        // In a loop, an assignment can come after its use.
        while self.pass == 0 || self.changed_in == Some(self.pass - 1) {
            if self.pass == MAX_PASSES {
                return any_text();
            }
            let (mut start, mut declares) = (0, false);
            for (at, token) in tokens.iter().enumerate() {
                let rest = &tokens[at + 1..];
                if is_code {
                    declares = token.is("DECLARE") || (declares && !token.is("BEGIN"));
                    self.follow(&tokens[start..], at - start, declares);
                    found.extend(self.run_at(&tokens[start], token, rest));
                }
                found.extend(self.passed_to_runner(token, rest));
                if token.is_any(&[";", "DECLARE"]) || (!declares && precedes_statement(token)) {
                    start = at + 1;
                }
                if *self.fuel == 0 {
                    return any_text();
                }
            }
            self.pass += 1;
        }
        found.sort();
        found.dedup();
        found
    }

    /// What `token` runs, in a statement that starts with `first`.
    fn run_at(&mut self, first: &Token<'_>, token: &Token<'_>, rest: &[Token<'_>]) -> Texts {
        if token.is("EXECUTE") && !first.is_any(&["CREATE", "ALTER", "GRANT", "REVOKE"]) {
            let expression = self.until(rest, &["INTO", "USING", "LOOP"]);
            self.evaluate(expression, 0)
        } else if first.is("DO") && unquoted(token).is_some() {
            vec![self.string(token)]
        } else if first.is("CREATE") && token.is("AS") {
            rest.iter().take(1).filter(|t| unquoted(t).is_some()).map(|t| self.string(t)).collect()
        } else {
            Texts::new()
        }
    }

    fn passed_to_runner(&mut self, name: &Token<'_>, rest: &[Token<'_>]) -> Texts {
        let Some(inside) = rest.split_first().filter(|(open, _)| open.is("(")) else {
            return Texts::new();
        };
        let name = key(name);
        let Some((_, positions)) = RUNNERS.iter().find(|(runner, _)| runner.as_bytes() == name)
        else {
            return Texts::new();
        };
        let arguments = split(self.until(inside.1, &[]), ",");
        let passed = positions.iter().filter_map(|at| arguments.get(*at));
        passed.flat_map(|argument| self.evaluate(argument, 0)).collect()
    }

    /// Notes what the token `at` this place in `statement` does to variables.
    fn follow(&mut self, statement: &[Token<'_>], at: usize, declares: bool) {
        let (before, token, rest) = (&statement[..at], &statement[at], &statement[at + 1..]);
        if declares && at == 0 && !token.is("DECLARE") {
            let kind = self.until(rest, &[":=", "=", "DEFAULT"]);
            let is_constant = kind.first().is_some_and(|first| first.is("CONSTANT"));
            let texts = match &rest[kind.len()..] {
                _ if kind.first().is_some_and(|first| first.is("ALIAS")) => any_text(),
                [sign, value @ ..] if !sign.is(";") => {
                    let value = self.until(value, &[]);
                    self.evaluate(value, 0)
                }
                _ => Texts::new(),
            };
            self.declare(key(token), is_plain_type(&kind[usize::from(is_constant)..]), texts);
        } else if let (true, [name] | [_, Token { text: b".", .. }, name]) =
            (!declares && token.is_any(&[":=", "="]), before)
        {
            let value = self.until(rest, &[]);
            self.assign(name, value);
        } else if token.is_any(&["INTO", "FOR", "FOREACH", "CALL", "DIAGNOSTICS"])
            && !before.last().is_some_and(|last| last.is_any(&["INSERT", "MERGE"]))
        {
            let targets = self.until(rest, &["FROM", "IN", "USING", "SELECT", "WHERE"]);
            let targets = if targets.first().is_some_and(|t| t.is("STRICT")) {
                &targets[1..]
            } else {
                targets
            };
            match (before, targets) {
                ([select, value @ ..], [name])
                    if select.is("SELECT") && token.is("INTO") && !self.has_union(statement) =>
                {
                    let value = self.until(value, &["FROM"]);
                    self.assign(name, value);
                }
                ([], [name]) if token.is("FOR") && self.counts(&rest[1..]) => {
                    self.declare(key(name), true, Texts::new());
                }
                _ => targets.iter().for_each(|name| self.assign(name, &[])),
            }
        }
    }

    fn has_union(&mut self, statement: &[Token<'_>]) -> bool {
        split(self.until(statement, &[]), "UNION").len() > 1
    }

    /// Whether a FOR loop goes on with a range of numbers.
    fn counts(&mut self, rest: &[Token<'_>]) -> bool {
        self.until(rest, &["LOOP"]).iter().any(|token| token.is(".."))
    }

    fn declare(&mut self, name: Vec<u8>, has_plain_type: bool, texts: Texts) {
        let new = Variable { has_plain_type, texts: Texts::new(), changed_in: 0, replaced_in: 0 };
        let variable = self.variables.entry(name).or_insert(new);
        variable.has_plain_type &= has_plain_type;
        variable.texts.extend(if has_plain_type { any_name() } else { texts });
        tidy(&mut variable.texts);
        if self.pass == 0 {
            self.changed_in = Some(self.pass);
        }
    }

    /// Any assignment may be the one that counts.
    fn assign(&mut self, name: &Token<'_>, value: &[Token<'_>]) {
        let name = key(name);
        if self.variables.get(&name).is_none_or(|variable| variable.has_plain_type) {
            return;
        }
        let extends_itself = value.iter().any(|token| key(token) == name);
        let others = value.iter().map(key).filter(|other| *other != name);
        let news = others.filter_map(|other| Some(self.variables.get(&other)?.changed_in)).max();
        // Adding the same text again would never end, and shows nothing new.
        let replaced_in = self.variables.get(&name).map(|variable| variable.replaced_in);
        if extends_itself && self.pass > news.max(replaced_in).unwrap_or(0) + 1 {
            return;
        }
        let texts = self.evaluate(value, 0);
        let Some(variable) = self.variables.get_mut(&name) else { return };
        let before = variable.texts.clone();
        // Optional clauses would double the alternatives each time, and the longer has both.
        if extends_itself && variable.texts.len() > 2 {
            variable.texts.clear();
        }
        variable.texts.extend(texts);
        tidy(&mut variable.texts);
        if variable.texts == before {
            return;
        }
        // An assignment that an extension has cleared away is made again in each pass.
        let is_new = self.pass < 2 || news.is_some_and(|news| news + 1 >= self.pass);
        if is_new {
            self.changed_in = Some(self.pass);
        }
        if is_new && news.is_some() {
            variable.changed_in = self.pass;
            variable.replaced_in = if extends_itself { variable.replaced_in } else { self.pass };
        }
    }

    /// The tokens up to one of `ends`, a semicolon or a closing bracket, outside any brackets.
    fn until<'t, 'a>(&mut self, tokens: &'t [Token<'a>], ends: &[&str]) -> &'t [Token<'a>] {
        let mut depth = 0;
        let end = tokens.iter().position(|token| {
            let is_outside = depth == 0;
            depth += nesting(token);
            token.is(";") || depth < 0 || (is_outside && token.is_any(ends))
        });
        let end = end.unwrap_or(tokens.len());
        *self.fuel = self.fuel.saturating_sub(end);
        &tokens[..end]
    }

    fn evaluate(&mut self, expression: &[Token<'_>], depth: usize) -> Texts {
        *self.fuel = self.fuel.saturating_sub(expression.len());
        if depth > MAX_NESTING || *self.fuel == 0 {
            return any_text();
        }
        split(expression, "||").into_iter().fold(vec![Vec::new()], |texts, term| {
            let more = self.term(term, depth + 1);
            self.concatenate(&texts, &more)
        })
    }

    fn concatenate(&mut self, starts: &[Vec<u8>], ends: &[Vec<u8>]) -> Texts {
        let size = |texts: &[Vec<u8>]| texts.iter().map(Vec::len).sum::<usize>();
        let cost = size(starts) * ends.len() + size(ends) * starts.len();
        *self.fuel = self.fuel.saturating_sub(cost / 8);
        if *self.fuel == 0 {
            return any_text();
        }
        let pairs = starts.iter().flat_map(|start| ends.iter().map(move |end| [&start[..], end]));
        let mut texts = pairs.map(|pair| pair.concat()).collect();
        tidy(&mut texts);
        texts
    }

    fn term(&mut self, term: &[Token<'_>], depth: usize) -> Texts {
        if let [value, casts @ ..] = &split(term, "::")[..]
            && !casts.is_empty()
        {
            let is_text =
                |kind: &&[Token<'_>]| matches!(kind, [t] if t.is_any(&["text", "varchar"]));
            return match casts.iter().rfind(|kind| !is_text(kind)) {
                None => self.evaluate(value, depth),
                Some(kind) if is_plain_type(kind) => any_name(),
                Some(_) => any_text(),
            };
        }
        // Whether the bracket at this place closes at the end of the term.
        let mut encloses =
            |at: usize| at + 2 + self.until(&term[at + 1..], &[]).len() == term.len();
        match term {
            [_, ..] if term.iter().all(|token| unquoted(token).is_some()) => {
                vec![term.iter().flat_map(|token| self.string(token)).collect()]
            }
            [number] if number.kind == Kind::Number => vec![number.text.to_vec()],
            [null] if null.is("NULL") => vec![Vec::new()],
            [name] => match self.variables.get(&key(name)) {
                Some(variable) if variable.texts.is_empty() => vec![Vec::new()],
                Some(variable) => variable.texts.clone(),
                None if is_listed(PLAIN_VARIABLES, name) => any_name(),
                None => any_text(),
            },
            [row, dot, column] if row.is_any(&["NEW", "OLD"]) && dot.is(".") => {
                let column = self.variables.get(&[&b"new."[..], &key(column)].concat());
                column.map_or_else(any_text, |column| column.texts.clone())
            }
            [name, open, ..] if name.is("tg_argv") && open.is("[") && encloses(1) => any_name(),
            [open, inside @ .., _] if open.is("(") && encloses(0) => match inside {
                [select, list @ ..] if select.is("SELECT") && split(list, "UNION").len() == 1 => {
                    let value = self.until(list, &["FROM"]);
                    self.evaluate(value, depth)
                }
                _ => self.evaluate(inside, depth),
            },
            [case, inside @ .., _] if case.is("CASE") && encloses(0) => {
                let arms = split(inside, "THEN").into_iter().skip(1);
                let arms = arms.flat_map(|arm| split(split(arm, "WHEN")[0], "ELSE"));
                arms.flat_map(|arm| self.evaluate(arm, depth)).collect()
            }
            [name, open, inside @ .., _] if open.is("(") && encloses(1) => {
                self.call(name, &split(inside, ","), depth)
            }
            _ if is_arithmetic(term) => any_name(),
            [schema, dot, rest @ ..] if schema.is("pg_catalog") && dot.is(".") => {
                self.evaluate(rest, depth)
            }
            _ => any_text(),
        }
    }

    fn call(&mut self, name: &Token<'_>, arguments: &[&[Token<'_>]], depth: usize) -> Texts {
        if is_listed(PLAIN_FUNCTIONS, name) {
            return any_name();
        }
        let values: Vec<_> = (arguments.iter())
            .map(|argument| self.evaluate(split(argument, "ORDER")[0], depth))
            .collect();
        match (&key(name)[..], &values[..]) {
            (b"quote_ident", [value]) => as_name(value),
            (b"quote_literal" | b"quote_nullable", _) => any_literal(),
            (b"lower" | b"upper" | b"trim" | b"btrim" | b"rtrim" | b"left", [value, ..]) => {
                value.clone()
            }
            (b"coalesce", _) => values.concat(),
            (b"concat", _) => self.join(values.iter()),
            (b"concat_ws", [between, rest @ ..]) => {
                self.join(rest.iter().flat_map(|value| [between, value]).skip(1))
            }
            (b"string_agg", [value, between]) => self.join([value, between, value].into_iter()),
            (b"format", [formats, rest @ ..]) => {
                formats.iter().flat_map(|format| self.format(format, rest)).collect()
            }
            _ => any_text(),
        }
    }

    fn join<'v>(&mut self, values: impl Iterator<Item = &'v Texts>) -> Texts {
        values.fold(vec![Vec::new()], |texts, more| self.concatenate(&texts, more))
    }

    fn format(&mut self, mut format: &[u8], arguments: &[Texts]) -> Texts {
        let (mut parts, mut next) = (Vec::new(), 0);
        while let Some(at) = format.iter().position(|byte| *byte == b'%') {
            parts.push(vec![format[..at].to_vec()]);
            format = &format[at + 1..];
            let digits = format.iter().take_while(|byte| byte.is_ascii_digit()).count();
            if format.get(digits) == Some(&b'$') {
                let position = String::from_utf8_lossy(&format[..digits]).parse::<usize>();
                next = position.unwrap_or_default().wrapping_sub(1);
                format = &format[digits + 1..];
            }
            parts.push(match (format.first(), arguments.get(next)) {
                (Some(b'%'), _) => vec![b"%".to_vec()],
                (Some(b'L'), _) => any_literal(),
                (Some(b'I'), value) => value.map_or_else(any_name, |value| as_name(value)),
                (Some(b's'), Some(value)) => value.clone(),
                _ => return any_text(),
            });
            next = next.wrapping_add(usize::from(format[0] != b'%'));
            format = &format[1..];
        }
        parts.push(vec![format.to_vec()]);
        self.join(parts.iter())
    }

    fn string(&self, token: &Token<'_>) -> Vec<u8> {
        string_value(token, self.strings)
    }
}

/// What a string says. It is [`ANY_TEXT`] if that takes more than the common escapes to tell.
pub(super) fn string_value(token: &Token<'_>, strings: Strings) -> Vec<u8> {
    let inside = unquoted(token).unwrap_or_default();
    if token.kind == Kind::DollarString {
        return inside.to_vec();
    }
    let prefix = token.text[0].to_ascii_lowercase();
    let has_escapes = prefix == b'e' || strings == Strings::Escaped;
    let (mut value, mut bytes) = (Vec::new(), inside.iter().copied());
    while let Some(byte) = bytes.next() {
        value.push(match byte {
            b'\'' => bytes.next().unwrap_or(byte),
            b'\\' if has_escapes => match bytes.next() {
                Some(b'n' | b'r') => b'\n',
                Some(b't') => b' ',
                Some(escaped) if !escaped.is_ascii_alphanumeric() => escaped,
                _ => return ANY_TEXT.into(),
            },
            b'\\' if prefix == b'u' || token.kind == Kind::Continuation => return ANY_TEXT.into(),
            _ => byte,
        });
    }
    value
}

/// Whether all its outermost operators give numbers. In `row.*`, the star is none.
fn is_arithmetic(term: &[Token<'_>]) -> bool {
    let mut depth = 0;
    let mut operators = term.iter().enumerate().filter(|(_, token)| {
        depth += nesting(token);
        depth == 0 && token.kind == Kind::Operator
    });
    let mut has_sign = false;
    let are_signs = operators.all(|(at, operator)| {
        has_sign |= !operator.is("-");
        operator.is_any(&["+", "-", "*", "/", "%"]) && at + 1 < term.len()
    });
    are_signs && has_sign
}

fn any_text() -> Texts {
    vec![ANY_TEXT.into()]
}

fn any_name() -> Texts {
    vec![ANY_NAME.into()]
}

fn any_literal() -> Texts {
    vec![format!(" '{ANY_TEXT}' ").into()]
}

/// What `quote_ident` makes of these.
fn as_name(texts: &[Vec<u8>]) -> Texts {
    let name = |text: &Vec<u8>| {
        let text = String::from_utf8_lossy(text).replace(ANY_TEXT, ANY_NAME);
        format!("\"{}\"", text.replace('"', "\"\"")).into_bytes()
    };
    // Without quotes, it can be part of a longer name.
    let bare = |quoted: Vec<u8>| match &quoted[1..quoted.len() - 1] {
        inside if inside.iter().all(|b| b.is_ascii_alphanumeric() || b"_$".contains(b)) => {
            inside.to_vec()
        }
        _ => quoted.clone(),
    };
    texts.iter().map(name).map(bare).collect()
}

fn tidy(texts: &mut Texts) {
    texts.sort();
    texts.dedup();
    if texts.len() > MAX_ALTERNATIVES {
        *texts = any_text();
    }
}

fn key(name: &Token<'_>) -> Vec<u8> {
    name.text.iter().filter(|byte| **byte != b'"').map(u8::to_ascii_lowercase).collect()
}

fn is_listed(list: &str, token: &Token<'_>) -> bool {
    list.split(' ').any(|word| token.is(word))
}

fn is_plain_type(kind: &[Token<'_>]) -> bool {
    kind.first().is_some_and(|name| is_listed(PLAIN_TYPES, name))
        && !kind.iter().any(|token| token.is_any(&[".", "%"]))
}

fn nesting(token: &Token<'_>) -> isize {
    isize::from(token.is_any(&["(", "[", "CASE"])) - isize::from(token.is_any(&[")", "]", "END"]))
}

/// The parts between each `separator` that is outside any brackets. There is at least one.
fn split<'t, 'a>(tokens: &'t [Token<'a>], separator: &str) -> Vec<&'t [Token<'a>]> {
    let mut depth = 0;
    let parts = tokens.split(|token| {
        depth += nesting(token);
        depth == 0 && token.is(separator)
    });
    parts.collect()
}
