//! Sets aside the parts of a report that echo user data: DETAIL, HINT, CONTEXT, the SQL itself.

use std::borrow::Cow;

use super::pattern;

/// A quoted string as Rust, Go, JavaScript and JSON print one.
pub(super) const QUOTED: &str = r#""(?:[^"\\]|\\.)*"|'(?:[^'\\\n]|\\.)*'"#;

pub(super) struct Parts {
    /// The report without those fields.
    pub(super) primary: String,
    /// Its DETAIL, which can only add doubt.
    pub(super) detail: String,
}

pub(super) fn separate(text: &str) -> Parts {
    let label = pattern!(
        r#"(?x)
        # In a record, before a quoted value
        (?m:^[\ \t]+)?["']?\b(?P<key>(?i:detail|hint|where_?|context|(?:internal_?)?query|statement|sql|parameters))
            ["']?\ ?(?::|=>?)\ ?(?:Some\(\s*)?(?P<value>{QUOTED})
        # In a record, with no value
        | (?m:^[\ \t]+)?\b(?i:detail|hint|where_?|context|query):\ ?(?:None|undefined|null|nil)\b
        # In running text
        | (?P<running>
            (?:\b|\\n)(?:DETAIL|HINT|CONTEXT|QUERY|STATEMENT|LOCATION|LINE\ [0-9]+|Detail|Hint|Where
                |Internal\ Query|DÉTAIL|ASTUCE|CONTEXTE|INSTRUCTION|TIPP|KONTEXT|ZUSAMMENHANG|ANWEISUNG
                |DETALLE|SUGERENCIA|CONTEXTO|SENTENCIA|DETALHE|DICA|DETTAGLI|CONTESTO)\s?[:=]
            | (?:ПОДРОБНОСТИ|ПОДСКАЗКА|КОНТЕКСТ|ОПЕРАТОР):
            | (?m:^)[\ \t]*(?i:detail|hint|where|context|query|statement|parameters)\ *:
            | \[(?:SQL|parameters):
            | \(Connection:\ [a-z]+,\ SQL:
        )"#
    );
    // Where the report speaks for itself again, after a field that may run over many lines.
    let resumption = pattern!(
        r#"(?x)
        (?m:^)[\ \t]*(?:Caused\ by:|--->|(?i:sql\ ?state)\ *:|code:\ '|at\ [A-Za-z_.<>$]+[\ (])
        | ;\ nested\ exception\ is
        | \(SQLSTATE\ [0-9A-Z]+\)\s*$"#
    );

    let mut parts = Parts { primary: String::new(), detail: String::new() };
    let mut rest = text;
    while let Some(found) = label.captures(rest) {
        let whole = found.get_match();
        parts.primary.push_str(&rest[..whole.start()]);
        rest = &rest[whole.end()..];
        if found.name("running").is_some() {
            let end = resumption.find(rest).map_or(rest.len(), |found| found.start());
            let field = &text[text.len() - rest.len() - whole.len()..][..whole.len() + end];
            parts.detail.push_str(detail_in(field));
            parts.primary.push('\n');
            rest = &rest[end..];
        } else if found.name("key").is_some_and(|key| key.as_str().eq_ignore_ascii_case("detail")) {
            parts.detail.push_str(&found["value"]);
        }
    }
    parts.primary.push_str(rest);
    parts
}

/// JDBC's batches and Spring quote the statement, with its values, ahead of the message.
pub(super) fn without_leading_sql(text: &str) -> Cow<'_, str> {
    pattern!(r"(?s)Batch entry [0-9]+ .*? was aborted: |; SQL \[.*?\]; ").replace_all(text, ": ")
}

/// The DETAIL among several fields of running text.
fn detail_in(fields: &str) -> &str {
    let Some(start) = pattern!(r"(?i:d[eé]tail)\s?[:=]").find(fields) else { return "" };
    let detail = &fields[start.end()..];
    let next = pattern!(r"\b(?:HINT|CONTEXT|QUERY|STATEMENT|LOCATION|Hint|Where):|\[SQL:");
    &detail[..next.find(detail).map_or(detail.len(), |next| next.start())]
}

/// The text of a [`QUOTED`] string.
pub(super) fn unquote(quoted: &str) -> String {
    let mut chars = quoted.get(1..quoted.len().saturating_sub(1)).unwrap_or_default().chars();
    let mut text = String::new();
    while let Some(c) = chars.next() {
        text.push(match c {
            '\\' => match chars.next() {
                Some('n' | 'r') => '\n',
                Some('t') => '\t',
                other => other.unwrap_or(c),
            },
            c => c,
        });
    }
    text
}

/// A server puts user data in its primary message too, but between quotes.
pub(super) fn without_quotations(message: &str) -> String {
    pattern!(r#""[^"\n]*"|«[^»\n]*»|»[^«\n]*«"#).replace_all(message, "\"\"").into_owned()
}
