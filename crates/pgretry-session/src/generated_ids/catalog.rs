//! What the catalog says of the table that a statement writes to.
//!
//! The replay asks inside its own transaction, once it holds the table's lock, so the answer is for
//! its own role and cannot be outdated by an ALTER TABLE.

use pgretry_core::capabilities::Sequences;
use pgretry_sql::{FIRST_USER_OID, MAX_COLUMNS, any_expression_matches_sql};

use super::generator::Generator;
use crate::protocol::frame::Frame;
use crate::protocol::reply;

/// In a stored expression, `currval` and `lastval` stand as numbers.
const RECALLS: &str = "(currval|lastval)[[:>:]]|:funcid (1575|2559) ";

// The query runs in the client's session, where a bare operator could be another role's.
const EQ: &str = "OPERATOR(pg_catalog.=)";
const NE: &str = "OPERATOR(pg_catalog.<>)";
const GT: &str = "OPERATOR(pg_catalog.>)";

const LAST_VALUE: &str = "CASE WHEN pg_catalog.has_sequence_privilege(s.seqrelid, 'SELECT, USAGE') \
    THEN coalesce(pg_catalog.pg_sequence_last_value(s.seqrelid)::pg_catalog.text, '') END";
/// Stands in the place of a last value.
const NEVER_REPEATS: &str = "never";

/// One row for each column, or one alone if there is no such table. `other` is a table that this
/// replay has read, which saves searching the whole database again.
pub(crate) fn table_sql(oid: u32, other: Option<&Table>, sequences: Sequences) -> String {
    let position = match sequences {
        Sequences::Replicated => format!("'{NEVER_REPEATS}'"),
        // A `galloc` sequence moves between ranges, so its position says nothing.
        Sequences::ByKind => format!(
            "(SELECT CASE WHEN k.seqkind {EQ} 'snowflakeid' THEN '{NEVER_REPEATS}' \
             WHEN k.seqkind {EQ} 'local' THEN {LAST_VALUE} END \
             FROM bdr.sequences k, pg_catalog.pg_class q, pg_catalog.pg_namespace n \
             WHERE q.oid {EQ} s.seqrelid AND n.oid {EQ} q.relnamespace \
             AND k.nspname {EQ} n.nspname AND k.relname {EQ} q.relname)"
        ),
        Sequences::PerServer | Sequences::Unknown => LAST_VALUE.to_owned(),
    };
    let recalls = match other {
        Some(other) => (!other.recalls_nothing).to_string(),
        None => any_expression_matches_sql(RECALLS, ""),
    };
    format!(
        "SELECT {recalls}, t.relname, (t.relkind {EQ} 'r' OR t.relkind {EQ} 'p') AND NOT t.relhasrules, \
         a.attnum, a.attname, a.attidentity, pg_catalog.pg_get_expr(d.adbin, d.adrelid), \
         a.attnotnull, pg_catalog.has_column_privilege(t.oid, a.attnum, 'INSERT'), \
         EXISTS (SELECT FROM pg_catalog.pg_index WHERE indrelid {EQ} t.oid AND indnkeyatts {EQ} 1 \
             AND indkey[0] {EQ} a.attnum AND indisunique AND indisvalid AND indimmediate \
             AND indpred IS NULL), \
         s.seqincrement {GT} 0, \
         {position}, \
         EXISTS (SELECT FROM pg_catalog.pg_depend o \
             JOIN pg_catalog.pg_attrdef od ON od.oid {EQ} o.objid \
             JOIN pg_catalog.pg_class ot ON ot.oid {EQ} od.adrelid \
             WHERE o.refclassid {EQ} {class} AND o.refobjid {EQ} s.seqrelid AND o.classid {EQ} {default} \
             AND ot.oid {NE} t.oid AND NOT (ot.relispartition AND t.relkind {EQ} 'p')) \
         OR EXISTS (SELECT FROM pg_catalog.pg_proc p, pg_catalog.pg_class q \
             WHERE q.oid {EQ} s.seqrelid AND p.oid OPERATOR(pg_catalog.>=) {FIRST_USER_OID} \
             AND pg_catalog.strpos(pg_catalog.lower(p.prosrc), \
             pg_catalog.lower(q.relname::pg_catalog.text)) {GT} 0) \
         FROM (VALUES (1)) AS one LEFT JOIN pg_catalog.pg_class t ON t.oid {EQ} '{oid}' \
         LEFT JOIN pg_catalog.pg_attribute a \
             ON a.attrelid {EQ} t.oid AND a.attnum {GT} 0 AND NOT a.attisdropped \
         LEFT JOIN pg_catalog.pg_attrdef d ON d.adrelid {EQ} t.oid AND d.adnum {EQ} a.attnum \
         LEFT JOIN LATERAL (SELECT * FROM pg_catalog.pg_sequence WHERE seqrelid {EQ} ANY ( \
             SELECT refobjid FROM pg_catalog.pg_depend WHERE classid {EQ} {default} AND objid {EQ} d.oid \
             UNION ALL SELECT objid FROM pg_catalog.pg_depend WHERE refclassid {EQ} {class} \
             AND refobjid {EQ} t.oid AND refobjsubid {EQ} a.attnum AND deptype {EQ} 'i') LIMIT 1) s ON true \
         ORDER BY a.attnum",
        class = "'pg_catalog.pg_class'::pg_catalog.regclass",
        default = "'pg_catalog.pg_attrdef'::pg_catalog.regclass",
    )
}

