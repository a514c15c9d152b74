//! Diesel without async, pooled by r2d2. pgretry's feature is `diesel-2`, and Diesel needs libpq.

use diesel::r2d2::{ConnectionManager, Pool};
use diesel::{ExpressionMethods, PgConnection, QueryDsl, RunQueryDsl};
use pgretry::blocking::Db;

use crate::with_diesel::payment;

pub(crate) fn run(url: &str) -> anyhow::Result<()> {
    // pgretry gets a manager of its own, to connect beside the pool while a commit is in doubt.
    let manager = || ConnectionManager::<PgConnection>::new(url);
    let db = Db::new(Pool::builder().max_size(2).build(manager())?, manager());

    let id: i64 = db.transaction(|tx| {
        diesel::insert_into(payment::table)
            .values(payment::amount.eq(25))
            .returning(payment::id)
            .get_result(&mut **tx)
    })?;

    let paid: i64 = db.read(|conn| payment::table.find(id).select(payment::amount).first(conn))?;
    println!("payment {id}: {paid}");
    Ok(())
}
