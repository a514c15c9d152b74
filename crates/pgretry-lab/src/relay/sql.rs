//! Finding statements and transaction control in SQL text.

/// What the statements of one request do to the transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Control {
    pub(super) statements: usize,
    /// The first statement opens a transaction.
    pub(super) begins: bool,
    pub(super) commits: bool,
    pub(super) rolls_back: bool,
}

impl Control {
    pub(super) fn of(sql: &str) -> Self {
        let mut control = Self::default();
        for statement in statements(sql) {
            let mut tokens = Tokens(statement.as_bytes());
            let first = tokens.next().unwrap_or_default();
            control.append(Self {
                statements: 1,
                begins: is(first, "begin") || is(first, "start"),
                commits: is(first, "commit") || is(first, "end"),
                rolls_back: (is(first, "rollback") || is(first, "abort"))
                    && !tokens.any(|token| is(token, "to")),
            });
        }
        control
    }

    pub(super) fn append(&mut self, next: Self) {
        self.begins |= self.statements == 0 && next.begins;
        self.commits |= next.commits;
        self.rolls_back |= next.rolls_back;
        self.statements += next.statements;
    }
}

/// The first words and signs of a statement, in lower case.
pub(crate) struct Head(Vec<String>);

impl Head {
    pub(super) fn of(statement: &str) -> Self {
        let word = |token| String::from_utf8_lossy(token).to_lowercase();
        Self(Tokens(statement.as_bytes()).take(5).map(word).collect())
    }

    /// Whether it starts with these words, which single spaces separate.
    pub(crate) fn is(&self, words: &str) -> bool {
        words.split(' ').enumerate().all(|(at, word)| self.word(at) == Some(word))
    }

    pub(crate) fn word(&self, at: usize) -> Option<&str> {
        self.0.get(at).map(String::as_str)
    }

    pub(crate) fn is_ddl(&self) -> bool {
        let verbs = ["alter", "comment", "create", "drop", "grant", "revoke", "truncate"];
        verbs.iter().any(|verb| self.is(verb))
    }
}

/// Each statement from its first token on, without its semicolon.
pub(super) fn statements(sql: &str) -> impl Iterator<Item = &str> {
    let mut tokens = Tokens(sql.as_bytes());
    std::iter::from_fn(move || {
        let first = tokens.find(|token| token != b";")?;
        let start = sql.len() - tokens.0.len() - first.len();
        // In `CREATE FUNCTION .. BEGIN ATOMIC ..; END` the semicolons belong to the body.
        let (mut previous, mut in_body) = (first, false);
        while let Some(token) = tokens.next() {
            if token == b";" && !in_body {
                return Some(&sql[start..sql.len() - tokens.0.len() - 1]);
            }
            in_body |= is(first, "create") && is(previous, "begin") && is(token, "atomic");
            in_body &= !(is(token, "end") && (previous == b";" || is(previous, "atomic")));
            previous = token;
        }
        Some(&sql[start..])
    })
}

fn is(token: &[u8], word: &str) -> bool {
    token.eq_ignore_ascii_case(word.as_bytes())
}

/// Words, whole quoted texts and single signs, without spaces and comments.
struct Tokens<'a>(&'a [u8]);

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        loop {
            let text = self.0.trim_ascii_start();
            let (length, is_comment) = match text {
                [] => return None,
                [b'-', b'-', ..] => (span(text, |byte| !matches!(byte, b'\n' | b'\r')), true),
                [b'/', b'*', ..] => (block_comment(text), true),
                [b'e' | b'E', b'\'', ..] => (1 + quoted(&text[1..], true), false),
                [b'\'' | b'"', ..] => (quoted(text, false), false),
                [b'$', ..] => (dollar_quoted(text), false),
                [first, ..] if in_word(*first) => (span(text, |b| in_word(b) || b == b'$'), false),
                _ => (1, false),
            };
            let (token, rest) = text.split_at(length);
            self.0 = rest;
            if !is_comment {
                return Some(token);
            }
        }
    }
}

fn in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii()
}

fn span(text: &[u8], belongs: impl Fn(u8) -> bool) -> usize {
    text.iter().take_while(|&&byte| belongs(byte)).count()
}

fn quoted(text: &[u8], backslash_escapes: bool) -> usize {
    let mut at = 1;
    while let Some(&byte) = text.get(at) {
        let is_quote = byte == text[0];
        if is_quote && text.get(at + 1) != Some(&byte) {
            return at + 1;
        }
        at += if is_quote || (backslash_escapes && byte == b'\\') { 2 } else { 1 };
    }
    text.len()
}

fn block_comment(text: &[u8]) -> usize {
    let (mut at, mut depth) = (2, 1);
    while depth > 0 {
        match text.get(at..at + 2) {
            Some(b"/*") => {
                at += 2;
                depth += 1;
            }
            Some(b"*/") => {
                at += 2;
                depth -= 1;
            }
            Some(_) => at += 1,
            None => return text.len(),
        }
    }
    at
}

/// The length of `$tag$ .. $tag$`, or 1 for the sign of a parameter.
fn dollar_quoted(text: &[u8]) -> usize {
    let end = 1 + span(&text[1..], in_word);
    if text.get(end) != Some(&b'$') || text[1].is_ascii_digit() {
        return 1;
    }
    let (tag, rest) = text.split_at(end + 1);
    rest.windows(tag.len())
        .position(|window| window == tag)
        .map_or(text.len(), |at| at + 2 * tag.len())
}

#[cfg(test)]
mod tests {
    use super::Control;

    #[test]
    fn transaction_control_is_found_only_where_the_server_would_run_it() {
        for (sql, expected) in [
            ("begin isolation level serializable", "B"),
            (" ;/* a */ START TRANSACTION; SELECT 1; end;", "BC"),
            ("SAVEPOINT g; RELEASE g; INSERT INTO t VALUES ('x'); COMMIT; BEGIN", "C"),
            ("-- note\r\nCommit", "C"),
            (r"SELECT '\'; COMMIT", "C"),
            ("SELECT $1, a$b$; COMMIT", "C"),
            ("ROLLBACK", "R"),
            ("abort work", "R"),
            ("ROLLBACK TO g; ROLLBACK WORK TO SAVEPOINT g", ""),
            (r#"SELECT 'it''s; COMMIT', "; COMMIT", E'a''\'; COMMIT' -- ; COMMIT"#, ""),
            ("/* /* */ ; COMMIT */ SELECT CASE WHEN true THEN 1 END", ""),
            ("DO $x$ BEGIN PERFORM $$;$$; COMMIT; END $x$", ""),
            ("CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; END", ""),
            ("CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; END; END", "C"),
            ("committed; SELECT '; COMMIT", ""),
            ("$", ""),
        ] {
            let control = Control::of(sql);
            let found = [(control.begins, 'B'), (control.commits, 'C'), (control.rolls_back, 'R')];
            let found: String = found.iter().filter(|(is, _)| *is).map(|(_, name)| name).collect();
            assert_eq!(found, expected, "{sql}");
        }
    }
}