#[derive(Debug, Default)]
pub(crate) struct Table {
    /// In the client's encoding, as the columns' names are.
    pub(crate) name: Vec<u8>,
    /// An INSERT stores its rows here, and does nothing else by a rule.
    pub(super) is_plain: bool,
    /// Nothing in the whole database mentions `currval` or `lastval`.
    pub(super) recalls_nothing: bool,
    pub(super) columns: Vec<TableColumn>,
}

#[derive(Debug)]
pub(super) struct TableColumn {
    pub(super) number: i16,
    pub(super) name: Vec<u8>,
    pub(super) generator: Option<Generator>,
    /// It is GENERATED ALWAYS AS IDENTITY.
    pub(super) refuses_values: bool,
    pub(super) refuses_null: bool,
    pub(super) may_insert: bool,
    pub(super) is_unique: bool,
    pub(super) sequence: Option<Sequence>,
}

#[derive(Debug)]
pub(super) struct Sequence {
    pub(super) ascends: bool,
    pub(super) position: Position,
    /// Another table or a routine draws from it too, where this table's index stops no duplicate.
    pub(super) is_shared: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Position {
    /// An identity column works without any privilege on its sequence.
    Hidden,
    /// No crash or failover makes it give a value out again.
    NeverRepeats,
    Unused,
    At(i64),
}

impl Table {
    /// Takes a row of [`table_sql`].
    pub(crate) fn add(&mut self, row: &Frame) -> Option<()> {
        let fields: [Option<&[u8]>; 13] = reply::values(row)?.try_into().ok()?;
        let [recalls, table, is_plain, number, name, identity, default, rest @ ..] = fields;
        let [refuses_null, may_insert, is_unique, ascends, last_value, is_shared] = rest;
        let is_true = |field| field == Some(&b"t"[..]);
        self.recalls_nothing = recalls == Some(b"f");
        self.name = table?.to_vec();
        self.is_plain = is_true(is_plain);
        let position = match last_value.map(parsed) {
            _ if last_value == Some(NEVER_REPEATS.as_bytes()) => Position::NeverRepeats,
            None => Position::Hidden,
            Some(None) => Position::Unused,
            Some(Some(value)) => Position::At(value),
        };
        let column = TableColumn {
            number: parsed(number?)?,
            name: name?.to_vec(),
            generator: match identity? {
                b"" => default.and_then(Generator::of),
                _ => Some(Generator::Sequence),
            },
            refuses_values: identity? == b"a",
            refuses_null: is_true(refuses_null),
            may_insert: is_true(may_insert),
            is_unique: is_true(is_unique),
            sequence: ascends.map(|_| Sequence {
                ascends: is_true(ascends),
                position,
                is_shared: is_true(is_shared),
            }),
        };
        (self.columns.len() < MAX_COLUMNS).then(|| self.columns.push(column))
    }
}

fn parsed<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}
