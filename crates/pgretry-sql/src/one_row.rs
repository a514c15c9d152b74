//! Telling a write that may touch only one row from one that surely needs a whole transaction.

use super::statements::Statement;

/// What takes a statement beyond one row of one table.
const BEYOND: &[&str] = &["SELECT", "TABLE", "USING"];
/// What a condition on a whole key does not have.
const WIDER: &[&str] =
    &["OR", "IN", "ANY", "LIKE", "ILIKE", "BETWEEN", "IS", "<", ">", "<=", ">=", "<>", "!="];

impl Statement<'_> {
    /// Whether it is an INSERT of one row of values, or an UPDATE or DELETE whose conditions are all
    /// equalities. Only the catalog could say whether those name a whole key.
    pub fn may_write_one_row(&self) -> bool {
        let mut tokens = self.tokens().take_while(|token| !token.is("RETURNING"));
        if self.tokens().any(|token| token.is_any(BEYOND)) {
            false
        } else if self.first.is("INSERT") {
            let mut depth = 0_i32;
            let rows = tokens.skip_while(|token| !token.is("VALUES"));
            !rows.take_while(|token| !token.is("ON")).any(|token| {
                depth +=
                    i32::from(token.is_any(&["(", "["])) - i32::from(token.is_any(&[")", "]"]));
                depth == 0 && token.is(",")
            })
        } else {
            self.first.is_any(&["UPDATE", "DELETE"])
                && !(self.first.is("UPDATE") && self.tokens().any(|token| token.is("FROM")))
                && tokens.any(|token| token.is("WHERE"))
                && !tokens.any(|token| token.is_any(WIDER))
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{Statements, Strings};

    #[test]
    fn forms() {
        for (sql, is_one_row) in [
            ("INSERT INTO t (a, b) VALUES (1, f(2, 3)) RETURNING a, b", true),
            ("INSERT INTO t VALUES (1) ON CONFLICT (a) DO UPDATE SET b = 1, c = 2", true),
            ("INSERT INTO t DEFAULT VALUES", true),
            ("INSERT INTO t VALUES (1), (2)", false),
            ("INSERT INTO t SELECT 1", false),
            ("UPDATE t SET v = v + 1, w = 2 WHERE a = $1 AND b = 'x'", true),
            ("UPDATE t SET v = 1", false),
            ("UPDATE t SET v = 1 FROM u WHERE t.a = u.a", false),
            ("DELETE FROM t WHERE a = 1", true),
            ("DELETE FROM t WHERE a <= 1", false),
            ("DELETE FROM t WHERE a IN (1, 2)", false),
            ("SELECT pay(1)", false),
        ] {
            let statement = Statements::new(sql.as_bytes(), Strings::Standard).only().unwrap();
            assert_eq!(statement.may_write_one_row(), is_one_row, "{sql}");
        }
    }
}
