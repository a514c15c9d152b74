//! What the tests share.

#[allow(dead_code, reason = "not every test binary uses it")]
mod blocking;
mod calls;
mod drivers;
mod rig;
mod staging;

#[allow(unused_imports, reason = "not every test binary uses them")]
pub(crate) use blocking::{
    Blocking, BlockingDiesel, BlockingPostgres, DieselManager, PostgresManager,
};
pub(crate) use calls::{End, NEVER, Verb, brisk, run, transact, widening};
pub(crate) use drivers::{DieselBb8, DieselDeadpool, Pool, SeaOrm, Sqlx, TokioPostgres};
pub(crate) use rig::{PAY, Rig};
pub(crate) use staging::{COUNT, question};

/// Makes a test for each driver from each `async fn name<D: Pool>()`.
macro_rules! on_each_driver {
    ($($test:ident),+ $(,)?) => {
        on_each_driver!(@one sqlx Sqlx $($test)+);
        on_each_driver!(@one tokio_postgres TokioPostgres $($test)+);
        on_each_driver!(@one diesel_deadpool DieselDeadpool $($test)+);
        on_each_driver!(@one diesel_bb8 DieselBb8 $($test)+);
        on_each_driver!(@one sea_orm SeaOrm $($test)+);
    };
    (@and_blocking $($test:ident),+ $(,)?) => {
        on_each_driver!($($test),+);
        on_each_driver!(@one blocking_diesel BlockingDiesel $($test)+);
        on_each_driver!(@one blocking_postgres BlockingPostgres $($test)+);
    };
    // Diesel's `statement` is a transaction.
    (@autocommit $($test:ident),+ $(,)?) => {
        on_each_driver!(@one with_sqlx Sqlx $($test)+);
        on_each_driver!(@one with_tokio_postgres TokioPostgres $($test)+);
        on_each_driver!(@one with_sea_orm SeaOrm $($test)+);
        on_each_driver!(@one with_blocking_postgres BlockingPostgres $($test)+);
    };
    (@one $module:ident $pool:ident $($test:ident)+) => {
        mod $module {
            $(
                #[tokio::test]
                async fn $test() {
                    super::$test::<crate::support::$pool>().await;
                }
            )+
        }
    };
}
