//! The work that tests give to pgretry, and the rows that show what it did.

use pgretry::{Db, Error, Keyed, Options};

use crate::{Fixture, Pool};

/// A write that is not idempotent.
pub const PAY: &str = "INSERT INTO payment DEFAULT VALUES";

/// Takes a row lock, and is not idempotent.
pub const COUNT: &str = "UPDATE counter SET n = n + 1";

/// Makes a payment, and gives how many there are.
const PAY_AND_COUNT: &str =
    "INSERT INTO payment DEFAULT VALUES RETURNING (SELECT count(*) + 1 FROM payment)";

/// Fails with this SQLSTATE, from a function and so without any commit of its own.
pub const FAIL_FUNCTION: &str = "CREATE FUNCTION fail(code text) RETURNS bigint \
    LANGUAGE plpgsql AS $$ BEGIN RAISE 'as asked' USING ERRCODE = code; END $$";

/// A deferred constraint fails after the procedure has returned, so its error has no CONTEXT.
pub const PAY_TWICE: &str = "ALTER TABLE payment ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED; \
    CREATE PROCEDURE pay_twice() LANGUAGE plpgsql AS $$ BEGIN \
    INSERT INTO payment DEFAULT VALUES; COMMIT; INSERT INTO payment DEFAULT VALUES; END $$";

impl Fixture {
    pub async fn payments(&self) -> i64 {
        self.number("SELECT count(*) FROM payment").await
    }

    /// Makes one payment, and returns the number of the attempt that did.
    pub async fn pay<D: Pool>(db: &Db<D>) -> Result<u32, Error<D::Error>> {
        db.transaction(async |tx| D::execute(tx, PAY).await.map(|()| tx.attempt())).await
    }

    pub async fn create_counter(&self) {
        self.sql("CREATE TABLE counter AS SELECT 0::bigint AS n").await;
    }

    pub async fn counter(&self) -> i64 {
        self.number("SELECT n FROM counter").await
    }

    /// Has each payment run this PL/pgSQL when it commits.
    pub async fn at_commit(&self, body: &str) {
        self.sql(&format!(
            "CREATE FUNCTION at_commit() RETURNS trigger LANGUAGE plpgsql
             AS $$ BEGIN {body}; RETURN NULL; END $$;
             CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON payment
             INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION at_commit()"
        ))
        .await;
    }
}

/// The value is the payment's serial number.
pub async fn pay_once<D: Pool>(
    call: Options<'_, D, D::Error>,
    key: &str,
) -> Result<(i64, bool), Error<D::Error>> {
    let paid = call.keyed(key, async |tx| D::number(tx, PAY_AND_COUNT).await).await;
    paid.map(|Keyed { value, replayed, .. }| (value, replayed))
}
