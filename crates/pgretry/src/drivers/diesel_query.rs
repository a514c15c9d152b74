//! pgretry's own SQL as a query of Diesel's, async or blocking.

use diesel::pg::Pg;
use diesel::query_builder::{AstPass, Query, QueryFragment, QueryId};
use diesel::result::Error;
use diesel::sql_types::{Nullable, Text};

/// Unlike `sql_query`, this stays prepared, which saves a round trip.
pub(crate) struct TextQuery {
    sql: String,
    params: Vec<String>,
}

impl TextQuery {
    pub(crate) fn new(sql: &str, params: &[&str]) -> Self {
        Self {
            sql: sql.to_owned(),
            params: params.iter().map(|param| (*param).to_owned()).collect(),
        }
    }
}

impl Query for TextQuery {
    type SqlType = Nullable<Text>;
}

impl diesel::query_dsl::RunQueryDslSupport for TextQuery {}

impl QueryId for TextQuery {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl QueryFragment<Pg> for TextQuery {
    // Diesel numbers the placeholders itself. Ours have one digit, and `$` occurs nowhere else.
    fn walk_ast<'b>(&'b self, mut out: AstPass<'_, 'b, Pg>) -> Result<(), Error> {
        let mut pieces = self.sql.split('$');
        out.push_sql(pieces.next().unwrap_or_default());
        for piece in pieces {
            let (param, rest) = piece
                .split_at_checked(1)
                .and_then(|(digit, rest)| {
                    Some((self.params.get(digit.parse::<usize>().ok()?.checked_sub(1)?)?, rest))
                })
                .ok_or_else(|| Error::QueryBuilderError("a placeholder has no value".into()))?;
            out.push_bind_param::<Text, _>(param)?;
            out.push_sql(rest);
        }
        Ok(())
    }
}
